// The Python module `jaxtorch_prim._native`. Its functions are described in _native.pyi.
#include "python_scope.h"

#include <cstring>
#include <utility>
#include <vector>

#include "driver.h"
#include "handler.h"
#include "pool.h"
#include "registry.h"
#include "scopes.h"
#include "tensors.h"
#include "threads.h"
#include "torch_state.h"

namespace jaxtorch {
namespace {

constexpr char kPinName[] = "jaxtorch_prim.Pin";

PyObject* PyUseExchangeApi(PyObject*, PyObject* capsule) {
  return UseExchangeApi(capsule) ? NewRef(Py_None) : nullptr;
}

PyObject* PyUseRevoke(PyObject*, PyObject* function) {
  UseRevoke(function);
  Py_RETURN_NONE;
}

PyObject* PyUseTorchState(PyObject*, PyObject* args) {
  PyObject *probes, *clean_state;
  if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &probes, &clean_state)) return nullptr;
  UseTorchState(probes, clean_state);
  Py_RETURN_NONE;
}

PyObject* PyUseCudaShim(PyObject*, PyObject* args) {
  unsigned long long get_stream, create_guard, delete_guard;
  if (!PyArg_ParseTuple(args, "KKK", &get_stream, &create_guard, &delete_guard)) return nullptr;
  cuda_shim = {reinterpret_cast<decltype(CudaShim::get_current_stream)>(get_stream),
               reinterpret_cast<decltype(CudaShim::create_stream_guard)>(create_guard),
               reinterpret_cast<decltype(CudaShim::delete_stream_guard)>(delete_guard)};
  Py_RETURN_NONE;
}

// A converter for PyArg_ParseTuple, from an int to a pointer of any type.
int ToAddress(PyObject* number, void* pointer) {
  const void* address = PyLong_AsVoidPtr(number);
  std::memcpy(pointer, &address, sizeof address);
  return !PyErr_Occurred();
}

PyObject* PyUseCudaDriver(PyObject*, PyObject* args) {
  CudaDriver given;
  if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&", ToAddress, &given.create_event, ToAddress,
                        &given.record_event, ToAddress, &given.wait_for_event, ToAddress,
                        &given.copy, ToAddress, &given.launch_graph, ToAddress,
                        &given.launch_kernel)) {
    return nullptr;
  }
  cuda_driver = given;
  Py_RETURN_NONE;
}

// More converters for PyArg_ParseTuple, for the parts of a capture.

template <typename Item, int (*Convert)(PyObject*, void*)>
int ToVector(PyObject* list, void* vector) {
  const Py_ssize_t size = PyList_Size(list);
  for (Py_ssize_t i = 0; i < size; ++i) {
    Item& item = static_cast<std::vector<Item>*>(vector)->emplace_back();
    if (!Convert(PyList_GetItem(list, i), &item)) return 0;
  }
  return size >= 0;
}

int ToParameter(PyObject* number, void* parameter) {
  *static_cast<Parameter*>(parameter) = PyLong_AsLongLong(number);
  return !PyErr_Occurred();
}

int ToMemcpy(PyObject* tuple, void* out) {
  Memcpy& copy = *static_cast<Memcpy*>(out);
  return PyArg_ParseTuple(tuple, "O&O&n", ToParameter, &copy.to, ToParameter, &copy.from,
                          &copy.bytes);
}

int ToKernelLaunch(PyObject* tuple, void* out) {
  KernelLaunch& launch = *static_cast<KernelLaunch*>(out);
  return PyArg_ParseTuple(tuple, "O&IIIO&", ToAddress, &launch.function, &launch.blocks,
                          &launch.threads, &launch.shared_bytes, ToVector<Parameter, ToParameter>,
                          &launch.parameters);
}

int ToCopies(PyObject* tuple, void* out) {
  Copies& copies = *static_cast<Copies*>(out);
  return PyArg_ParseTuple(tuple, "O&O&", ToVector<Memcpy, ToMemcpy>, &copies.memcpys,
                          ToVector<KernelLaunch, ToKernelLaunch>, &copies.launches);
}

PyObject* PyAddCapture(PyObject*, PyObject* args) {
  const char* key;
  Capture capture;
  if (!PyArg_ParseTuple(args, "sO&iO&O&O&O&", &key, ToAddress, &capture.graph, &capture.device,
                        ToAddress, &capture.stream, ToVector<void*, ToAddress>, &capture.addresses,
                        ToCopies, &capture.before, ToCopies, &capture.after)) {
    return nullptr;
  }
  if (const Pin target = Find(key)) target->captures.Add(std::move(capture));
  Py_RETURN_NONE;
}

PyObject* PyDropCaptures(PyObject*, PyObject* args) {
  const char* key;
  if (!PyArg_ParseTuple(args, "s", &key)) return nullptr;
  if (const Pin target = Find(key)) target->captures.Clear();
  Py_RETURN_NONE;
}

PyObject* PyUseThreadControls(PyObject*, PyObject* args) {
  unsigned long long get_torch, set_openmp, set_mkl, pause;
  if (!PyArg_ParseTuple(args, "KKKK", &get_torch, &set_openmp, &set_mkl, &pause)) return nullptr;
  if (!get_torch || !set_openmp) Py_RETURN_NONE;  // A torch that was built without OpenMP.
  thread_controls = {reinterpret_cast<decltype(ThreadControls::get_torch_threads)>(get_torch),
                     reinterpret_cast<decltype(ThreadControls::set_openmp_threads)>(set_openmp),
                     reinterpret_cast<decltype(ThreadControls::set_mkl_threads)>(set_mkl),
                     reinterpret_cast<decltype(ThreadControls::pause_openmp)>(pause)};
  Py_RETURN_NONE;
}

