// The XLA FFI handlers behind `stablehlo.custom_call @jaxtorch_prim_call`.
#pragma once

#include "xla/ffi/api/c_api.h"

#define JAXTORCH_EXPORT extern "C" __attribute__((visibility("default")))

JAXTORCH_EXPORT XLA_FFI_Error* jaxtorch_prim_cpu_instantiate(XLA_FFI_CallFrame* frame);
JAXTORCH_EXPORT XLA_FFI_Error* jaxtorch_prim_cpu_execute(XLA_FFI_CallFrame* frame);
JAXTORCH_EXPORT XLA_FFI_Error* jaxtorch_prim_cuda_execute(XLA_FFI_CallFrame* frame);
