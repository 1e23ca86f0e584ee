// The pretend machine behind every entry point: its devices, memory, streams and journal.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace stand_in {

inline constexpr char kDeviceName[] = "Stand-in, not a GPU";
inline constexpr int kCudaVersion = 13000;
// Pages are mapped only when a copy touches them, so most of this costs the host nothing.
inline constexpr size_t kDeviceBytes = size_t{16} << 30;

// The driver and the runtime agree on these numbers.
enum Code {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidDevice = 101,
  kNotFound = 500,
  kNotSupported = 801,
  kForbiddenInCapture = 900,
  kCaptureInvalidated = 901,
};

// Stores an answer where the caller asked for one.
template <typename To, typename From>
Code Answer(To* place, From value) {
  if (place) *place = (To)value;
  return kSuccess;
}

// Devices.

int DeviceCount();
// The calling thread's. It is -1 until the thread chooses or needs one.
extern thread_local int chosen_device;
inline int CurrentDevice() { return chosen_device < 0 ? 0 : chosen_device; }
int DeviceAttribute(int attribute, int device);

// A value that no other stream, event or descriptor has.
uintptr_t NewHandle();

// Memory. A device's addresses are not readable, so host code that follows one crashes.

inline constexpr int kPinned = -1, kPageable = -2;
// Addresses alone use up none of the device's memory.
Code Reserve(void* address_out, size_t bytes, int device, bool is_addresses_alone = false);
Code Release(const void* address);
size_t FreeBytes(int device);
// A device's number, kPinned or kPageable.
int OwnerOf(const void* address);
// Where the host can reach the bytes at this address.
char* HostView(const void* address);

// Work. It is done at once, or kept if its stream is capturing.

Code Launch(const char* kernel, const void* stream);
Code Copy(void* to, const void* from, size_t bytes, const void* stream);
Code Fill(void* to, uint32_t pattern, size_t width, size_t count, const void* stream);
Code Synchronise(const char* entry_point, const void* stream);
Code MarkEvent(const char* kind, const void* event, const void* stream);

// cuBLAS and cuDNN launch on the stream that this thread last gave to one of their handles.
extern thread_local const void* library_stream;

// CUDA graphs. A thread captures one stream at a time.

struct Graph {
  uintptr_t id = NewHandle();
  std::vector<std::function<void()>> steps;
  bool is_broken = false;
};
Code BeginCapture(const void* stream);
Code EndCapture(Graph** graph);
// Null unless the stream is capturing.
const Graph* CaptureOf(const void* stream);
Code Replay(const Graph& graph, const void* stream);

}  // namespace stand_in
