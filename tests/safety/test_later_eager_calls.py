"""Only an eager program's first call is watched. Later ones, on any branch, are just as safe."""

import functools
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hazards import fails, finish
from torch import nn

from jaxtorch_prim import make_primitive
from jaxtorch_prim.modules.private_copy import COPIED_BYTES
from support import DEVICE, assert_close, lasting_log, normal, tensor

USUAL, RARE = jnp.ones(3), -jnp.ones(3)


class Branching(nn.Module):
    def __init__(self, rare):
        super().__init__()
        self.layer, self.rare = nn.Linear(3, 3, device=DEVICE), rare
        self.register_buffer("count", torch.zeros((), device=DEVICE))

    def forward(self, x):
        y = self.layer(x) + self.count
        return self.rare(self, y) if x.sum() < 0 else y


@pytest.fixture
def warmed_up(jit):
    def warm_up(function, *args, **kwargs):
        function = jit(function)
        for _ in range(3):
            finish(function, *args, **kwargs)
        return function

    return warm_up


def test_no_python_runs_for_an_operator_and_the_module_is_not_copied_again(warmed_up):
    seen, note = lasting_log()

    def spy(module, x):
        note((weakref.ref(module.weight.untyped_storage()), torch._C._len_torch_dispatch_stack()))
        return module(x)

    f = make_primitive(nn.Linear(3, 3, device=DEVICE), method=spy, backend="eager")
    warmed_up(f, USUAL)
    assert seen[-1][0]() is seen[-2][0]() is not None
    assert seen[-1][1] == 0


@pytest.mark.parametrize("passes_weights", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda module, y: y + module.count.add_(1),
        lambda module, y: y + module.count.data.add_(1),
        lambda module, y: y + module.layer.bias.data.add_(1),
        lambda module, y: y + module.layer.bias.detach().zero_(),
        lambda module, y: (setattr(module, "count", module.count + 1), y)[1],
        lambda module, y: (setattr(module.count, "data", module.count + 1), y)[1],
    ],
)
def test_a_write_to_a_weight_on_a_rare_branch_is_refused_and_changes_nothing(
    write, passes_weights, warmed_up
):
    module = Branching(write)
    f = make_primitive(module, backend="eager")
    expected, params = module(tensor(USUAL)), f.params() if passes_weights else {}
    apply = warmed_up(f.apply, params, USUAL)
    with fails("updates the buffer 'count'|writes to the parameter 'layer.bias'"):
        finish(apply, params, RARE)
    assert_close(module(tensor(USUAL)), expected)
    assert_close(apply(params, USUAL), expected)


def test_a_write_through_numpy_reaches_neither_the_module_nor_the_next_call(warmed_up):
    def write(module, y):
        module.count.cpu().numpy()[...] = 5
        return y

    module = Branching(write)
    f = warmed_up(make_primitive(module, backend="eager"), USUAL)
    finish(f, RARE)
    assert module.count == 0
    assert_close(f(USUAL), module(tensor(USUAL)))


def test_a_write_to_a_large_weight_or_a_captured_tensor_is_reported(warmed_up):
    module, total = Branching(lambda m, y: y + m.table.add_(1)[0]), torch.zeros(3, device=DEVICE)
    module.register_buffer("table", torch.zeros(COPIED_BYTES, device=DEVICE))
    with fails("updates the buffer 'table'"):
        finish(warmed_up(make_primitive(module, backend="eager"), USUAL), RARE)
    for add in lambda x: total.add_(x), lambda x: total.data.add_(x):
        f = make_primitive(lambda x, add=add: add(x) if x.sum() < 0 else x + total, backend="eager")
        with fails("writes to a tensor that it captured"):
            finish(warmed_up(f, USUAL), RARE)


def test_what_a_rare_branch_leaves_on_the_module_is_gone_in_the_next_call(warmed_up):
    def leave_marks(module, y):
        module.layer.bias.register_hook(torch.zeros_like)
        module.layer.weight.requires_grad_(False)
        module.latest = y
        return -y

    module = Branching(leave_marks)
    f = warmed_up(make_primitive(module, backend="eager"), USUAL)
    for _ in range(2):
        assert_close(f(RARE), -module.layer(tensor(RARE)))
        assert_close(f(USUAL), module(tensor(USUAL)))


def test_a_hook_that_a_rare_branch_leaves_is_refused_and_gone(warmed_up):
    def leave_a_hook(module, y):
        module.layer.register_forward_hook(lambda *_: torch.zeros_like(y))
        return -y

    module = Branching(leave_a_hook)
    f = warmed_up(make_primitive(module, backend="eager"), USUAL)
    for _ in range(2):
        with pytest.raises(Exception, match=r"changes 'layer\._forward_hooks"):
            f(RARE).block_until_ready()
        assert_close(f(USUAL), module(tensor(USUAL)))


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("example", [None, (RARE,)])
def test_a_switch_that_only_real_values_throw_is_refused(warmed_up, backend, example):
    def switch_off(module, y):
        module.layer.forward = torch.zeros_like
        return -y

    f = make_primitive(Branching(switch_off), backend=backend, example_args=example)
    for _ in range(2):
        with pytest.raises(Exception, match=r"changes 'layer\.forward"):
            finish(warmed_up(f, USUAL), RARE)


