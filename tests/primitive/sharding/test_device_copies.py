"""A module's own weights follow a call to each device. Torch copies to `cpu:1` as to a GPU."""

import gc
import weakref

import jax
import torch
from meshes import make_mesh, put

from jaxtorch_prim import make_primitive
from jaxtorch_prim.backends import eager
from jaxtorch_prim.backends.replay import codegen
from jaxtorch_prim.runtime import device_copies
from jaxtorch_prim.runtime.device_copies import on_device
from support import DEVICE, assert_close, normal, tensor

SECOND, THIRD = torch.device("cpu", 1), torch.device("cpu", 2)


def test_a_tensor_is_copied_once_for_each_device_until_it_changes():
    weight = torch.randn(3, 3)
    copy = on_device(weight, SECOND)
    assert copy.data_ptr() != weight.data_ptr() and torch.equal(copy, weight)
    assert on_device(weight.detach(), SECOND) is copy
    assert on_device(weight, THIRD) is not copy
    assert on_device(weight, weight.device) is weight
    assert torch.equal(on_device(weight.T, SECOND), weight.T)
    weight.add_(1)
    assert torch.equal(on_device(weight, SECOND), weight)


def test_a_copy_goes_when_no_one_holds_it():
    weight = torch.randn(3)
    reference = weakref.ref(on_device(weight, SECOND))
    assert reference() is None


def test_calls_and_their_derivatives_share_one_copy_until_the_wrapper_goes(backend):
    module, x = torch.nn.Linear(3, 3, bias=False), torch.randn(2, 3)
    f = make_primitive(module, backend=backend)
    call = f._traced.lookup(f._parser.parse({}, {}, None, (x,), {})).program
    backward = call.transpose((0,), (0,)).program.vjp
    forward, pull = (
        eager.build(program, program.facts(), SECOND)
        if backend == "eager"
        else codegen.build(program.trace("cpu").graph, SECOND)
        for program in (call, backward)
    )

    def copies():
        found = device_copies._copies.values()
        return [c for c in found if c.original.data_ptr() == module.weight.data_ptr()]

    with torch.no_grad():
        assert_close(forward(x)[0], module(x))
        (first,) = map(weakref.ref, copies())
        assert_close((forward(x)[0], pull(x, x)[0]), (module(x), x @ module.weight))
    assert [copy is first() for copy in copies()] == [True]
    del f, call, backward, forward, pull
    gc.collect()
    assert first() is None


def test_own_weights_on_every_device_and_after_an_update(backend):
    module, x = torch.nn.Linear(3, 3, device=DEVICE), normal(8, 3)
    f = make_primitive(module, data_parallel=True, backend=backend)
    for _ in range(2):
        assert_close(f(put(x, make_mesh(), "x")), module(tensor(x)))
        f.load(jax.tree.map(lambda weight: weight + 1, f.params()))
