// A library that Inductor compiled, run through AOTInductor's C interface with no GIL.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jaxtorch {

// An owning pointer to a tensor, as libtorch's C shim passes them.
using TensorHandle = void*;

// Runs the call-out with this number, on borrowed operands. Fills in new results, or returns false.
using CallOut = std::function<bool(int64_t number, const std::vector<TensorHandle>& operands,
                                   std::vector<TensorHandle>& results)>;

// The library takes dense operands and then constants. It returns dense results and then, if it
// has checks, whether they passed.
class Compiled {
 public:
  struct Array {
    std::string dtype;
    std::vector<int64_t> shape;
  };

  // Throws std::runtime_error. Otherwise it takes over the constants.
  Compiled(const char* path, bool on_cuda, const std::vector<Array>& operands,
           const std::vector<Array>& results, std::vector<TensorHandle> constants, bool has_checks);
  ~Compiled();

  bool Takes(size_t operands, size_t results) const {
    return operands == operands_.size() && results == results_.size();
  }

  // Another handle to the same tensor, or null.
  TensorHandle Share(TensorHandle tensor) const;

  // False if a kernel or a check failed, which says no more than that. Any number of threads may
  // run at once. On CUDA it uses torch's current stream.
  bool Run(void* const* operands, void* const* results, int device, const CallOut* call_out) const;

  // The same on a call's own buffers.
  bool Run(const XLA_FFI_CallFrame& frame, int device) const;

 private:
  struct Library;
  struct Instance;
  struct Call;
  struct Layout {
    int32_t dtype;
    std::vector<int64_t> shape, strides;
    int64_t bytes;
  };

  Layout LayoutOf(const Array& array) const;
  std::unique_ptr<Instance> Take(int device) const;

  const std::unique_ptr<const Library> library_;
  const bool on_cuda_, has_checks_;
  std::vector<Layout> operands_, results_;
  const std::vector<TensorHandle> constants_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Instance>> idle_;
};

}  // namespace jaxtorch
