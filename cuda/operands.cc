#include "operands.h"

#include <utility>

#include "tensors.h"

namespace jaxtorch {

// Taken out of the target, so that no two threads have the same tensors.
Operands::Operands(const Target& target, const XLA_FFI_CallFrame& frame, DLDevice device)
    : target_(target), last_(std::exchange(target.last, {})) {
  const size_t inputs = frame.args.size, count = inputs + target.placed.size();
  if (!target.placed.empty() && target.placed.back() >= static_cast<size_t>(frame.rets.size)) {
    PyErr_SetString(PyExc_RuntimeError, "the call has fewer results than its program");
    return;
  }
  const bool is_new =
      !last_.tuple || last_.device != device.device_id || last_.addresses.size() != count;
  if (is_new) {
    const Ref stale(std::exchange(last_.tuple, PyTuple_New(count)));
    if (!last_.tuple) return;
    last_.device = device.device_id;
    last_.addresses.resize(count);
  }
  for (size_t i = 0; i < count; ++i) {
    // A key stands for one program, so shapes and dtypes are the same in every call.
    const auto& buffer = *static_cast<XLA_FFI_Buffer*>(
        i < inputs ? frame.args.args[i] : frame.rets.rets[target.placed[i - inputs]]);
    if (i >= inputs && device.device_type == kDLCPU) AdviseHugePages(buffer);
    if (!is_new && last_.addresses[i] == buffer.data) continue;
    PyObject* tensor = Borrow(buffer, device);
    if (!tensor || PyTuple_SetItem(last_.tuple, i, tensor)) return;
    last_.addresses[i] = buffer.data;
  }
  complete_ = true;
}

bool Operands::Return(bool succeeded) {
  if (!complete_) return true;
  bool reusable = succeeded && target_.reuses_operands && Py_REFCNT(last_.tuple) == 1;
  for (size_t i = 0; i < last_.addresses.size(); ++i) {
    PyObject* tensor = PyTuple_GetItem(last_.tuple, i);
    reusable &= Py_REFCNT(tensor) == 1;
    if (!RevokeIfKept(tensor)) return false;
  }
  if (reusable) std::swap(last_, target_.last);
  return true;
}

}  // namespace jaxtorch
