// Runs a small CPU program on the calling thread alone.
//
// MKL shares even tiny work among an OpenMP team. Waking one that sleeps takes longer than the
// work, and each of XLA's threads would start a team of its own.
#pragma once

#include <cstdint>

namespace jaxtorch {

// Functions of libtorch and the libraries that it links. The settings are the calling thread's.
struct ThreadControls {
  int32_t (*get_torch_threads)(uint32_t* count) = nullptr;
  void (*set_openmp_threads)(int count) = nullptr;
  // Returns the previous setting. Null without MKL.
  int (*set_mkl_threads)(int count) = nullptr;
  // Ends the calling thread's team. Null if OpenMP is too old for that.
  int (*pause_openmp)(int kind) = nullptr;
};
inline ThreadControls thread_controls;

class OneThreadScope {
 public:
  OneThreadScope() {
    // Asking torch also makes it set this thread up now, and not over our setting.
    if (thread_controls.get_torch_threads) thread_controls.get_torch_threads(&openmp_);
    if (openmp_ <= 1) return;
    thread_controls.set_openmp_threads(1);
    if (thread_controls.set_mkl_threads) mkl_ = thread_controls.set_mkl_threads(1);
  }
  OneThreadScope(const OneThreadScope&) = delete;
  OneThreadScope& operator=(const OneThreadScope&) = delete;
  ~OneThreadScope() {
    if (openmp_ <= 1) return;
    thread_controls.set_openmp_threads(openmp_);
    if (thread_controls.set_mkl_threads) thread_controls.set_mkl_threads(mkl_);
  }

 private:
  uint32_t openmp_ = 1;
  int mkl_ = 0;
};

}  // namespace jaxtorch
