// Devices and their memory.
#include <cuda.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "machine.h"

namespace stand_in {
namespace {

struct Allocation {
  size_t bytes;
  int owner;
  char* view;
  size_t used;
};

struct Heap {
  std::mutex mutex;
  std::map<uintptr_t, Allocation> by_start;
  std::map<int, size_t> used;
};

// Leaked, since torch and XLA free memory while the process exits.
Heap& TheHeap() {
  static Heap* heap = new Heap;
  return *heap;
}

char* MapPages(size_t bytes, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* pages = mmap(nullptr, bytes, protection, flags, -1, 0);
  if (pages == MAP_FAILED) std::abort();
  return static_cast<char*>(pages);
}

// The owner of an address, and the host's view of it.
std::pair<int, char*> Resolve(const void* address) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  const std::lock_guard lock(TheHeap().mutex);
  if (auto above = TheHeap().by_start.upper_bound(at); above != TheHeap().by_start.begin()) {
    const auto& [start, found] = *--above;
    if (at - start < found.bytes) return {found.owner, found.view + (at - start)};
  }
  return {kPageable, reinterpret_cast<char*>(at)};
}

}  // namespace

thread_local int chosen_device = -1;

int DeviceCount() {
  static const char* const setting = std::getenv("STAND_IN_DEVICES");
  return setting ? std::atoi(setting) : 1;
}

// Those of an H100, where torch, XLA or Triton choose a kernel by them.
int DeviceAttribute(int attribute, int device) {
  static const auto& known = *new std::map<int, int>{
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1980000},
      {CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, 1},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
      {CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 1},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 52428800},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, 2147483647},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 65536},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 65536},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 49152},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 232448},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 233472},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2619000},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
      {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
  };
  if (attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) return 1 + device;
  const auto found = known.find(attribute);
  return found == known.end() ? 0 : found->second;
}

// Spaced like pointers, since torch keeps a stream's type in the low bits of its own ids.
uintptr_t NewHandle() {
  static std::atomic<uintptr_t> last{0x10000};
  return last += 64;
}

Code Reserve(void* address_out, size_t bytes, int device, bool is_addresses_alone) {
  chosen_device = CurrentDevice();
  char* start = nullptr;
  if (bytes) {
    Heap& heap = TheHeap();
    const std::lock_guard lock(heap.mutex);
    const size_t used = is_addresses_alone ? 0 : bytes;
    if (used > kDeviceBytes - heap.used[device]) return kOutOfMemory;
    heap.used[device] += used;
    char* view = MapPages(bytes, PROT_READ | PROT_WRITE);
    start = device == kPinned ? view : MapPages(bytes, PROT_NONE);
    heap.by_start[reinterpret_cast<uintptr_t>(start)] = {bytes, device, view, used};
  }
  std::memcpy(address_out, &start, sizeof start);
  return kSuccess;
}

Code Release(const void* address) {
  Heap& heap = TheHeap();
  const std::lock_guard lock(heap.mutex);
  const auto found = heap.by_start.find(reinterpret_cast<uintptr_t>(address));
  if (found == heap.by_start.end()) return kSuccess;
  const auto [bytes, owner, view, used] = found->second;
  heap.by_start.erase(found);
  heap.used[owner] -= used;
  munmap(view, bytes);
  if (view != address) munmap(const_cast<void*>(address), bytes);
  return kSuccess;
}

size_t FreeBytes(int device) {
  const std::lock_guard lock(TheHeap().mutex);
  return kDeviceBytes - TheHeap().used[device];
}

int OwnerOf(const void* address) { return Resolve(address).first; }
char* HostView(const void* address) { return Resolve(address).second; }

}  // namespace stand_in
