#include "imports.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#if defined(__linux__)
#include <elf.h>
#include <link.h>
#endif

namespace jaxtorch {

static uintptr_t PageOf(uintptr_t address) { return address - address % sysconf(_SC_PAGESIZE); }

#if defined(__linux__)

namespace {

// The places that the dynamic linker fills with the address of this symbol.
std::vector<void**> Slots(const link_map& library, const char* name) {
  std::map<int64_t, uintptr_t> tags;
  for (const Elf64_Dyn* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry) {
    tags[entry->d_tag] = entry->d_un.d_ptr;
  }
  // Some linkers leave these addresses relative to the library.
  const auto address = [&](int64_t tag) {
    return tags[tag] < library.l_addr ? tags[tag] + library.l_addr : tags[tag];
  };
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(address(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));
  std::vector<void**> slots;
  for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const auto* entries = reinterpret_cast<const Elf64_Rela*>(address(table));
    for (size_t i = 0; i < tags[size] / sizeof *entries; ++i) {
      if (std::strcmp(names + symbols[ELF64_R_SYM(entries[i].r_info)].st_name, name) == 0) {
        slots.push_back(reinterpret_cast<void**>(library.l_addr + entries[i].r_offset));
      }
    }
  }
  return slots;
}

// Whether it lies in the pages that the dynamic linker protects once it has filled them.
bool IsReadOnly(void** slot) {
  const auto holds = [](dl_phdr_info* library, size_t, void* slot) {
    const auto address = reinterpret_cast<uintptr_t>(slot);
    for (int i = 0; i < library->dlpi_phnum; ++i) {
      const Elf64_Phdr& part = library->dlpi_phdr[i];
      const uintptr_t start = library->dlpi_addr + part.p_vaddr, end = start + part.p_memsz;
      if (part.p_type == PT_GNU_RELRO && PageOf(start) <= address && address < PageOf(end)) {
        return 1;
      }
    }
    return 0;
  };
  return dl_iterate_phdr(holds, slot);
}

const void* LibraryOf(const void* function) {
  Dl_info found;
  return dladdr(function, &found) ? found.dli_fbase : nullptr;
}

}  // namespace

Import::Import(const char* library, const char* name) {
  // Never closed, so that the slot stays.
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  link_map* map;
  if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &map) != 0) return;
  void* function = dlsym(handle, name);
  const std::vector<void**> slots = Slots(*map, name);
  // Before the first call, a slot points to a stub in the same library.
  if (!function || slots.size() != 1 || LibraryOf(*slots[0]) != LibraryOf(function)) return;
  original_ = function;
  slot_ = slots[0];
  is_read_only_ = IsReadOnly(slot_);
}

#else

// Only ELF's tables are read, so no slot is found in a library of macOS.
Import::Import(const char*, const char*) {}

#endif

bool Import::Redirect(void* function) const {
  void* page = reinterpret_cast<void*>(PageOf(reinterpret_cast<uintptr_t>(slot_)));
  if (!slot_ || (is_read_only_ && mprotect(page, 1, PROT_READ | PROT_WRITE) != 0)) return false;
  __atomic_store_n(slot_, function, __ATOMIC_SEQ_CST);
  if (is_read_only_) mprotect(page, 1, PROT_READ);
  return true;
}

}  // namespace jaxtorch
