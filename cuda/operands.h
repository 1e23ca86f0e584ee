// One call's operands, and the results that it writes itself, as tensors over XLA's buffers. Needs
// the GIL.
#pragma once

#include "python_scope.h"

#include "dlpack.h"
#include "registry.h"
#include "xla/ffi/api/c_api.h"

namespace jaxtorch {

// Making a tensor costs as much as a small kernel, and XLA often passes the same buffers again.
// So where only PyTorch's own operators see them, the last call's tensors are used again. In
// between they point at memory that may be gone, and nothing can reach them.
class Operands {
 public:
  Operands(const Target& target, const XLA_FFI_CallFrame& frame, DLDevice device);

  // Null, with an exception set, on failure.
  PyObject* tuple() const { return complete_ ? last_.tuple : nullptr; }

  // Ends the loan. False, with an exception set, if a kept tensor could not be cut off.
  bool Return(bool succeeded);

  ~Operands() { Py_XDECREF(last_.tuple); }
  Operands(const Operands&) = delete;
  Operands& operator=(const Operands&) = delete;

 private:
  const Target& target_;
  LastOperands last_;
  bool complete_ = false;
};

}  // namespace jaxtorch
