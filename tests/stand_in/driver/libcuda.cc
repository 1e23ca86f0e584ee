// The driver's entry points, which XLA and Triton call, and NVML's.
//
// None of these files includes NVIDIA's prototypes for what it defines. C linkage needs only the
// name, so a handle is a plain pointer, and arguments past the last one that matters are left out.
#include <dlfcn.h>
#include <elf.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "machine.h"

using namespace stand_in;

namespace {

// A context is the number of its device plus one, so that none is null.
int DeviceOf(intptr_t context) { return context - 1; }
thread_local std::vector<int> outer_devices;

// XLA copies a program's constants into the variables of its module.
struct Variable {
  void* address;
  size_t bytes;
};
using Module = std::map<std::string, Variable>;

void AddVariables(const char* elf, const Elf64_Shdr& symbols, Module& module) {
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(elf);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(elf + header.e_shoff);
  const char* names = elf + sections[symbols.sh_link].sh_offset;
  for (size_t at = 0; at < symbols.sh_size; at += sizeof(Elf64_Sym)) {
    const auto& symbol = *reinterpret_cast<const Elf64_Sym*>(elf + symbols.sh_offset + at);
    const bool is_defined = symbol.st_shndx != SHN_UNDEF && symbol.st_shndx < header.e_shnum;
    if (!is_defined || !symbol.st_size || ELF64_ST_TYPE(symbol.st_info) == STT_FUNC) continue;
    Variable& variable = module[names + symbol.st_name] = {nullptr, symbol.st_size};
    Reserve(&variable.address, variable.bytes, CurrentDevice());
    if (const Elf64_Shdr& home = sections[symbol.st_shndx]; home.sh_type == SHT_PROGBITS) {
      const char* initial = elf + home.sh_offset + symbol.st_value;
      std::memcpy(HostView(variable.address), initial, variable.bytes);
    }
  }
}

Code LoadModule(Module** module, const char* image) {
  *module = new Module;
  if (std::strncmp(image, ELFMAG, SELFMAG)) return kSuccess;
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(image + header.e_shoff);
  for (int i = 0; i < header.e_shnum; ++i) {
    if (sections[i].sh_type == SHT_SYMTAB) AddVariables(image, sections[i], **module);
  }
  return kSuccess;
}

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
};

}  // namespace

extern "C" {

Code cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* is_missing) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  *function = nullptr;
  for (int version = 4; version && !*function; --version) {
    const std::string suffix = version > 1 ? "_v" + std::to_string(version) : "";
    *function = dlsym(driver, (name + suffix).c_str());
  }
  return Answer(is_missing, !*function);
}
// cuSOLVER, cuFFT and NCCL are the real ones. This makes them fail to start, and not crash.
Code cuGetExportTable() { return kNotSupported; }
Code cuGetErrorName(Code, const char** name) { return Answer(name, "STAND_IN_ERROR"); }
Code cuGetErrorString(Code, const char** text) { return Answer(text, "the stand-in refused"); }
Code cuDriverGetVersion(int* version) { return Answer(version, kCudaVersion); }

// Devices and contexts.