def test_gradients_that_the_code_accumulates_start_afresh(warmed_up):
    def inner_step(module, x):
        module(x).sum().backward()
        return module.weight.grad

    f = make_primitive(nn.Linear(3, 1, device=DEVICE), method=inner_step, backend="eager")
    assert_close(warmed_up(f, USUAL)(USUAL), np.ones((1, 3)))


def test_a_rare_branch_cannot_read_a_view_of_a_weight_that_was_replaced(warmed_up):
    module = Branching(None)
    kept = {"bias": module.layer.bias.detach()[:]}
    module.rare = lambda _, y: y + kept["bias"]
    f = make_primitive(module, backend="eager")
    with fails("reaches the module's own 'layer.bias'"):
        finish(warmed_up(f.apply, f.params(), USUAL), f.params(), RARE)


def test_a_draw_on_a_rare_branch_needs_a_key_and_follows_it(warmed_up):
    module = Branching(lambda _, y: nn.functional.dropout(y + torch.randn_like(y)))
    state, key = torch.get_rng_state(), jax.random.key(1)
    with fails("needs a key"):
        finish(warmed_up(make_primitive(module, backend="eager"), USUAL), RARE)
    first = make_primitive(module, backend="eager")(RARE, rng=key)
    f = warmed_up(make_primitive(module, backend="eager"), USUAL, rng=key)
    assert_close(f(RARE, rng=key), first, 0, 0)
    assert not np.array_equal(f(RARE, rng=jax.random.key(2)), first)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_module_that_computes_something_in_train_does_so_with_each_calls_weights():
    class Folding(nn.Linear):
        def train(self, mode=True):
            self.folded = self.weight * 2
            return super().train(mode)

        def forward(self, x):
            return x @ self.folded

    f = make_primitive(Folding(3, 3, device=DEVICE), backend="eager").eval()
    for seed in range(4):
        weight = normal(3, 3, seed=seed)
        assert_close(f.apply({"weight": weight}, USUAL), USUAL @ weight * 2)


@pytest.mark.parametrize("width", [4, 400])
def test_each_thread_gets_its_own_weights(width):
    module = nn.GRU(width, width, device=DEVICE)
    f, x = make_primitive(module, backend="eager"), normal(2, width)

    def check(scale):
        params = jax.tree.map(lambda w: w * scale, f.params())
        return [f.apply(params, x)[0] for _ in range(5)], params

    with ThreadPoolExecutor(4) as pool:
        for results, params in list(pool.map(check, [0.5, 1, 1.5, 2])):
            weights = jax.tree.map(tensor, params)
            expected = torch.func.functional_call(module, weights, (tensor(x),))[0]
            assert_close(results, [expected] * 5, atol=1e-5)


def test_a_cache_that_plain_pytorch_fills_between_calls_reaches_no_compiled_caller(warmed_up):
    class Caching(nn.Linear):
        doubled = None

        def forward(self, x):
            if self.doubled is None:
                self.doubled = self.weight * 2
            return x @ self.doubled

    module = Caching(3, 3, device=DEVICE)
    f = make_primitive(module, backend="eager")
    step = warmed_up(jax.jit(f.apply), f.params(), USUAL)
    module(tensor(USUAL))
    weight = normal(3, 3)
    assert_close(step(f.params() | {"weight": weight}, USUAL), USUAL @ weight * 2)
    with fails("computed earlier from the module's own 'weight'"):
        finish(f.apply, f.params(), USUAL)


def test_a_helper_objects_copy_of_a_replaced_weight_is_refused(warmed_up):
    module = Branching(lambda module, y: y + module.helper.doubled)
    module.helper = types.SimpleNamespace(doubled=module.layer.bias * 2)
    f = make_primitive(module, backend="eager")
    with fails("computed earlier from the module's own 'layer.bias'"):
        finish(warmed_up(f.apply, f.params(), USUAL), f.params(), RARE)


@pytest.mark.parametrize("key", [lambda module: module, lambda module: module.weight])
@pytest.mark.parametrize("is_weak", [False, True])
def test_a_cache_that_is_keyed_by_a_layer_or_a_weight_serves_no_other_call(key, is_weak):
    @functools.cache
    def cell(_):
        return []

    cells = {}

    def run(module, x):
        owner = key(module)
        if is_weak and id(owner) not in cells:
            weakref.finalize(owner, cells.pop, id(owner), None)
        kept = cells.setdefault(id(owner), []) if is_weak else cell(owner)
        kept += [] if kept else [module.weight.detach() * 2]
        return x @ kept[0]

    module, shape = nn.Linear(3, 3, device=DEVICE), jax.ShapeDtypeStruct((3,), "float32")
    f = make_primitive(module, method=run, backend="eager", out_shapes=shape)
    for seed in range(5):
        weight = normal(3, 3, seed=seed)
        assert_close(f.apply({"weight": weight}, USUAL), USUAL @ weight * 2)
