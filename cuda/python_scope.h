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

// Counts as a call under way, which exit waits for, unless the interpreter is exiting.
class CallScope {
 public:
  CallScope();
  ~CallScope();
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;

  bool entered() const { return entered_; }

 private:
  bool entered_;
};

// Holds the GIL for one call, unless the interpreter is exiting.
class PythonScope : public CallScope {
 public:
  PythonScope();
  ~PythonScope();

 private:
  PyGILState_STATE state_{};
};

// Whether this thread has a Python state other than one that a PythonScope gave it.
bool IsPythonThread();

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
