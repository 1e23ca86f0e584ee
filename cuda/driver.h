// The few functions of CUDA's driver that the handler calls itself. None needs the GIL.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>

namespace jaxtorch {

// Each returns 0 on success.
struct CudaDriver {
  int (*create_event)(void** event, unsigned flags) = nullptr;
  int (*record_event)(void* event, void* stream) = nullptr;
  int (*wait_for_event)(void* stream, void* event, unsigned flags) = nullptr;
  int (*copy)(void* to, void* from, size_t bytes, void* stream) = nullptr;
  int (*launch_graph)(void* graph, void* stream) = nullptr;
  int (*launch_kernel)(void* function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                       unsigned threads_x, unsigned threads_y, unsigned threads_z,
                       unsigned shared_bytes, void* stream, void** parameters,
                       void** extra) = nullptr;
};
inline CudaDriver cuda_driver;

// Has `stream` wait for all that `other` has been given so far. `device` must be the current one.
inline bool WaitForStream(int device, void* stream, void* other) {
  constexpr unsigned kWithoutTiming = 2;
  // A wait is for the latest record before it, so one event serves every call on a device.
  static std::mutex mutex;
  static auto& events = *new std::map<int, void*>;
  const std::lock_guard lock(mutex);
  void*& event = events[device];
  if (!event && (!cuda_driver.create_event || cuda_driver.create_event(&event, kWithoutTiming))) {
    return false;
  }
  return !cuda_driver.record_event(event, other) && !cuda_driver.wait_for_event(stream, event, 0);
}

// Puts a call between torch's earlier and later work, on its default stream and on the caller's.
// XLA's stream never waits for those by itself.
class OrderScope {
 public:
  OrderScope(int device, void* stream, void* caller)
      : device_(device), stream_(stream), caller_(caller) {
    entered_ = WaitForStream(device, stream, nullptr) &&
               (!caller || WaitForStream(device, stream, caller));
  }
  // This also keeps torch from reusing a freed weight's memory while the call reads it.
  ~OrderScope() {
    WaitForStream(device_, nullptr, stream_);
    if (caller_) WaitForStream(device_, caller_, stream_);
  }
  OrderScope(const OrderScope&) = delete;
  OrderScope& operator=(const OrderScope&) = delete;

  bool entered() const { return entered_; }

 private:
  const int device_;
  void *const stream_, *const caller_;
  bool entered_;
};

}  // namespace jaxtorch
