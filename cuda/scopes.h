// Per-thread state that a call sets for torch, and puts back for XLA on every exit.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jaxtorch {

// XLA's threads flush denormals to zero, and PyTorch's do not.
class DenormalScope {
 public:
  DenormalScope() : saved_(Read()) {
    if (saved_ & kFlushBits) Write(saved_ & ~kFlushBits);
  }
  ~DenormalScope() {
    if (Read() != saved_) Write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 0x8040;  // FTZ and DAZ
  static uint64_t Read() { return _mm_getcsr(); }
  static void Write(uint64_t control) { _mm_setcsr(static_cast<unsigned>(control)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = 1 << 24;  // FZ
  static uint64_t Read() {
    uint64_t control;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    return control;
  }
  static void Write(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control)); }
#else
#error "jaxtorch_prim supports x86-64 and AArch64 only"
#endif
  const uint64_t saved_;
};

// Three functions of libtorch's stable C shim. Each returns 0 on success.
struct CudaShim {
  int32_t (*get_current_stream)(int32_t device, void** stream) = nullptr;
  int32_t (*create_stream_guard)(void* stream, int32_t device, void** guard) = nullptr;
  int32_t (*delete_stream_guard)(void* guard) = nullptr;
};
inline CudaShim cuda_shim;

// Makes XLA's stream and device torch's current ones.
class StreamScope {
 public:
  StreamScope() = default;
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;
  ~StreamScope() {
    if (guard_) cuda_shim.delete_stream_guard(guard_);
  }

  // Null on success, else what went wrong.
  const char* Enter(void* stream, int32_t device) {
    if (!cuda_shim.create_stream_guard) {
      return "the arrays are on a GPU, but torch has no usable CUDA. Install a CUDA build of "
             "torch, or put the arrays on the CPU with jax.device_put.";
    }
    if (cuda_shim.get_current_stream(device, &caller_) != 0 ||
        cuda_shim.create_stream_guard(stream, device, &guard_) != 0) {
      return "torch could not switch to XLA's CUDA stream. Run `python -m jaxtorch_prim` to check "
             "that JAX and torch see the same devices.";
    }
    return nullptr;
  }

  // The stream that was torch's current one on this thread.
  void* caller() const { return caller_; }

 private:
  void* caller_ = nullptr;
  void* guard_ = nullptr;
};

}  // namespace jaxtorch
