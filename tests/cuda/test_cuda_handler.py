"""The real CUDA handler, with a hand-built call frame and a stand-in for libtorch's streams.

The buffers' addresses are made up, and nothing reads through them.
"""

import ctypes
import functools
import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, POINTER, c_int32, c_void_p
from pathlib import Path

import call_frame
import jax
import pytest
import torch
from call_frame import FAILED_PRECONDITION, NOT_FOUND, UNKNOWN, Error, buffer

from jaxtorch_prim import _native, make_primitive
from jaxtorch_prim.runtime import cuda, handler

XLA_STREAM, CALLER_STREAM, DEVICE = 0x7F00_0000_A000, 0x7F00_0000_B000, 3
BEFORE, DURING = (CALLER_STREAM, 0), (XLA_STREAM, DEVICE)

_keys = (f"stand-in-{n}" for n in itertools.count())


class Current(threading.local):
    state = BEFORE


class Shim:
    """Keeps a current stream and device for each thread, as torch does."""

    def __init__(self):
        self.current, self.guards, self.failing = Current(), {}, None
        handles = itertools.count(1)

        @CFUNCTYPE(c_int32, c_int32, POINTER(c_void_p))
        def get_stream(device, stream):
            self.asked_device = device
            stream[0] = self.current.state[0]
            return self.failing == "get_stream"

        @CFUNCTYPE(c_int32, c_void_p, c_int32, POINTER(c_void_p))
        def create_guard(stream, device, guard):
            if self.failing == "create_guard":
                return 1
            guard[0] = handle = next(handles)
            self.guards[handle], self.current.state = self.current.state, (stream, device)
            return 0

        @CFUNCTYPE(c_int32, c_void_p)
        def delete_guard(guard):
            self.current.state = self.guards.pop(guard)
            return 0

        self.functions = get_stream, create_guard, delete_guard

    @property
    def is_restored(self):
        return self.current.state == BEFORE and not self.guards


@pytest.fixture
def shim():
    handler.install()
    stand_in = Shim()
    _native.use_cuda_shim(*map(call_frame.address, stand_in.functions))
    yield stand_in
    _native.use_cuda_shim(0, 0, 0)
    cuda.prepare.cache_clear()
    cuda.prepare()


def call(run, operands=(), results=(), write=None, stream=XLA_STREAM, device=DEVICE):
    key = next(_keys)
    pin = _native.register(key, {i: functools.partial(run, i) for i in range(DEVICE + 1)}, write)
    error = call_frame.call(key, operands, results, stream=stream, device=device)
    del pin
    return error


def never(*args):
    raise AssertionError("the torch code ran")


def describe(tensor):
    return str(tensor.device), tensor.dtype, tensor.shape, tensor.stride(), tensor.data_ptr()


def test_the_symbol_is_the_one_registered_with_xla():
    signature = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    get_pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    assert get_pointer(_native.cuda_execute, None) == call_frame.handler_address()


def test_metadata_has_a_version_that_xla_accepts_and_no_command_buffer_trait():
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    runtime = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    metadata = call_frame.query_metadata()
    assert (0, 1) <= (metadata.version.major, metadata.version.minor) <= runtime
    assert metadata.traits == 0


def test_operands_arrive_uncopied_on_xlas_device(shim):
    seen = []

    def run(index, *operands):
        seen.extend([index, *map(describe, operands)])
        return ()

    operands = [buffer(0x1000, 2, 3), buffer(0x2000, dtype=call_frame.S32), buffer(0x1000, 6)]
    assert call(run, operands) is None
    assert seen == [
        DEVICE,
        ("cuda:3", torch.float32, (2, 3), (3, 1), 0x1000),
        ("cuda:3", torch.int32, (), (), 0x2000),
        ("cuda:3", torch.float32, (6,), (1,), 0x1000),
    ]


def test_an_empty_operand_may_have_no_address(shim):
    shapes = []
    assert call(lambda _, x: shapes.append(x.shape) or (), [buffer(None, 0, 3)]) is None
    assert shapes == [(0, 3)]


def test_every_result_is_written_by_torch_on_xlas_stream(shim):
    # Small, dense and on the host: the CPU handler would memcpy these, which would crash here.
    results, seen = (torch.ones(4), torch.ones(2, 2)), {}

    def write(given, destinations):
        assert all(a is b for a, b in zip(given, results, strict=True))
        seen.update({i: describe(d) for i, d in destinations.items()}, state=shim.current.state)

    assert call(lambda _: results, [], [buffer(0x3000, 4), buffer(0x4000, 2, 2)], write) is None
    assert seen == {
        0: ("cuda:3", torch.float32, (4,), (1,), 0x3000),
        1: ("cuda:3", torch.float32, (2, 2), (2, 1), 0x4000),
        "state": DURING,
    }
    assert shim.is_restored


