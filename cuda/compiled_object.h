// Compiled libraries as Python objects. Tensors cross as capsules of handles, which their receiver
// takes over.
#pragma once

#include "python_scope.h"

#include <atomic>

#include "compiled.h"

namespace jaxtorch {

// `load_compiled` and `run_compiled`, which _native.pyi describes.
PyObject* PyLoadCompiled(PyObject* module, PyObject* args);
PyObject* PyRunCompiled(PyObject* module, PyObject* args);

// Where a target keeps compiled code that needs nothing from Python.
class CompiledSlot {
 public:
  ~CompiledSlot() {
    if (owner_) DecrefLater(owner_);
  }

  // Keeps the first object from `load_compiled` that it is given. Needs the GIL. False, with an
  // exception set, for any other object.
  bool Fill(PyObject* object);

  // False if it is empty, or the call failed.
  bool Run(const XLA_FFI_CallFrame& frame, int device) const {
    const Compiled* compiled = compiled_;
    return compiled && compiled->Run(frame, device);
  }

 private:
  PyObject* owner_ = nullptr;
  std::atomic<const Compiled*> compiled_{nullptr};
};

}  // namespace jaxtorch
