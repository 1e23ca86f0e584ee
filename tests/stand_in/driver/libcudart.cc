// The runtime's entry points, which torch calls. Most are the driver's under another name.
#include <driver_types.h>
#include <vector_types.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

#include "machine.h"

using namespace stand_in;

namespace {

// nvcc's host code names a kernel by the address of a host function.
std::mutex names_mutex;
auto& KernelNames() {
  static auto* names = new std::unordered_map<const void*, const char*>;
  return *names;
}

const char* NameOf(const void* function) {
  const std::lock_guard lock(names_mutex);
  const char* name = KernelNames()[function];
  return name ? name : "unregistered kernel";
}

// `kernel<<<...>>>` pushes its configuration, and pops it again to launch.
thread_local void* configured_stream;

}  // namespace

extern "C" {

Code cuGetProcAddress_v2(const char*, void**, int, uint64_t, int*);
Code cuDeviceGetPCIBusId(char*, int, int);
Code cuCtxGetStreamPriorityRange(int*, int*);
Code cuMemGetInfo_v2(size_t*, size_t*);
Code cuStreamIsCapturing(void*, int*);
Code cuLaunchHostFunc(void*, void (*)(void*), void*);

const char* cudaGetErrorName() { return "standInError"; }
const char* cudaGetErrorString() { return "the stand-in refused"; }
Code cudaDriverGetVersion(int* version) { return Answer(version, kCudaVersion); }
Code cudaRuntimeGetVersion(int* version) { return Answer(version, kCudaVersion); }
Code cudaGetDriverEntryPointByVersion(char* name, void** function, int, uint64_t, int* is_missing) {
  return cuGetProcAddress_v2(name, function, 0, 0, is_missing);
}

// Devices.

Code cudaGetDeviceCount(int* count) { return Answer(count, DeviceCount()); }
Code cudaGetDevice(int* device) { return Answer(device, CurrentDevice()); }
Code cudaSetDevice(int device) {
  return 0 <= device && device < DeviceCount() ? Answer(&chosen_device, device) : kInvalidDevice;
}
Code cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return Answer(value, DeviceAttribute(attribute, device));
}
Code cudaDeviceGetPCIBusId(char* id, int room, int device) {
  return cuDeviceGetPCIBusId(id, room, device);
}
Code cudaDeviceCanAccessPeer(int* can) { return Answer(can, true); }
Code cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return cuCtxGetStreamPriorityRange(lowest, highest);
}
Code cudaDeviceSynchronize() { return Synchronise(__func__, nullptr); }
Code cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  const auto set = [device](auto& field, int attribute) {
    field = DeviceAttribute(attribute, device);
  };
  std::memset(out, 0, sizeof *out);
  std::strcpy(out->name, kDeviceName);
  out->totalGlobalMem = kDeviceBytes;
  set(out->cooperativeLaunch, cudaDevAttrCooperativeLaunch);
  set(out->l2CacheSize, cudaDevAttrL2CacheSize);
  set(out->major, cudaDevAttrComputeCapabilityMajor);
  set(out->maxBlocksPerMultiProcessor, cudaDevAttrMaxBlocksPerMultiprocessor);
  set(out->maxThreadsPerBlock, cudaDevAttrMaxThreadsPerBlock);
  set(out->maxThreadsPerMultiProcessor, cudaDevAttrMaxThreadsPerMultiProcessor);
  set(out->memoryBusWidth, cudaDevAttrGlobalMemoryBusWidth);
  set(out->multiProcessorCount, cudaDevAttrMultiProcessorCount);
  set(out->pciBusID, cudaDevAttrPciBusId);
  set(out->regsPerBlock, cudaDevAttrMaxRegistersPerBlock);
  set(out->regsPerMultiprocessor, cudaDevAttrMaxRegistersPerMultiprocessor);
  set(out->sharedMemPerBlock, cudaDevAttrMaxSharedMemoryPerBlock);
  set(out->sharedMemPerBlockOptin, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  set(out->sharedMemPerMultiprocessor, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  set(out->unifiedAddressing, cudaDevAttrUnifiedAddressing);
  set(out->uuid.bytes[0], cudaDevAttrPciBusId);
  set(out->warpSize, cudaDevAttrWarpSize);
  for (int axis : {0, 1, 2}) {
    set(out->maxGridSize[axis], cudaDevAttrMaxGridDimX + axis);
    set(out->maxThreadsDim[axis], cudaDevAttrMaxBlockDimX + axis);
  }
  return kSuccess;
}

// Streams and events.

Code cudaStreamCreate(void** handle) { return Answer(handle, NewHandle()); }
[[gnu::alias("cudaStreamCreate")]] Code cudaStreamCreateWithFlags(void**);
[[gnu::alias("cudaStreamCreate")]] Code cudaStreamCreateWithPriority(void**);
[[gnu::alias("cudaStreamCreate")]] Code cudaEventCreate(void**);
[[gnu::alias("cudaStreamCreate")]] Code cudaEventCreateWithFlags(void**);
Code cudaStreamGetPriority(void*, int* priority) { return Answer(priority, 0); }
Code cudaStreamSynchronize(void* stream) { return Synchronise(__func__, stream); }
Code cudaStreamWaitEvent(void* stream, void* event) { return MarkEvent("wait", event, stream); }
Code cudaEventRecord(void* event, void* stream) { return MarkEvent("record", event, stream); }
[[gnu::alias("cudaEventRecord")]] Code cudaEventRecordWithFlags(void*, void*);
Code cudaEventSynchronize() { return Synchronise(__func__, nullptr); }
Code cudaEventElapsedTime(float* milliseconds) { return Answer(milliseconds, 1); }
Code cudaLaunchHostFunc(void* stream, void (*function)(void*), void* data) {
  return cuLaunchHostFunc(stream, function, data);
}

// Graphs. An executable graph is a copy of the captured one.

Code cudaStreamBeginCapture(void* stream) { return BeginCapture(stream); }
Code cudaStreamEndCapture(void*, Graph** graph) { return EndCapture(graph); }
Code cudaStreamIsCapturing(void* stream, int* status) {
  return cuStreamIsCapturing(stream, status);
}
Code cudaStreamGetCaptureInfo(void* stream, int* status, uint64_t* id, const Graph** graph) {
  Answer(graph, CaptureOf(stream));
  Answer(id, CaptureOf(stream) ? CaptureOf(stream)->id : 0);
  return cuStreamIsCapturing(stream, status);
}
Code cudaGraphGetNodes(Graph* graph, void*, size_t* count) {
  return Answer(count, graph->steps.size());
}
Code cudaGraphInstantiate(Graph** executable, Graph* graph) {
  return Answer(executable, new Graph(*graph));
}
[[gnu::alias("cudaGraphInstantiate")]] Code cudaGraphInstantiateWithFlags(Graph**, Graph*);
Code cudaGraphLaunch(Graph* graph, void* stream) { return Replay(*graph, stream); }
Code cudaGraphDestroy(Graph* graph) {
  delete graph;
  return kSuccess;
}
[[gnu::alias("cudaGraphDestroy")]] Code cudaGraphExecDestroy(Graph*);

// Memory.

Code cudaMemGetInfo(size_t* free, size_t* total) { return cuMemGetInfo_v2(free, total); }
Code cudaMalloc(void** address, size_t bytes) { return Reserve(address, bytes, CurrentDevice()); }
Code cudaHostAlloc(void** address, size_t bytes) { return Reserve(address, bytes, kPinned); }
Code cudaFree(void* address) { return Release(address); }
Code cudaFreeHost(void* address) { return Release(address); }
Code cudaPointerGetAttributes(cudaPointerAttributes* out, void* address) {
  const int owner = OwnerOf(address);
  std::memset(out, 0, sizeof *out);
  if (owner == kPageable) return kSuccess;
  out->type = owner == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  out->device = owner == kPinned ? 0 : owner;
  return Answer(&out->devicePointer, address);
}
Code cudaMemcpy(void* to, void* from, size_t bytes) {
  Copy(to, from, bytes, nullptr);
  return Synchronise(__func__, nullptr);
}
Code cudaMemcpyAsync(void* to, void* from, size_t bytes, int, void* stream) {
  return Copy(to, from, bytes, stream);
}
Code cudaMemcpyPeerAsync(void* to, int, void* from, int, size_t bytes, void* stream) {
  return Copy(to, from, bytes, stream);
}
Code cudaMemset(void* to, int value, size_t bytes) { return Fill(to, value, 1, bytes, nullptr); }
Code cudaMemsetAsync(void* to, int value, size_t bytes, void* stream) {
  return Fill(to, value, 1, bytes, stream);
}

// Kernels.

Code __cudaRegisterFunction(void*, const void* function, char*, const char* name) {
  const std::lock_guard lock(names_mutex);
  return Answer(&KernelNames()[function], name);
}
Code __cudaGetKernel(const void** kernel, const void* function) { return Answer(kernel, function); }
Code __cudaPushCallConfiguration(dim3, dim3, size_t, void* stream) {
  return Answer(&configured_stream, stream);
}
Code __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void** stream) {
  return Answer(stream, configured_stream);
}
Code cudaLaunchKernel(const void* function, dim3, dim3, void**, size_t, void* stream) {
  return Launch(NameOf(function), stream);
}
[[gnu::alias("cudaLaunchKernel")]] Code __cudaLaunchKernel(const void*, dim3, dim3, void**, size_t,
                                                           void*);
Code cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function) {
  return Launch(NameOf(function), config->stream);
}
Code cudaGetFuncBySymbol(const char** kernel, const void* function) {
  return Answer(kernel, NameOf(function));
}
Code cudaFuncGetAttributes(cudaFuncAttributes* out) {
  // Only the leading fields, since the struct grows from one release to the next.
  std::memset(out, 0, offsetof(cudaFuncAttributes, preferredShmemCarveout));
  out->binaryVersion = out->ptxVersion = 90;
  out->numRegs = 32;
  return Answer(&out->maxThreadsPerBlock, 1024);
}
Code cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  return Answer(blocks, 2);
}

}  // extern "C"