Code cuDeviceGetCount(int* count) { return Answer(count, DeviceCount()); }
Code cuDeviceGet(int* device, int ordinal) { return Answer(device, ordinal); }
Code cuDeviceTotalMem_v2(size_t* bytes) { return Answer(bytes, kDeviceBytes); }
Code cuDeviceCanAccessPeer(int* can) { return Answer(can, true); }
Code cuDeviceGetAttribute(int* value, int attribute, int device) {
  return Answer(value, DeviceAttribute(attribute, device));
}
Code cuDeviceGetName(char* name, int room) {
  std::snprintf(name, room, "%s", kDeviceName);
  return kSuccess;
}
Code cuDeviceGetPCIBusId(char* id, int room, int device) {
  std::snprintf(id, room, "0000:%02x:00.0", 1 + device);
  return kSuccess;
}
Code cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return Answer(context, device + 1); }
Code cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  Answer(flags, 0);
  return Answer(is_active, true);
}
Code cuCtxGetCurrent(intptr_t* context) { return Answer(context, chosen_device + 1); }
Code cuCtxSetCurrent(intptr_t context) { return Answer(&chosen_device, DeviceOf(context)); }
Code cuCtxPushCurrent_v2(intptr_t context) {
  outer_devices.push_back(chosen_device);
  return cuCtxSetCurrent(context);
}
Code cuCtxPopCurrent_v2(intptr_t* context) {
  cuCtxGetCurrent(context);
  chosen_device = outer_devices.back();
  outer_devices.pop_back();
  return kSuccess;
}
Code cuCtxGetDevice(int* device) { return Answer(device, CurrentDevice()); }
Code cuCtxGetDevice_v2(int* device) { return cuCtxGetDevice(device); }
Code cuCtxGetLimit(size_t* limit) { return Answer(limit, 0); }
Code cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  Answer(lowest, 0);
  return Answer(highest, -5);
}
Code cuCtxSynchronize() { return Synchronise(__func__, nullptr); }
Code cuCtxSynchronize_v2() { return cuCtxSynchronize(); }

// Streams, events and graphs.

Code cuStreamCreate(void** stream) { return Answer(stream, NewHandle()); }
Code cuStreamCreateWithPriority(void** stream) { return cuStreamCreate(stream); }
Code cuStreamSynchronize(void* stream) { return Synchronise(__func__, stream); }
Code cuStreamWaitEvent(void* stream, void* event) { return MarkEvent("wait", event, stream); }
Code cuStreamIsCapturing(void* stream, int* status) {
  const Graph* graph = CaptureOf(stream);
  return Answer(status, graph ? 1 + graph->is_broken : 0);
}
Code cuLaunchHostFunc(void*, void (*function)(void*), void* data) {
  function(data);
  return kSuccess;
}
Code cuEventCreate(void** event) { return Answer(event, NewHandle()); }
Code cuEventRecord(void* event, void* stream) { return MarkEvent("record", event, stream); }
Code cuEventSynchronize() { return Synchronise(__func__, nullptr); }
Code cuEventElapsedTime(float* milliseconds) { return Answer(milliseconds, 1); }
Code cuEventElapsedTime_v2(float* milliseconds) { return cuEventElapsedTime(milliseconds); }
Code cuGraphLaunch(const Graph* graph, void* stream) { return Replay(*graph, stream); }

// Memory.

