#include "compiled_object.h"

#include <exception>
#include <utility>
#include <vector>

namespace jaxtorch {
namespace {

constexpr char kName[] = "jaxtorch_prim.Compiled";

const Compiled* From(PyObject* object) {
  return static_cast<const Compiled*>(PyCapsule_GetPointer(object, kName));
}

// False, with an exception set, if `sequence` is none or `convert` raises.
template <typename Item, typename Convert>
bool Collect(PyObject* sequence, Convert convert, std::vector<Item>& items) {
  const Ref tuple(PySequence_Tuple(sequence));
  for (Py_ssize_t i = 0; !PyErr_Occurred() && i < PyTuple_Size(tuple.get()); ++i) {
    items.push_back(convert(PyTuple_GetItem(tuple.get(), i)));
  }
  return !PyErr_Occurred();
}

Compiled::Array ToArray(PyObject* spec) {
  Compiled::Array array;
  PyObject* shape;
  const char* dtype;
  if (PyArg_ParseTuple(spec, "Os", &shape, &dtype)) {
    array.dtype = dtype;
    Collect(shape, PyLong_AsLongLong, array.shape);
  }
  return array;
}

TensorHandle ToHandle(PyObject* capsule) { return PyCapsule_GetPointer(capsule, nullptr); }

bool CallPython(const Compiled& compiled, PyObject* function, int64_t number,
                const std::vector<TensorHandle>& operands, std::vector<TensorHandle>& results) {
  const Ref capsules(PyList_New(operands.size()));
  for (size_t i = 0; capsules && i < operands.size(); ++i) {
    const TensorHandle shared = compiled.Share(operands[i]);
    if (!shared) return false;
    PyObject* capsule = PyCapsule_New(shared, nullptr, nullptr);
    if (!capsule || PyList_SetItem(capsules.get(), i, capsule)) return false;
  }
  if (!capsules) return false;
  const Ref returned(PyObject_CallFunction(function, "LO", number, capsules.get()));
  const size_t count = std::exchange(results, {}).size();
  return returned && Collect(returned.get(), ToHandle, results) && results.size() == count;
}

}  // namespace

PyObject* PyLoadCompiled(PyObject*, PyObject* args) try {
  const char* path;
  int on_cuda, has_checks;
  PyObject *operands, *results, *constants;
  std::vector<Compiled::Array> operand_arrays, result_arrays;
  std::vector<TensorHandle> handles;
  if (!PyArg_ParseTuple(args, "spOOOp", &path, &on_cuda, &operands, &results, &constants,
                        &has_checks) ||
      !Collect(operands, ToArray, operand_arrays) || !Collect(results, ToArray, result_arrays) ||
      !Collect(constants, ToHandle, handles)) {
    return nullptr;
  }
  auto* made = new Compiled(path, on_cuda, operand_arrays, result_arrays, handles, has_checks);
  return PyCapsule_New(made, kName, [](PyObject* capsule) { delete From(capsule); });
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_OSError, "%s", error.what());
}

PyObject* PyRunCompiled(PyObject*, PyObject* args) {
  PyObject *object, *operands, *results, *function;
  int device;
  std::vector<void*> inputs, outputs;
  if (!PyArg_ParseTuple(args, "OiOOO", &object, &device, &operands, &results, &function) ||
      !Collect(operands, PyLong_AsVoidPtr, inputs) ||
      !Collect(results, PyLong_AsVoidPtr, outputs)) {
    return nullptr;
  }
  const Compiled* compiled = From(object);
  if (!compiled) return nullptr;
  if (!compiled->Takes(inputs.size(), outputs.size())) {
    return PyErr_Format(PyExc_ValueError, "the library takes another number of arrays");
  }
  PyThreadState* state;
  const CallOut call_out = [&](int64_t number, const auto& tensors, auto& made) {
    PyEval_RestoreThread(state);
    const bool succeeded = CallPython(*compiled, function, number, tensors, made);
    state = PyEval_SaveThread();
    return succeeded;
  };
  state = PyEval_SaveThread();
  const bool succeeded = compiled->Run(inputs.data(), outputs.data(), device, &call_out);
  PyEval_RestoreThread(state);
  return PyErr_Occurred() ? nullptr : PyBool_FromLong(succeeded);
}

bool CompiledSlot::Fill(PyObject* object) {
  const Compiled* compiled = From(object);
  if (compiled && !owner_) {
    owner_ = NewRef(object);
    compiled_ = compiled;
  }
  return compiled;
}

}  // namespace jaxtorch
