#include "python_scope.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

namespace jaxtorch {
namespace {

std::atomic<bool> closed{false};
std::atomic<int> active_calls{0};
thread_local bool state_is_ours = false;

// A forked child has none of the parent's threads, so none of its calls to wait for.
[[maybe_unused]] const int kForkHook = pthread_atfork(nullptr, nullptr, [] { active_calls = 0; });

struct DecrefQueue {
  std::mutex mutex;
  std::vector<PyObject*> objects;
  bool scheduled = false;
};

// Never destroyed: XLA may free an executable after static destructors have run.
DecrefQueue& Queue() {
  static auto* queue = new DecrefQueue;
  return *queue;
}

Ref FormatException(PyObject* exception) {
  Ref traceback(PyImport_ImportModule("traceback"));
  if (!traceback) return nullptr;
  Ref lines(PyObject_CallMethod(traceback.get(), "format_exception", "(O)", exception));
  if (!lines) return nullptr;
  Ref empty(PyUnicode_FromString(""));
  Ref text(empty ? PyUnicode_Join(empty.get(), lines.get()) : nullptr);
  return Ref(text ? PyUnicode_AsEncodedString(text.get(), "utf-8", "backslashreplace") : nullptr);
}

}  // namespace

CallScope::CallScope() {
  ++active_calls;
  entered_ = !closed;
}

CallScope::~CallScope() { --active_calls; }

PythonScope::PythonScope() {
  if (!entered()) return;
  const bool new_thread = PyGILState_GetThisThreadState() == nullptr;
  state_ = PyGILState_Ensure();
  if (!new_thread) return;
  // One unmatched Ensure keeps the thread's state, which costs more to rebuild than a call takes.
  PyGILState_Ensure();
  state_is_ours = true;
}

PythonScope::~PythonScope() {
  if (entered()) PyGILState_Release(state_);
}

bool IsPythonThread() { return !state_is_ours && PyGILState_GetThisThreadState() != nullptr; }

void ClosePython() {
  {
    std::lock_guard lock(Queue().mutex);
    closed = true;
  }
  while (active_calls > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void DecrefLater(PyObject* object) {
  DecrefQueue& queue = Queue();
  std::lock_guard lock(queue.mutex);
  if (closed) return;
  queue.objects.push_back(object);
  if (queue.scheduled) return;
  // If Python's own queue is full, the next DecrefLater or registration catches up.
  queue.scheduled = Py_AddPendingCall([](void*) { return DrainDecrefs(), 0; }, nullptr) == 0;
}

void DrainDecrefs() {
  std::vector<PyObject*> objects;
  {
    std::lock_guard lock(Queue().mutex);
    objects.swap(Queue().objects);
    Queue().scheduled = false;
  }
  for (PyObject* object : objects) Py_DECREF(object);
}

std::string TakeErrorText() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Ref owned_type(type), owned_value(value), owned_traceback(traceback);
  if (!value) return "unknown error";
  if (traceback) PyException_SetTraceback(value, traceback);
  Ref text = FormatException(value);
  if (text) {
    std::string message(PyBytes_AsString(text.get()), PyBytes_Size(text.get()));
    // XLA takes a C string.
    std::replace(message.begin(), message.end(), '\0', ' ');
    return message;
  }
  // Formatting runs Python code, which a second Ctrl-C can interrupt.
  PyErr_Clear();
  Ref name(PyType_GetName(Py_TYPE(value)));
  const char* utf8 = name ? PyUnicode_AsUTF8AndSize(name.get(), nullptr) : nullptr;
  PyErr_Clear();
  return utf8 ? utf8 : "unknown error";
}

}  // namespace jaxtorch
