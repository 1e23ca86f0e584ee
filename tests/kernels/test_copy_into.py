"""`copy_into` launches no kernel on a CPU, so this file runs again in Triton's interpreter."""

import os
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from jaxtorch_prim.kernels import toolchain
from jaxtorch_prim.kernels.copy import copy_into
from layout_cases import DTYPES, check_copy, interpreted_launches, random_bits
from support import DEVICE, run_python

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture
def kernels():
    """In the interpreter, fails a test that launches no kernel."""
    if not IS_INTERPRETED:
        yield
        return
    with interpreted_launches() as launched:
        yield
    assert launched


def test_the_copies_are_right_where_the_kernels_make_them():
    command = [
        sys.executable,
        "-m",
        "pytest",
        __file__,
        "-q",
        "-k",
        "layout or lazy or kept or threads",
    ]
    settings = {"TRITON_INTERPRET": "1", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_layout_in_one_call(dtype, kernels):
    base = random_bits(96, 80, dtype=dtype, device=DEVICE)
    views = [base, base.T, base[1:, ::3], base[0].expand(5, 80), base[2, 3], base[:0]]
    check_copy(copy_into, views)


def test_lazy_bits_and_zero_tensors_are_resolved(kernels):
    z = torch.full((32, 32), 2 + 5j, device=DEVICE).T
    sources = [z.conj(), z.conj().imag, torch._efficientzerotensor((32, 32), device=DEVICE), z]
    destinations = [torch.ones(32, 32, dtype=s.dtype, device=DEVICE) for s in sources]
    copy_into(sources, destinations)
    for destination, expected in zip(destinations, [2 - 5j, -5, 0, 2 + 5j], strict=True):
        assert (destination == expected).all()


def test_nothing_is_kept_and_autograd_sees_nothing(kernels):
    source = torch.ones(64, 64, device=DEVICE, requires_grad=True).T
    destination = torch.empty(64, 64, device=DEVICE)
    copy_into([source], [destination])
    assert not destination.requires_grad
    references = weakref.ref(source), weakref.ref(destination)
    del source, destination
    assert [reference() for reference in references] == [None, None]


def test_lengths_must_match():
    copy_into([], [])
    with pytest.raises(ValueError, match="1 sources for 0 destinations"):
        copy_into([torch.ones(1)], [])


def test_threads(kernels):
    def copy(n):
        check_copy(copy_into, [random_bits(64 + n, 64, device=DEVICE).T])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(copy, range(64)))


def test_a_cpu_copy_does_not_import_triton():
    run_python("""
        import sys, torch
        from jaxtorch_prim.kernels.copy import copy_into
        copy_into([torch.ones(64, 64).T], [torch.empty(64, 64)])
        assert "triton" not in sys.modules
    """)


BREAKAGES = {
    "pip install triton": lambda patch: patch.setitem(sys.modules, "triton", None),
    "needs a C compiler": lambda patch: patch.setenv("CC", "/no/such/compiler"),
    "is too old": lambda patch: patch.setattr("triton.__version__", "3.1.0"),
    "Unset TRITON_INTERPRET": lambda patch: patch.setenv("TRITON_INTERPRET", "1"),
}


@pytest.mark.parametrize("message", BREAKAGES)
def test_a_missing_tool_warns_once(message, monkeypatch):
    # Imported first, so that it does not start in interpreter mode.
    import triton  # noqa: F401

    monkeypatch.setattr(toolchain, "_usable", None)
    monkeypatch.setattr("jaxtorch_prim.kernels.copy._KERNEL_DEVICES", (DEVICE.type,))
    BREAKAGES[message](monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            check_copy(copy_into, [random_bits(64, 64, device=DEVICE).T])
    assert [message in str(warning.message) for warning in caught] == [True]
    assert not toolchain.triton_is_usable()
