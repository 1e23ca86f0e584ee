// Keeps the caller's autocast, modes and transforms out of a call. All of it needs the GIL.
#pragma once

#include "python_scope.h"

#include <utility>

namespace jaxtorch {

inline PyObject* state_probes = nullptr;
inline PyObject* clean_caller = nullptr;

inline void UseTorchState(PyObject* probes, PyObject* call_cleanly) {
  const Ref old_probes(std::exchange(state_probes, NewRef(probes)));
  const Ref old_caller(std::exchange(clean_caller, NewRef(call_cleanly)));
}

// Here and not in Python, where one more function would add a fifth to a small call.
inline PyObject* CallInCleanState(PyObject* run, PyObject* operands) {
  for (Py_ssize_t i = state_probes ? PyTuple_Size(state_probes) : 0; i--;) {
    const Ref answer(PyObject_CallNoArgs(PyTuple_GetItem(state_probes, i)));
    if (!answer) return nullptr;
    if (PyObject_IsTrue(answer.get())) {
      return PyObject_CallFunctionObjArgs(clean_caller, run, operands, nullptr);
    }
  }
  return PyObject_Call(run, operands, nullptr);
}

}  // namespace jaxtorch
