// The CUDA graphs that Python has captured of one program. Replaying one needs no GIL.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jaxtorch {

// A number or an address. A negative one stands for the address that a call's array has: -1 for
// the first, -2 for the second, and so on through the operands and then the results.
using Parameter = int64_t;

struct Memcpy {
  Parameter to, from;
  size_t bytes;
};

struct KernelLaunch {
  void* function;
  unsigned blocks, threads, shared_bytes;
  std::vector<Parameter> parameters;
};

// The copies between a call's arrays and a graph's own buffers. Small ones share a kernel.
struct Copies {
  std::vector<Memcpy> memcpys;
  std::vector<KernelLaunch> launches;
};

struct Capture {
  void* graph;
  int device;
  // The graphs of a device share their temporaries, so they all run on this one stream.
  void* stream;
  // The address that each operand and result must have. Null if it is copied, or never touched.
  std::vector<void*> addresses;
  Copies before, after;
};

class Captures {
 public:
  enum class Outcome { kNoneFits, kLaunched, kFailed };

  bool empty() const { return empty_; }

  // Whoever adds a capture keeps its graph, buffers and kernels alive.
  void Add(Capture capture);
  void Clear();

  Outcome Replay(const XLA_FFI_CallFrame& frame, int device, void* stream) const;

 private:
  // Also held from the copies in to the copies out, which no other thread's may come between.
  mutable std::mutex mutex_;
  std::vector<Capture> captures_;
  std::atomic<bool> empty_{true};
};

}  // namespace jaxtorch
