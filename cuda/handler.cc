#include "python_scope.h"

#include <cstdio>
#include <exception>
#include <optional>
#include <string>
#include <string_view>

#include "driver.h"
#include "handler.h"
#include "operands.h"
#include "pool.h"
#include "registry.h"
#include "scopes.h"
#include "tensors.h"
#include "threads.h"
#include "torch_state.h"

namespace jaxtorch {
namespace {

// The FFI version of the oldest supported jaxlib. Newer runtimes accept it.
constexpr int kFfiMajor = 0;
constexpr int kFfiMinor = 3;

// XLA asks for metadata by calling the handler with an otherwise empty frame.
bool AnswerMetadataQuery(XLA_FFI_CallFrame* frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) {
    return false;
  }
  auto* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, kFfiMajor, kFfiMinor};
  // Not command-buffer compatible: a replay would use temporaries that torch has since freed.
  metadata->traits = 0;
  return true;
}

std::string_view StringAttribute(const XLA_FFI_CallFrame* frame, std::string_view name) {
  const XLA_FFI_Attrs& attrs = frame->attrs;
  for (int64_t i = 0; i < attrs.size; ++i) {
    if (attrs.types[i] == XLA_FFI_AttrType_STRING &&
        std::string_view(attrs.names[i]->ptr, attrs.names[i]->len) == name) {
      auto* value = static_cast<XLA_FFI_ByteSpan*>(attrs.attrs[i]);
      return {value->ptr, value->len};
    }
  }
  return {};
}

XLA_FFI_Error* Fail(const XLA_FFI_CallFrame* frame, XLA_FFI_Error_Code code,
                    const std::string& why) {
  const std::string message =
      "torch function '" + std::string(StringAttribute(frame, "name")) + "' failed: " + why;
  // The other devices may wait in a collective for ever, so that no one reads the error.
  if (StringAttribute(frame, "devices") == "many") std::fprintf(stderr, "%s\n", message.c_str());
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message.c_str(),
                                 code};
  return frame->api->XLA_FFI_Error_Create(&args);
}

const XLA_FFI_Buffer& AsBuffer(void* argument) { return *static_cast<XLA_FFI_Buffer*>(argument); }

bool Store(const Target& target, PyObject* results, const XLA_FFI_Rets& buffers, DLDevice device) {
  if (PyTuple_Size(results) != buffers.size) {
    PyErr_Format(PyExc_RuntimeError, "expected %zd results, got %zd",
                 static_cast<Py_ssize_t>(buffers.size), PyTuple_Size(results));
    return false;
  }
  Ref destinations;
  auto placed = target.placed.begin();
  for (int64_t i = 0; i < buffers.size; ++i) {
    if (placed != target.placed.end() && *placed == static_cast<size_t>(i)) {
      ++placed;
      continue;
    }
    const XLA_FFI_Buffer& buffer = AsBuffer(buffers.rets[i]);
    if (device.device_type == kDLCPU) {
      if (CopyIfPlain(PyTuple_GetItem(results, i), buffer)) continue;
      AdviseHugePages(buffer);
    }
    if (!destinations) destinations.reset(PyDict_New());
    Ref position(destinations ? PyLong_FromLongLong(i) : nullptr);
    Ref tensor(position ? Borrow(buffer, device) : nullptr);
    if (!tensor || PyDict_SetItem(destinations.get(), position.get(), tensor.get())) return false;
  }
  return !destinations ||
         Ref(PyObject_CallFunctionObjArgs(target.write, results, destinations.get(), nullptr));
}

bool Run(const Target& target, PyObject* arguments, const XLA_FFI_Rets& buffers, DLDevice device) {
  const Ref index(PyLong_FromLong(device.device_id));
  const Ref run(index ? PyObject_GetItem(target.runs, index.get()) : nullptr);
  const Ref returned(run ? PyObject_Call(run.get(), arguments, nullptr) : nullptr);
  const Ref results(returned ? PySequence_Tuple(returned.get()) : nullptr);
  return results && Store(target, results.get(), buffers, device);
}

// The body that CPU and CUDA share.
XLA_FFI_Error* Call(const Target& target, XLA_FFI_CallFrame* frame, DLDevice device) try {
  // If compiled code fails, the call goes on to Python, which finds out why.
  if (target.compiled.Run(*frame, device.device_id)) return nullptr;
  PythonScope python;
  if (!python.entered()) return Fail(frame, XLA_FFI_Error_Code_CANCELLED, "Python is exiting.");
  DenormalScope denormals;
  const CleanStateScope clean;
  if (!clean.entered()) return Fail(frame, XLA_FFI_Error_Code_UNKNOWN, TakeErrorText());
  Operands operands(target, *frame, device);
  XLA_FFI_Error* error = nullptr;
  if (!operands.tuple() || !Run(target, operands.tuple(), frame->rets, device)) {
    error = Fail(frame, XLA_FFI_Error_Code_UNKNOWN, TakeErrorText());
  }
  if (!operands.Return(error == nullptr)) {
    const std::string why = TakeErrorText();
    if (!error) error = Fail(frame, XLA_FFI_Error_Code_UNKNOWN, why);
  }
  return error;
} catch (const std::exception& error) {
  return Fail(frame, XLA_FFI_Error_Code_INTERNAL, error.what());
}

