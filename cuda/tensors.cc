#include "tensors.h"

#include <cstring>
#include <utility>
#include <vector>

#include "system.h"

namespace jaxtorch {
namespace {

constexpr DLPackVersion kVersion = {1, 3};
// Past this size torch's own copy wins: it is parallel and lets go of the GIL.
constexpr size_t kMemcpyLimit = 256 << 10;
constexpr uintptr_t kHugePage = 2 << 20;

const DLPackExchangeAPI* exchange = nullptr;
PyObject* revoke_function = nullptr;

// `bits` is 0 for a type that torch lacks.
DLDataType ToDLPack(XLA_FFI_DataType dtype) {
  switch (dtype) {
      // clang-format off
    case XLA_FFI_DataType_PRED:       return {kDLBool, 8, 1};
    case XLA_FFI_DataType_S8:         return {kDLInt, 8, 1};
    case XLA_FFI_DataType_S16:        return {kDLInt, 16, 1};
    case XLA_FFI_DataType_S32:        return {kDLInt, 32, 1};
    case XLA_FFI_DataType_S64:        return {kDLInt, 64, 1};
    case XLA_FFI_DataType_U8:         return {kDLUInt, 8, 1};
    case XLA_FFI_DataType_U16:        return {kDLUInt, 16, 1};
    case XLA_FFI_DataType_U32:        return {kDLUInt, 32, 1};
    case XLA_FFI_DataType_U64:        return {kDLUInt, 64, 1};
    case XLA_FFI_DataType_BF16:       return {kDLBfloat, 16, 1};
    case XLA_FFI_DataType_F16:        return {kDLFloat, 16, 1};
    case XLA_FFI_DataType_F32:        return {kDLFloat, 32, 1};
    case XLA_FFI_DataType_F64:        return {kDLFloat, 64, 1};
    case XLA_FFI_DataType_C64:        return {kDLComplex, 64, 1};
    case XLA_FFI_DataType_C128:       return {kDLComplex, 128, 1};
    case XLA_FFI_DataType_F8E4M3FN:   return {kDLFloat8_e4m3fn, 8, 1};
    case XLA_FFI_DataType_F8E4M3FNUZ: return {kDLFloat8_e4m3fnuz, 8, 1};
    case XLA_FFI_DataType_F8E5M2:     return {kDLFloat8_e5m2, 8, 1};
    case XLA_FFI_DataType_F8E5M2FNUZ: return {kDLFloat8_e5m2fnuz, 8, 1};
    case XLA_FFI_DataType_F8E8M0FNU:  return {kDLFloat8_e8m0fnu, 8, 1};
    default:                          return {0, 0, 0};
      // clang-format on
  }
}

size_t ByteSize(const XLA_FFI_Buffer& buffer) {
  size_t size = ToDLPack(buffer.dtype).bits / 8;
  for (int64_t axis = 0; axis < buffer.rank; ++axis) size *= buffer.dims[axis];
  return size;
}

bool IsRowMajorTwin(const DLTensor& tensor, const XLA_FFI_Buffer& buffer) {
  const DLDataType dtype = ToDLPack(buffer.dtype);
  if (tensor.dtype.code != dtype.code || tensor.dtype.bits != dtype.bits ||
      tensor.dtype.lanes != dtype.lanes || tensor.ndim != buffer.rank) {
    return false;
  }
  int64_t dense_stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != buffer.dims[axis]) return false;
    if (tensor.strides && tensor.shape[axis] > 1 && tensor.strides[axis] != dense_stride) {
      return false;
    }
    dense_stride *= tensor.shape[axis];
  }
  return true;
}

}  // namespace

bool UseExchangeApi(PyObject* capsule) {
  auto* api = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!api) return false;
  if (api->header.version.major != kVersion.major) {
    PyErr_Format(PyExc_ImportError,
                 "jaxtorch_prim was built for DLPack %u, but this torch speaks DLPack %u. "
                 "Upgrade jaxtorch_prim, or install an older torch.",
                 kVersion.major, api->header.version.major);
    return false;
  }
  exchange = api;
  return true;
}

PyObject* Borrow(const XLA_FFI_Buffer& buffer, DLDevice device) {
  const DLDataType dtype = ToDLPack(buffer.dtype);
  if (dtype.bits == 0) {
    return PyErr_Format(PyExc_TypeError, "torch has no dtype for XLA type %d", int{buffer.dtype});
  }
  // Torch copies the shape and the strides, so they need not outlive this function.
  thread_local std::vector<int64_t> strides;
  strides.resize(buffer.rank);
  int64_t stride = 1;
  for (int64_t axis = buffer.rank - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    if (buffer.dims[axis] > 1) stride *= buffer.dims[axis];
  }
  auto* managed =
      new DLManagedTensorVersioned{kVersion,
                                   nullptr,
                                   [](DLManagedTensorVersioned* self) { delete self; },
                                   0,
                                   {buffer.data, device, static_cast<int32_t>(buffer.rank), dtype,
                                    buffer.dims, strides.data(), 0}};
  void* tensor = nullptr;
  if (exchange->managed_tensor_to_py_object_no_sync(managed, &tensor) != 0) return nullptr;
  return static_cast<PyObject*>(tensor);
}

void UseRevoke(PyObject* function) {
  const Ref previous(std::exchange(revoke_function, NewRef(function)));
}

bool RevokeIfKept(PyObject* tensor) {
  return Py_REFCNT(tensor) == 1 ||
         Ref(PyObject_CallFunctionObjArgs(revoke_function, tensor, nullptr));
}

bool CopyIfPlain(PyObject* result, const XLA_FFI_Buffer& buffer) {
  const size_t size = ByteSize(buffer);
  if (size > kMemcpyLimit || !exchange->dltensor_from_py_object_no_sync) return false;
  DLTensor tensor;
  if (exchange->dltensor_from_py_object_no_sync(result, &tensor) != 0) {
    PyErr_Clear();  // The slow path meets the same problem, and names the result.
    return false;
  }
  // Torch's lazy zero tensors have no data.
  if (tensor.device.device_type != kDLCPU || !tensor.data || !IsRowMajorTwin(tensor, buffer)) {
    return false;
  }
  if (size) std::memcpy(buffer.data, static_cast<char*>(tensor.data) + tensor.byte_offset, size);
  return true;
}

bool GuardDeleter(PyObject* capsule) {
  auto* tensor = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  if (!tensor) return false;
  if (tensor->dl_tensor.device.device_type == kDLCUDAHost) tensor->dl_tensor.device = {kDLCPU, 0};
  tensor->manager_ctx = new DLManagedTensor(*tensor);
  tensor->deleter = [](DLManagedTensor* self) {
    const std::unique_ptr<DLManagedTensor> original(
        static_cast<DLManagedTensor*>(self->manager_ctx));
    *self = *original;
    if (const CallScope call; call.entered() && self->deleter) self->deleter(self);
  };
  return true;
}

void AdviseHugePages(const XLA_FFI_Buffer& buffer) {
  const auto start = reinterpret_cast<uintptr_t>(buffer.data);
  const size_t size = ByteSize(buffer);
  if (size < kHugePage / 4) return;
  // Rounded outwards: residuals lie side by side in one allocation, and few span a whole page.
  // The advice changes no contents, and skips addresses that are not mapped.
  const uintptr_t first = start & ~(kHugePage - 1);
  const uintptr_t last = (start + size + kHugePage - 1) & ~(kHugePage - 1);
  PreferHugePages(reinterpret_cast<void*>(first), last - first);
}

}  // namespace jaxtorch
