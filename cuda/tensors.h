// XLA's buffers as torch tensors and back, through DLPack's C exchange API. All need the GIL.
#pragma once

#include "python_scope.h"

#include "dlpack.h"
#include "xla/ffi/api/c_api.h"

namespace jaxtorch {

// Takes torch's exchange API from its capsule. False, with an exception set, if it does not fit.
bool UseExchangeApi(PyObject* capsule);

// A tensor over the buffer's own memory. Null, with an exception set, on failure.
PyObject* Borrow(const XLA_FFI_Buffer& buffer, DLDevice device);

// Sets the Python function that cuts a borrowed tensor off from XLA's memory.
void UseRevoke(PyObject* function);

// Calls that function unless the caller holds the tensor's only reference. False if it raised.
bool RevokeIfKept(PyObject* tensor);

// Copies a result that is small, dense, on the host and just what `buffer` declares.
// False for any other result, which is left for torch to check and copy.
bool CopyIfPlain(PyObject* result, const XLA_FFI_Buffer& buffer);

// Torch's DLPack deleter takes the GIL, which aborts the process once Python is exiting. This
// makes the capsule's tensor leak then instead. It also calls pinned memory the CPU's, since
// torch imports it under no other name. False, with an exception set, for another capsule.
bool GuardDeleter(PyObject* capsule);

// Asks for huge pages under a large host buffer, which XLA maps afresh for each execution.
void AdviseHugePages(const XLA_FFI_Buffer& buffer);

}  // namespace jaxtorch