// If they have changed, the call goes on to Python, which says how.
bool WeightsAreUnchanged(const Target& target) {
  if (target.change == Py_None) return true;
  const PythonScope python;
  if (!python.entered()) return false;
  const Ref change(PyObject_CallNoArgs(target.change));
  if (!change) PyErr_Clear();
  return change.get() == Py_None;
}

XLA_FFI_Error* CallOnCuda(const Target& target, XLA_FFI_CallFrame* frame, DLDevice device,
                          void* stream) {
  const CallScope call;
  if (!call.entered()) return Fail(frame, XLA_FFI_Error_Code_CANCELLED, "Python is exiting.");
  StreamScope streams;
  if (const char* problem = streams.Enter(stream, device.device_id)) {
    return Fail(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION, problem);
  }
  std::optional<OrderScope> order;
  if (target.is_ordered && !order.emplace(device.device_id, stream, streams.caller()).entered()) {
    return Fail(
        frame, XLA_FFI_Error_Code_INTERNAL,
        "CUDA could not order it after torch's streams. An earlier kernel may have failed.");
  }
  // A profile of operators needs Python to run them.
  if (!target.captures.empty() && !workers_paused && WeightsAreUnchanged(target)) {
    const Captures::Outcome outcome = target.captures.Replay(*frame, device.device_id, stream);
    if (outcome == Captures::Outcome::kLaunched) return nullptr;
    if (outcome == Captures::Outcome::kFailed) {
      return Fail(frame, XLA_FFI_Error_Code_INTERNAL,
                  "its CUDA graph did not launch. Unset JAXTORCH_PRIM_CUDA_GRAPHS to see why.");
    }
  }
  return Call(target, frame, device);
}

XLA_FFI_Error* Execute(XLA_FFI_CallFrame* frame, DLDevice device, void* stream) try {
  const Pin target = Find(StringAttribute(frame, "key"));
  if (!target) {
    return Fail(frame, XLA_FFI_Error_Code_NOT_FOUND,
                "its program is not in this process. An exported or serialised computation holds "
                "no PyTorch code, so it runs only where it was lowered. Call make_primitive and "
                "jax.jit again here.");
  }
  if (device.device_type != kDLCPU) return CallOnCuda(*target, frame, device, stream);
  if (target->on_one_thread) {
    const OneThreadScope one_thread;
    return Call(*target, frame, device);
  }
  XLA_FFI_Error* error = nullptr;
  const auto call = [&] {
    const PoolScope pool;
    error = Call(*target, frame, device);
  };
  target->needs_team ? RunWithTeam(call) : target->pace.Run(call);
  return error;
} catch (const std::exception& error) {
  return Fail(frame, XLA_FFI_Error_Code_INTERNAL, error.what());
}

}  // namespace
}  // namespace jaxtorch

using namespace jaxtorch;

// CPU calls run later, on XLA's threads, when Python may have dropped the executable. A pin kept
// as the call site's state lives until they are done. On CUDA the handler has already run by
// the time a dispatch returns, so the pin that Python's executable holds is enough.
XLA_FFI_Error* jaxtorch_prim_cpu_instantiate(XLA_FFI_CallFrame* frame) {
  if (AnswerMetadataQuery(frame)) return nullptr;
  static XLA_FFI_TypeId pin_type{0};
  static const XLA_FFI_TypeInfo pin_info{XLA_FFI_TypeInfo_STRUCT_SIZE, nullptr,
                                         [](void* pin) { delete static_cast<Pin*>(pin); }};
  static const bool registered = [frame] {
    constexpr std::string_view name = "jaxtorch_prim.Pin";
    XLA_FFI_Type_Register_Args args{XLA_FFI_Type_Register_Args_STRUCT_SIZE,
                                    nullptr,
                                    {name.data(), name.size()},
                                    &pin_type,
                                    &pin_info};
    return frame->api->XLA_FFI_Type_Register(&args) == nullptr;
  }();
  if (!registered) return Fail(frame, XLA_FFI_Error_Code_INTERNAL, "XLA refused its state type.");
  auto pin = std::make_unique<Pin>(Find(StringAttribute(frame, "key")));
  XLA_FFI_State_Set_Args args{XLA_FFI_State_Set_Args_STRUCT_SIZE, nullptr,   frame->ctx,
                              XLA_FFI_ExecutionStage_INSTANTIATE, &pin_type, pin.get()};
  XLA_FFI_Error* error = frame->api->XLA_FFI_State_Set(&args);
  if (!error) pin.release();
  return error;
}

XLA_FFI_Error* jaxtorch_prim_cpu_execute(XLA_FFI_CallFrame* frame) {
  if (AnswerMetadataQuery(frame)) return nullptr;
  return Execute(frame, {kDLCPU, 0}, nullptr);
}

XLA_FFI_Error* jaxtorch_prim_cuda_execute(XLA_FFI_CallFrame* frame) {
  if (AnswerMetadataQuery(frame)) return nullptr;
  XLA_FFI_Stream_Get_Args stream{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx, nullptr};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_Stream_Get(&stream)) return error;
  XLA_FFI_DeviceOrdinal_Get_Args device{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                        frame->ctx, 0};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_DeviceOrdinal_Get(&device)) return error;
  return Execute(frame, {kDLCUDA, device.device_ordinal}, stream.stream);
}
