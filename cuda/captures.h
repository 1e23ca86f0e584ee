// The CUDA graphs that Python has captured of one program. Replaying one needs no GIL.
#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jaxtorch {

// Where a graph has one operand or result. If it has no bytes to copy, that is XLA's own buffer,
// and the graph fits only a call with that address. Otherwise it is a stand-by buffer of torch's.
struct CapturedArray {
  void* address;
  size_t bytes_in, bytes_out;
};

struct Capture {
  void* graph;
  int device;
  // The graphs of a device share their temporaries, so they all run on this one stream.
  void* stream;
  // The operands, and then the results.
  std::vector<CapturedArray> arrays;
};

class Captures {
 public:
  enum class Outcome { kNoneFits, kLaunched, kFailed };

  bool empty() const { return empty_; }

  // Whoever adds a capture keeps its graph and buffers alive.
  void Add(Capture capture);

  Outcome Replay(const XLA_FFI_CallFrame& frame, int device, void* stream) const;

 private:
  // Also held from the copies in to the copies out, which no other thread's may come between.
  mutable std::mutex mutex_;
  std::vector<Capture> captures_;
  std::atomic<bool> empty_{true};
};

}  // namespace jaxtorch