PyObject* PyUsePool(PyObject*, PyObject* args) {
  const char *library, *allocate, *release;
  if (!PyArg_ParseTuple(args, "sss", &library, &allocate, &release)) return nullptr;
  return PyBool_FromLong(UsePool(library, allocate, release));
}

PyObject* PyTrimPool(PyObject*, PyObject*) {
  TrimPool();
  Py_RETURN_NONE;
}

PyObject* PyPoolBytes(PyObject*, PyObject*) { return PyLong_FromSize_t(PoolBytesInUse()); }

PyObject* PyRegister(PyObject*, PyObject* args) {
  const char* key;
  PyObject *runs, *write, *change = Py_None;
  int reuse = 0, on_one_thread = 0, needs_team = 0, is_ordered = 0;
  PyObject* positions = nullptr;
  if (!PyArg_ParseTuple(args, "sOO|pO!pppO", &key, &runs, &write, &reuse, &PyTuple_Type, &positions,
                        &on_one_thread, &needs_team, &is_ordered, &change)) {
    return nullptr;
  }
  std::vector<size_t> placed(positions ? PyTuple_Size(positions) : 0);
  for (size_t i = 0; i < placed.size(); ++i) {
    placed[i] = PyLong_AsSize_t(PyTuple_GetItem(positions, i));
    if (PyErr_Occurred()) return nullptr;
  }
  DrainDecrefs();
  Pin pin = Register(key, runs, write, reuse, std::move(placed), on_one_thread, needs_team,
                     is_ordered, change);
  return PyCapsule_New(new Pin(std::move(pin)), kPinName, [](PyObject* capsule) {
    delete static_cast<Pin*>(PyCapsule_GetPointer(capsule, kPinName));
  });
}

PyObject* PyAttachCompiled(PyObject*, PyObject* args) {
  PyObject *capsule, *compiled;
  if (!PyArg_ParseTuple(args, "OO", &capsule, &compiled)) return nullptr;
  auto* pin = static_cast<Pin*>(PyCapsule_GetPointer(capsule, kPinName));
  return pin && (*pin)->compiled.Fill(compiled) ? NewRef(Py_None) : nullptr;
}

PyObject* PyGuardDeleter(PyObject*, PyObject* capsule) {
  return GuardDeleter(capsule) ? NewRef(capsule) : nullptr;
}

PyObject* PyTargetCount(PyObject*, PyObject*) { return PyLong_FromSize_t(TargetCount()); }

PyObject* PyPauseWorkers(PyObject*, PyObject* paused) {
  workers_paused = paused == Py_True;
  Py_RETURN_NONE;
}

PyObject* PyClose(PyObject*, PyObject*) {
  PyThreadState* state = PyEval_SaveThread();
  ClosePython();
  PyEval_RestoreThread(state);
  Py_RETURN_NONE;
}

bool AddHandler(PyObject* module, const char* name, XLA_FFI_Handler* handler) {
  Ref capsule(PyCapsule_New(reinterpret_cast<void*>(handler), nullptr, nullptr));
  return capsule && PyModule_AddObjectRef(module, name, capsule.get()) == 0;
}

PyMethodDef methods[] = {
    {"use_exchange_api", PyUseExchangeApi, METH_O, nullptr},
    {"use_revoke", PyUseRevoke, METH_O, nullptr},
    {"use_torch_state", PyUseTorchState, METH_VARARGS, nullptr},
    {"use_cuda_shim", PyUseCudaShim, METH_VARARGS, nullptr},
    {"use_cuda_driver", PyUseCudaDriver, METH_VARARGS, nullptr},
    {"use_thread_controls", PyUseThreadControls, METH_VARARGS, nullptr},
    {"use_pool", PyUsePool, METH_VARARGS, nullptr},
    {"trim_pool", PyTrimPool, METH_NOARGS, nullptr},
    {"pool_bytes", PyPoolBytes, METH_NOARGS, nullptr},
    {"register", PyRegister, METH_VARARGS, nullptr},
    {"attach_compiled", PyAttachCompiled, METH_VARARGS, nullptr},
    {"load_compiled", PyLoadCompiled, METH_VARARGS, nullptr},
    {"run_compiled", PyRunCompiled, METH_VARARGS, nullptr},
    {"guard_deleter", PyGuardDeleter, METH_O, nullptr},
    {"target_count", PyTargetCount, METH_NOARGS, nullptr},
    {"add_capture", PyAddCapture, METH_VARARGS, nullptr},
    {"drop_captures", PyDropCaptures, METH_VARARGS, nullptr},
    {"pause_workers", PyPauseWorkers, METH_O, nullptr},
    {"close", PyClose, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace jaxtorch

PyMODINIT_FUNC PyInit__native() {
  using namespace jaxtorch;
  Ref module(PyModule_Create(&definition));
  const bool complete =
      module && AddHandler(module.get(), "cpu_instantiate", jaxtorch_prim_cpu_instantiate) &&
      AddHandler(module.get(), "cpu_execute", jaxtorch_prim_cpu_execute) &&
      AddHandler(module.get(), "cuda_execute", jaxtorch_prim_cuda_execute);
  return complete ? module.release() : nullptr;
}