def test_the_stream_and_device_are_fetched_for_each_call(shim):
    seen = []

    def run(index):
        seen.append((index, shim.current.state, shim.asked_device))
        return ()

    for stream, device in [DURING, (0xD000, 1)]:
        assert call(run, stream=stream, device=device) is None
        assert shim.is_restored
    shim.current.state = (None, 0)
    assert call(run) is None
    assert seen == [
        (DEVICE, DURING, DEVICE),
        (1, (0xD000, 1), 1),
        (DEVICE, DURING, DEVICE),
    ]


def test_overlapping_calls_each_keep_their_own_streams(shim):
    both_inside, seen = threading.Barrier(2, timeout=30), {}

    def run(index):
        both_inside.wait()
        seen[index] = shim.current.state
        return ()

    def on_thread(device):
        shim.current.state = (0xB0 + device, 0)
        return call(run, stream=0xA0 + device, device=device), shim.current.state

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(on_thread, [0, 1])) == [(None, (0xB0, 0)), (None, (0xB1, 0))]
    assert seen == {0: (0xA0, 0), 1: (0xA1, 1)}


def raising(error):
    def fail(*args):
        raise error

    return fail


@pytest.mark.parametrize(
    "run, operands, write, message",
    [
        (raising(KeyError("lost")), [], never, r"(?s)Traceback.*in fail.*KeyError: 'lost'"),
        (raising(KeyboardInterrupt()), [], never, "KeyboardInterrupt"),
        (lambda _: [torch.ones(1)], [], raising(OSError("full")), "OSError: full"),
        (lambda _: [], [], never, "expected 1 results, got 0"),
        (lambda _: None, [], never, "TypeError"),
        (never, [buffer(0x1000, 2, dtype=call_frame.S4)], never, "torch has no dtype"),
    ],
    ids=["run", "interrupt", "write", "count", "no sequence", "dtype"],
)
def test_a_failure_is_reported_and_the_stream_restored(shim, run, operands, write, message):
    error = call(run, operands, [buffer(0x3000, 1)], write)
    assert error.code == UNKNOWN
    assert error.message.startswith("torch function 'probe' failed")
    assert re.search(message, error.message)
    assert shim.is_restored
    assert call(lambda _: ()) is None


def test_torchs_out_of_memory_error_gains_a_note_on_jaxs_settings():
    fail = raising(torch.OutOfMemoryError("CUDA out of memory."))
    f = make_primitive(fail, backend="eager", out_shapes=lambda x: x)
    with pytest.raises(Exception, match=r"(?s)CUDA out of memory.*XLA_PYTHON_CLIENT_PREALLOCATE"):
        jax.jit(f)(jax.numpy.ones(2)).block_until_ready()


@pytest.mark.parametrize("request_name", ["stream", "device"])
def test_xlas_own_error_is_handed_back(shim, request_name):
    refusal = Error(12, f"no {request_name}")
    assert call(never, **{request_name: refusal}) is refusal
    assert shim.is_restored


@pytest.mark.parametrize("function", ["get_stream", "create_guard"])
def test_nothing_runs_if_torch_cannot_switch_streams(shim, function):
    shim.failing = function
    error = call(never)
    assert error.code == FAILED_PRECONDITION
    assert "python -m jaxtorch_prim" in error.message
    assert shim.is_restored


def test_a_torch_without_cuda_is_named(shim):
    _native.use_cuda_shim(0, 0, 0)
    error = call(never)
    assert error.code == FAILED_PRECONDITION
    assert "Install a CUDA build of torch" in error.message


def test_an_unknown_key_is_an_error(shim):
    error = call_frame.call("no such key", stream=XLA_STREAM, device=DEVICE)
    assert error.code == NOT_FOUND
    assert shim.is_restored


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch, but no device")
def test_torch_has_the_shim_functions_with_the_signatures_that_the_handler_uses():
    addresses = cuda.shim_addresses()
    assert all(addresses)
    assert len(set(addresses)) == 3

    header = Path(torch.__file__).parent / "include/torch/csrc/inductor/aoti_torch/c/shim.h"
    text = re.sub(r"//.*", "", header.read_text())
    declared = [re.search(rf"{name}\((.*?)\);", text, re.S)[1] for name in cuda.SHIM_FUNCTIONS]
    assert [[part.split()[0] for part in found.split(",")] for found in declared] == [
        ["int32_t", "void**"],
        ["void*", "int32_t", "CUDAStreamGuardHandle*"],
        ["CUDAStreamGuardHandle"],
    ]
