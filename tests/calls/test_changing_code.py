"""What the code reads changes after it was traced."""

import functools
import itertools
import types
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor

GLOBAL = None


class Trainer:
    def __init__(self, module):
        self.model = module

    @torch.no_grad()
    def predict(self, x):
        return self.model(x)


class Student(nn.Module):
    def forward(self, x):
        return sum(GLOBAL(x) for _ in range(1))


def through_a_global(module):
    globals()["GLOBAL"] = module
    return Student(), ()


REACHES = {
    "helper object": lambda m: (Trainer(m).predict, ()),
    "keyword default": lambda m: (lambda x, *, module=m: module(x), ()),
    "global in a generator in forward": through_a_global,
    "closure": lambda m: (lambda x: m(x), ()),
    "partial": lambda m: (functools.partial(lambda layers, x: layers[0](x), [m]), ()),
    "argument": lambda m: (lambda x, module: module(x), (m,)),
}
CHANGES = {
    "assign": lambda m: m[0].load_state_dict(
        nn.Linear(3, 3, device=DEVICE).state_dict(), assign=True
    ),
    "new layer": lambda m: m.append(nn.Tanh()),
    "other slope": lambda m: m.__setitem__(1, nn.LeakyReLU(-1.0)),
    "new bias": lambda m: setattr(m[2], "bias", nn.Parameter(torch.ones(3, device=DEVICE))),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("reach", REACHES)
def test_a_change_to_a_module_that_is_not_the_wrapped_one_is_seen(reach, change):
    layers = nn.Linear(3, 3), nn.LeakyReLU(), nn.Linear(3, 3, bias=False)
    module, x = nn.Sequential(*layers).to(DEVICE), normal(8, 3)
    function, more = REACHES[reach](module)
    f = make_primitive(function)
    compiled = jax.jit(lambda x: f(x, *more))
    before = compiled(x).block_until_ready()
    CHANGES[change](module)
    assert_close(f(x, *more), module(tensor(x)))
    assert_close(jax.jit(lambda x: f(x, *more))(x), module(tensor(x)))
    if change != "assign":
        assert_close(compiled(x), before, 0, 0)
        return
    with pytest.raises(Exception, match=r"f\.apply"):
        compiled(x).block_until_ready()


def test_a_module_whose_weights_are_not_read_is_free_to_change():
    module, x = nn.Sequential(nn.Linear(3, 3, device=DEVICE)), normal(3)
    compiled = jax.jit(make_primitive(lambda x: x * module[0].in_features))
    compiled(x).block_until_ready()
    CHANGES["assign"](module)
    assert_close(compiled(x), 3 * x)


def test_a_layer_that_the_code_does_not_run_is_free_to_change():
    module = nn.ModuleDict({"body": nn.Linear(3, 3), "head": nn.Linear(3, 2)}).to(DEVICE)
    compiled, x = jax.jit(make_primitive(lambda x: module["body"](x))), normal(3)
    compiled(x).block_until_ready()
    module["head"] = nn.Linear(3, 5)
    assert_close(compiled(x), module["body"](tensor(x)))
    module["body"] = nn.Identity()
    with pytest.raises(Exception, match=r"A layer was replaced \(module.body\)"):
        compiled(x).block_until_ready()


def test_a_captured_module_that_sets_itself_up_in_each_call_has_not_changed(backend):
    class Model(nn.Linear):
        def forward(self, x):
            self.softmax, self.shift = nn.Softmax(-1), self.shift.to(x.device)
            return self.softmax(super().forward(x) + self.shift)[0]

    module, x = Model(3, 3, device=DEVICE), normal(3)
    module.register_buffer("shift", torch.arange(3.0, device=DEVICE))
    f = make_primitive(lambda x: module(x), backend=backend)
    assert_close(jax.grad(f)(x), torch.func.grad(module)(tensor(x)))


def test_a_module_within_reach_is_not_kept_alive():
    spares = [nn.Linear(3, 3)]
    f, spare = make_primitive(lambda x: x * bool(spares)), weakref.ref(spares[0])
    f(normal(3)).block_until_ready()
    spares[0] = None
    assert spare() is None


def test_new_statistics_of_a_captured_batch_norm_are_seen():
    module, x = nn.BatchNorm1d(3, device=DEVICE).eval(), normal(4, 3)
    f = make_primitive(lambda x: module(x), backend="xla")
    f(x).block_until_ready()
    module.train()(5 * tensor(x) + 3)
    expected = module.eval()(tensor(x))
    assert_close(f(x), expected)


def test_a_container_that_grows_is_seen():
    def run(module, x):
        return module["layers"](x) * sum(module["gains"], 1)

    module, x = nn.ModuleDict({"layers": nn.Sequential(), "gains": nn.ParameterList()}), normal(3)
    f = make_primitive(module, method=run)
    for name, item in ("layers", nn.Tanh()), ("gains", torch.ones(3, device=DEVICE)):
        f(x).block_until_ready()
        module[name].append(item)
        assert_close(f(x), run(module, tensor(x)))


@pytest.mark.parametrize("backend", ["graph", "xla"])
def test_the_step_of_a_fused_optimiser_is_seen(backend):
    module, other, x = nn.Linear(3, 2, device=DEVICE), nn.Linear(3, 2, device=DEVICE), normal(3)
    f, untouched = make_primitive(module, backend=backend), jax.jit(make_primitive(other))
    before = jax.block_until_ready((f(x), untouched(x)))
    module(tensor(x)).sum().backward()
    torch.optim.Adam(module.parameters(), 1.0, fused=True).step()
    assert_close((f(x), untouched(x)), (module(tensor(x)), before[1]))


def test_a_fused_step_is_seen_through_an_alias_of_the_weight():
    module, x = nn.Linear(3, 3, device=DEVICE), normal(3)
    alias = module.state_dict()["weight"]
    f = make_primitive(lambda x: alias @ x, backend="xla")
    f(x).block_until_ready()
    module(tensor(x)).sum().backward()
    torch.optim.Adam(module.parameters(), 1.0, fused=True).step()
    assert_close(f(x), alias @ tensor(x))


@pytest.mark.parametrize("backend", ["graph", "xla"])
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_a_derivative_belongs_to_the_function_that_was_traced(derivative, backend):
    settings, x = types.SimpleNamespace(gain=2.0), jnp.float32(1)
    f = make_primitive(lambda x: x * settings.gain, backend=backend)
    compiled = jax.jit(f)
    assert compiled(x) == 2
    settings.gain = 3.0
    assert (derivative(compiled)(x), derivative(f)(x)) == (2, 3)


# None of these shows on positive inputs below 1, or with a mask of zeros.
HIDDEN_CHANGES = {
    "masked scale": lambda x, mask, level: x * level * mask,
    "clamp": lambda x, mask, level: x.clamp(max=level + 1),
    "literal": lambda x, mask, level: x + torch.tensor([level], device=x.device) * (-x).relu(),
    "branch": lambda x, mask, level: x.clamp(max=100) if level > 1 else x * 1,
    "tiny constant": lambda x, mask, level: x.abs() + x.new_tensor([level * 1e-9]),
}


@pytest.mark.parametrize("name", HIDDEN_CHANGES)
def test_a_late_derivative_of_a_class_that_has_changed_is_refused(name):
    class Settings:
        level = 1.0

    x, mask = normal(3), jnp.ones(3, jnp.int32)
    f = jax.jit(make_primitive(lambda x, m: HIDDEN_CHANGES[name](x, m, Settings.level).sum()))
    f(x, mask)
    Settings.level = 2.0
    with pytest.raises(RuntimeError, match="computes something else now"):
        jax.grad(f)(x, mask)


def test_a_cache_that_is_filled_and_grows_is_no_change():
    tables = []

    def code(x):
        if not tables or len(tables[-1]) < len(x):
            tables.append(torch.zeros(len(x), device=x.device))
            tables[-1][:] = torch.arange(len(x))
            return (x.sin() * tables[-1].cos()).sum()
        return (x.sin() * tables[-1][: len(x)].cos()).sum()

    f, x = make_primitive(code), normal(3)
    f(x), f(normal(5))
    assert_close(jax.grad(f)(x), jnp.cos(x) * jnp.cos(jnp.arange(3.0)))


def test_a_result_that_varies_but_has_no_derivative_is_no_change():
    clock = itertools.count(0.5)
    f, x = make_primitive(lambda x: (x.sin().sum(), torch.tensor(next(clock)))), normal(3)
    assert_close(jax.grad(f, has_aux=True)(x)[0], jnp.cos(x))


def test_the_error_names_the_path_of_what_changed():
    trainer = Trainer(nn.Sequential(nn.Tanh(), nn.Linear(3, 3)).to(DEVICE))
    compiled = jax.jit(make_primitive(trainer.predict))
    compiled(normal(3)).block_until_ready()
    nn.init.zeros_(trainer.model[1].bias)
    with pytest.raises(Exception, match=r"changed \(self\.model\.1\.bias\)"):
        compiled(normal(3)).block_until_ready()
