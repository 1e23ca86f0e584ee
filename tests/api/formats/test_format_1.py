"""What was stored with format 1 loads whole. The files in `1/` were written by that release."""

import pickle
import pickletools
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from stored_models import Net, wrappers

from jaxtorch_prim import make_primitive
from jaxtorch_prim.equinox import TorchModule
from support import assert_close, require_library

STORED = Path(__file__).with_name("1")
X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def original():
    """The stored module, filled from the stored arrays by plain torch."""
    module = Net(1)
    stored = {**np.load(STORED / "params.npz"), **np.load(STORED / "buffers.npz")}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        tensor.data = torch.tensor(stored.pop(name), dtype=tensor.dtype)
    assert not stored
    return module


def test_params_and_buffers(original):
    f = make_primitive(Net(2))
    params, buffers = dict(np.load(STORED / "params.npz")), dict(np.load(STORED / "buffers.npz"))
    assert (params.keys(), buffers.keys()) == (f.params().keys(), f.buffers().keys())
    assert_close(f.apply_stateful(params, buffers, X), (original(torch.tensor(X)), buffers))
    f.load(params, buffers)
    assert_close(f(X), original(torch.tensor(X)))


@pytest.mark.parametrize("name", wrappers())
def test_pickled_wrappers(name, original):
    x = torch.tensor(X)
    expected = {
        "module": original(x),
        "eval": original(x),
        "named method": original.features(x),
        "bound method": original.features(x),
        "function as method": original.layers[0](x),
        "function": x.sin(),
    }[name]
    stored, new = pickle.loads((STORED / "wrappers.pickle").read_bytes())[name], wrappers()[name]
    for f in stored, pickle.loads(pickle.dumps(stored)):
        assert_close(f(X), expected)
        assert f.explain(X).splitlines()[0] == new.explain(X).splitlines()[0]
        jaxprs = (jax.make_jaxpr(jax.vmap(g))(X[None]) for g in (f, new))
        assert len(set(map(str, jaxprs))) == 1


def test_equinox_leaves(original):
    blank = eqx.nn.make_with_state(TorchModule)(Net(2))
    layer, state = eqx.tree_deserialise_leaves(STORED / "layer.eqx", blank)
    assert_close(layer(X, state)[0], original(torch.tensor(X)))
    assert_close(layer.write_back(state).state_dict(), original.state_dict())


def test_a_pickled_equinox_layer(original):
    layer = pickle.loads((STORED / "equinox.pickle").read_bytes())
    assert_close(layer(X), original(torch.tensor(X)))


def test_nnx_state(original):
    require_library("flax.nnx")
    from flax import nnx

    from jaxtorch_prim.nnx import TorchModule

    layer, stored = TorchModule(Net(2), rngs=nnx.Rngs(0)), dict(np.load(STORED / "nnx.npz"))
    for path, variable in nnx.to_flat_state(nnx.state(layer, nnx.Not(nnx.RngKey))):
        variable.set_value(jax.numpy.asarray(stored.pop("/".join(path))))
        nnx.update(layer, nnx.from_flat_state([(path, variable)]))
    assert not stored
    assert_close(layer(X), original(torch.tensor(X)))


@pytest.mark.parametrize("name", wrappers())
def test_a_new_pickle_names_nothing_private(name):
    texts = [text for _, text, _ in pickletools.genops(pickle.dumps(wrappers()[name]))]
    assert {text for text in texts if str(text).startswith("jaxtorch_prim")} == {"jaxtorch_prim"}
