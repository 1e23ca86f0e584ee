"""How the handler finds functions of torch's libraries, whose names differ between systems."""

import ctypes

import torch

from jaxtorch_prim._compat.torch_tensors import TORCH_EXTENSION
from jaxtorch_prim.runtime import handler


def test_the_thread_controls_are_those_that_torch_obeys():
    names = "torch_get_num_threads", "omp_set_num_threads"
    get, set_ = (handler.address_in(TORCH_EXTENSION, name) for name in names)
    before, count = torch.get_num_threads(), ctypes.c_uint32()
    try:
        ctypes.CFUNCTYPE(None, ctypes.c_int)(set_)(before + 1)
        ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(get)(ctypes.byref(count))
        assert count.value == torch.get_num_threads() == before + 1
    finally:
        torch.set_num_threads(before)