Code cuMemGetInfo_v2(size_t* free, size_t* total) {
  Answer(free, FreeBytes(CurrentDevice()));
  return Answer(total, kDeviceBytes);
}
Code cuMemAlloc_v2(void** address, size_t bytes) {
  return Reserve(address, bytes, CurrentDevice());
}
Code cuMemAddressReserve(void** address, size_t bytes) {
  return Reserve(address, bytes, CurrentDevice(), true);
}
Code cuMemHostAlloc(void** address, size_t bytes) { return Reserve(address, bytes, kPinned); }
Code cuMemFree_v2(void* address) { return Release(address); }
Code cuMemAddressFree(void* address) { return Release(address); }
Code cuMemFreeHost(void* address) { return Release(address); }
Code cuMemCreate(void** handle, size_t bytes) { return cuMemAlloc_v2(handle, bytes); }
Code cuMemRelease(void* handle) { return Release(handle); }
Code cuMemGetAllocationGranularity(size_t* bytes) { return Answer(bytes, 4096); }
Code cuPointerGetAttribute(void* value, int attribute, void* address) {
  enum { kContext = 1, kMemoryType = 2, kDevicePointer = 3, kOrdinal = 9 };
  const int owner = OwnerOf(address), device = owner < 0 ? CurrentDevice() : owner;
  if (owner == kPageable) return kInvalidValue;
  if (attribute == kContext) return Answer(static_cast<intptr_t*>(value), device + 1);
  if (attribute == kMemoryType) return Answer(static_cast<int*>(value), owner == kPinned ? 1 : 2);
  if (attribute == kDevicePointer) return Answer(static_cast<void**>(value), address);
  return attribute == kOrdinal ? Answer(static_cast<int*>(value), device) : kNotSupported;
}
Code cuMemcpyHtoD_v2(void* to, void* from, size_t bytes) { return Copy(to, from, bytes, nullptr); }
Code cuMemcpyDtoH_v2(void* to, void* from, size_t bytes) {
  Copy(to, from, bytes, nullptr);
  return Synchronise(__func__, nullptr);
}
Code cuMemcpyAsync(void* to, void* from, size_t bytes, void* stream) {
  return Copy(to, from, bytes, stream);
}
[[gnu::alias("cuMemcpyAsync")]] Code cuMemcpyHtoDAsync_v2(void*, void*, size_t, void*);
[[gnu::alias("cuMemcpyAsync")]] Code cuMemcpyDtoHAsync_v2(void*, void*, size_t, void*);
[[gnu::alias("cuMemcpyAsync")]] Code cuMemcpyDtoDAsync_v2(void*, void*, size_t, void*);
Code cuMemcpyPeerAsync(void* to, void*, void* from, void*, size_t bytes, void* stream) {
  return Copy(to, from, bytes, stream);
}
Code cuMemsetD8Async(void* to, uint8_t value, size_t count, void* stream) {
  return Fill(to, value, 1, count, stream);
}
Code cuMemsetD32Async(void* to, uint32_t value, size_t count, void* stream) {
  return Fill(to, value, 4, count, stream);
}

// Kernels. A function is its name.

Code cuModuleLoadData(Module** module, const char* image) { return LoadModule(module, image); }
Code cuModuleLoadFatBinary(Module** module, const char* image) { return LoadModule(module, image); }
Code cuModuleGetGlobal_v2(void** address, size_t* bytes, Module* module, const char* name) {
  const auto found = module->find(name);
  if (found == module->end()) return kNotFound;
  Answer(address, found->second.address);
  return Answer(bytes, found->second.bytes);
}
Code cuModuleGetFunction(char** function, Module*, const char* name) {
  return Answer(function, strdup(name));
}
// Attribute 0 is the most threads in a block.
Code cuFuncGetAttribute(int* value, int attribute) { return Answer(value, attribute ? 0 : 1024); }
Code cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return Answer(blocks, 2); }
Code cuLaunchKernel(const char* function, int, int, int, int, int, int, int, void* stream) {
  return Launch(function, stream);
}
Code cuLaunchKernelEx(const LaunchConfig* config, const char* function) {
  return Launch(function, config->stream);
}

// NVML. Its generated entry points answer "not supported".

Code nvmlInit() { return kSuccess; }
Code nvmlInit_v2() { return kSuccess; }
Code nvmlDeviceGetCount_v2(int* count) { return cuDeviceGetCount(count); }
Code nvmlDeviceGetHandleByPciBusId_v2(char*, void** device) { return Answer(device, NewHandle()); }
Code nvmlDeviceGetCurrPcieLinkGeneration(void*, int* generation) { return Answer(generation, 5); }
Code nvmlDeviceGetCurrPcieLinkWidth(void*, int* lanes) { return Answer(lanes, 16); }
// Torch 2.11 asks this to word its message when memory runs out.
Code nvmlDeviceGetComputeRunningProcesses(void*, int* count) { return Answer(count, 0); }
Code nvmlSystemGetDriverVersion(char* version, unsigned room) {
  std::snprintf(version, room, "580.0.0");
  return kSuccess;
}
const char* nvmlErrorString() { return "the stand-in refused"; }

}  // extern "C"
