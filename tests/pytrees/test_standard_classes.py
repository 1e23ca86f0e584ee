"""No class of the standard library is registered with JAX, and its objects still pass through."""

import argparse
import collections
import copy
import dataclasses
import pickle
import types

import jax
import pytest
import torch

from jaxtorch_prim import make_primitive, make_torch_function, to_jax, to_torch
from support import assert_close, normal, tensor

CLASSES = [types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.Counter]


def read(held):
    return held["y"] if hasattr(held, "keys") else held.y


@pytest.mark.parametrize("kind", CLASSES)
def test_a_result(kind, jit):
    x = normal(3)
    [result] = jit(make_primitive(lambda x: [kind(y=2 * x)]))(x)
    assert isinstance(result, kind) and not jax.tree_util.is_tree_node(kind)
    for held in (result, copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert_close(jax.tree.leaves(held), [2 * x])
    gradient = jax.grad(make_primitive(lambda held: read(held).square().sum()))(result)
    assert_close(read(gradient), 4 * x)


@pytest.mark.parametrize("kind", CLASSES)
def test_exchanged_and_carried(kind):
    x = normal(3)
    step = make_primitive(lambda held: kind(y=read(held) + 1))
    last = jax.lax.fori_loop(0, 3, lambda _, held: step(held), to_jax(kind(y=tensor(x))))
    assert isinstance(read(to_torch(last)), torch.Tensor)
    assert_close(make_torch_function(read)(kind(y=tensor(x))) + 3, read(last))
    assert not jax.tree_util.is_tree_node(kind)


def test_inside_another_object():
    @dataclasses.dataclass
    class State:
        inner: types.SimpleNamespace

    step = make_primitive(lambda state: State(types.SimpleNamespace(y=state.inner.y + 1)))
    start = to_jax(State(types.SimpleNamespace(y=tensor(normal(3)))))
    assert_close(jax.lax.fori_loop(0, 3, lambda _, s: step(s), start).inner.y, normal(3) + 3)
    assert not jax.tree_util.is_tree_node(types.SimpleNamespace)
