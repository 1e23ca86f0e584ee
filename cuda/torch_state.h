// Keeps the caller's autocast, modes and transforms out of a call. All of it needs the GIL.
#pragma once

#include "python_scope.h"

#include <utility>

namespace jaxtorch {

inline PyObject* state_probes = nullptr;
inline PyObject* make_clean_state = nullptr;

inline void UseTorchState(PyObject* probes, PyObject* clean_state) {
  const Ref old_probes(std::exchange(state_probes, NewRef(probes)));
  const Ref old_maker(std::exchange(make_clean_state, NewRef(clean_state)));
}

// Here and not in Python, where one more function would add a fifth to a small call. It also
// covers the making of the operands, which would otherwise be inference tensors in later calls too.
class CleanStateScope {
 public:
  CleanStateScope() {
    for (Py_ssize_t i = state_probes ? PyTuple_Size(state_probes) : 0; i--;) {
      const Ref answer(PyObject_CallNoArgs(PyTuple_GetItem(state_probes, i)));
      if (!answer) return;
      if (PyObject_IsTrue(answer.get())) {
        const Ref context(PyObject_CallNoArgs(make_clean_state));
        if (!context || !Ref(PyObject_CallMethod(context.get(), "__enter__", nullptr))) return;
        context_ = NewRef(context.get());
        break;
      }
    }
    entered_ = true;
  }

  ~CleanStateScope() {
    if (!context_) return;
    const Ref context(context_);
    if (!Ref(PyObject_CallMethod(context_, "__exit__", "OOO", Py_None, Py_None, Py_None))) {
      PyErr_WriteUnraisable(context_);
    }
  }

  CleanStateScope(const CleanStateScope&) = delete;
  CleanStateScope& operator=(const CleanStateScope&) = delete;

  // If not, a Python error is set.
  bool entered() const { return entered_; }

 private:
  PyObject* context_ = nullptr;
  bool entered_ = false;
};

}  // namespace jaxtorch
