// Holding the GIL and owning Python references, from threads that XLA may own.
#pragma once

#include <Python.h>

#include <memory>
#include <string>

namespace jaxtorch {

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Ref = std::unique_ptr<PyObject, Decref>;

inline PyObject* NewRef(PyObject* object) {
  Py_INCREF(object);
  return object;
}

// Holds the GIL for one call, unless the interpreter is exiting.
class PythonScope {
 public:
  PythonScope();
  ~PythonScope();
  PythonScope(const PythonScope&) = delete;
  PythonScope& operator=(const PythonScope&) = delete;

  bool entered() const { return entered_; }

 private:
  bool entered_;
  PyGILState_STATE state_{};
};

// Refuses new calls and waits for those under way. A thread that asked for the GIL after the
// interpreter began to finalise would hang or be killed. Call this without the GIL.
void ClosePython();

// Drops a reference soon. Never waits for the GIL, so any thread may call it under any lock.
void DecrefLater(PyObject* object);

// Drops the references that DecrefLater has queued. Needs the GIL.
void DrainDecrefs();

// Clears the pending exception and returns its type, message and traceback.
std::string TakeErrorText();

}  // namespace jaxtorch
