"""The caller's arrays never change, and nothing that outlives a call points into XLA's memory."""

import contextlib
import gc
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hazards import at_call_time, fails, finish
from isolation import isolated

from jaxtorch_prim import make_primitive
from jaxtorch_prim._compat import torch_tensors
from support import DEVICE, assert_close, normal, tensor

# 40 MB: the allocator unmaps so large a block when it is freed, so a stale pointer faults.
LARGE = 10_000_000

TRACEABLE_WRITES = {
    "relu": lambda x: torch.nn.ReLU(inplace=True)(x),
    "add": lambda x: x.add_(1),
    "view": lambda x: x.view(-1)[1:].mul_(3),
    "item": lambda x: x.__setitem__(0, 7.0),
    "out": lambda x: torch.exp(x, out=x),
    "data": lambda x: x.data.zero_(),
    "detach": lambda x: x.detach().neg_(),
    "foreach": lambda x: torch._foreach_add_([x], 1),
    "transpose": lambda x: x.t_().add_(1),
}
OPAQUE_WRITES = {
    "numpy": lambda x: x.cpu().numpy().fill(5),
    "dlpack": lambda x: torch.from_numpy(np.from_dlpack(x.cpu())).fill_(5),
    "storage": lambda x: x.untyped_storage().fill_(0),
    "branch": lambda x: x.add_(1) if x.min() < 0 else None,
}


def check_write(write, backend):
    def code(x):
        write(x)
        return x * 2

    f, x = make_primitive(code, backend=backend), normal(3, 3)
    before = np.array(x)
    assert_close(f(x), code(tensor(before)))
    assert_close(jax.jit(lambda x: (f(x), x + f(x) * 0))(x), (code(tensor(before)), before))
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("write", TRACEABLE_WRITES)
def test_writing_to_an_argument_leaves_the_callers_array(backend, write):
    check_write(TRACEABLE_WRITES[write], backend)


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("write", OPAQUE_WRITES)
def test_writing_behind_torchs_back_leaves_the_callers_array(backend, write):
    check_write(OPAQUE_WRITES[write], backend)


def test_an_array_passed_twice_is_two_tensors(backend):
    x = normal(4)
    before = np.array(x)
    f = make_primitive(lambda a, b: a.add_(1) * b, backend=backend)
    assert_close(jax.jit(lambda x: f(x, x))(x), (before + 1) * before)
    assert_close(f(x, x), (before + 1) * before)
    np.testing.assert_array_equal(x, before)


def test_numpy_and_torch_arguments_are_left_alone(backend):
    array, held = np.ones(64, np.float32), torch.ones(64, device=DEVICE)
    f = make_primitive(lambda a, b: a.add_(1) + b.add_(1), backend=backend)
    assert_close(f(array, held), np.full(64, 4))
    assert_close((array, held), (np.ones(64), np.ones(64)))


def test_a_custom_operator_that_declares_a_write_gets_a_copy(backend):
    @torch.library.custom_op(f"safety::bump_{backend}", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        x.add_(1)

    check_write(bump, backend)


@pytest.mark.parametrize("backend", ["eager", "graph"])
def test_only_the_eager_backend_copies_its_inputs(backend):
    seen = []
    op = at_call_time(lambda x: seen.append(x.data_ptr()) or x + 1)
    x = normal(1000)
    finish(make_primitive(op, backend=backend), x)
    assert (seen[-1] == x.unsafe_buffer_pointer()) == (backend == "graph")


def run_on_a_large_array_then_free_it(f):
    x = jnp.ones(LARGE)
    try:
        finish(jax.jit(f), x)
    finally:
        x.delete()
        gc.collect()
        finish(jnp.full, LARGE, 9.0)


def assert_holds(kept, value):
    assert kept.flatten()[[0, -1]].tolist() == [value, value]


def assert_is_safe(kept, backend):
    """A graph lends XLA's memory. Newer torch then swaps a copy in, and older torch raises."""
    if backend == "graph" and torch_tensors.can_revoke_storage() and not torch_tensors._swap_memory:
        with pytest.raises(RuntimeError, match="Clone a tensor"):
            assert_holds(kept(), 1)
    else:
        assert_holds(kept(), 1)


KEEPS = {
    "input": (lambda x: x, lambda kept: kept),
    "view": (lambda x: x[5:].view(5, -1), lambda kept: kept),
    "data": (lambda x: x.data, lambda kept: kept),
    "storage": (lambda x: x.untyped_storage(), lambda s: torch.empty(0, device=DEVICE).set_(s)),
}


@pytest.mark.parametrize("what", KEEPS)
@isolated
def test_a_kept_input_is_a_copy_or_is_taken_back(backend, what):
    keep, read = KEEPS[what]
    kept = []
    op = at_call_time(lambda x: kept.append(keep(x)) or x + 1)
    run_on_a_large_array_then_free_it(make_primitive(op, backend=backend))
    assert_is_safe(lambda: read(kept[-1]), backend)


@isolated
def test_a_kept_result_is_apart_from_the_array_that_jax_gets(backend):
    kept = []
    op = at_call_time(lambda x: kept.append(x + 1) or kept[-1])
    result = finish(make_primitive(op, backend=backend), jnp.ones(LARGE))
    kept[-1].fill_(5)
    assert result[-1] == 2
    result.delete()
    assert_holds(kept[-1], 5)


@isolated
def test_eager_code_may_keep_a_numpy_view():
    kept = []

    def keeps(x):
        kept.append(x.cpu().numpy())
        return x + 1

    run_on_a_large_array_then_free_it(make_primitive(keeps))
    assert kept[-1].min() == kept[-1].max() == 1


@pytest.mark.parametrize("escapes", [True, False])
@isolated
def test_every_frame_of_a_kept_exception_can_be_read(backend, escapes):
    kept = []

    def keeps(x):
        try:
            raise ValueError("kept")
        except ValueError as error:
            kept.append(error)
            if escapes:
                raise
        return x.clone()

    with fails("kept") if escapes else contextlib.nullcontext():
        run_on_a_large_array_then_free_it(make_primitive(at_call_time(keeps), backend=backend))
    # As a debugger or an error reporter would: the library's own frames are among them.
    *_, (innermost, _) = traceback.walk_tb(kept[-1].__traceback__)
    tensors = [
        leaf
        for frame, _ in traceback.walk_stack(innermost)
        for value in frame.f_locals.values()
        for leaf in (value if isinstance(value, (list, tuple)) else [value])
        if isinstance(leaf, torch.Tensor)
    ]
    assert len(tensors) > 1
    assert_is_safe(lambda: innermost.f_locals["x"], backend)
    # The library's frames hold XLA's operands as well as copies. Only the former are taken back.
    for held in tensors:
        try:
            assert_holds(held, 1)
        except RuntimeError as error:
            assert "Clone a tensor" in str(error)


def test_a_module_that_caches_its_input_keeps_nothing(backend):
    class Caches(torch.nn.Module):
        def forward(self, x):
            self.last = x
            return x + 1

    module, x = Caches(), normal(3)
    assert_close(make_primitive(module, backend=backend)(x), x + 1)
    assert not hasattr(module, "last")
