"""What a release has stored loads whole. Each numbered folder has the files of one format."""

import pickle
import pickletools
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from stored_models import Net, wrappers
from stored_models_2 import Deep, equinox_model, nnx_model

from jaxtorch_prim import make_primitive, make_torch_module
from jaxtorch_prim.equinox import TorchModule
from support import assert_close, require_library

FORMAT_2 = Path(__file__).with_name("2")
X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=["1", "2"])
def folder(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture
def original(folder):
    """The stored module, filled from the stored arrays by plain torch."""
    module = Net(1)
    stored = {**np.load(folder / "params.npz"), **np.load(folder / "buffers.npz")}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        tensor.data = torch.tensor(stored.pop(name), dtype=tensor.dtype)
    assert not stored
    return module


def test_params_and_buffers(original, folder):
    f = make_primitive(Net(2))
    params, buffers = dict(np.load(folder / "params.npz")), dict(np.load(folder / "buffers.npz"))
    assert (params.keys(), buffers.keys()) == (f.params().keys(), f.buffers().keys())
    assert_close(f.apply_stateful(params, buffers, X), (original(torch.tensor(X)), buffers))
    f.load(params, buffers)
    assert_close(f(X), original(torch.tensor(X)))


@pytest.mark.parametrize("name", wrappers())
def test_pickled_wrappers(name, original, folder):
    x = torch.tensor(X)
    expected = {
        "module": original(x),
        "eval": original(x),
        "named method": original.features(x),
        "bound method": original.features(x),
        "function as method": original.layers[0](x),
        "function": x.sin(),
    }[name]
    stored, new = pickle.loads((folder / "wrappers.pickle").read_bytes())[name], wrappers()[name]
    for f in stored, pickle.loads(pickle.dumps(stored)):
        assert_close(f(X), expected)
        assert f.explain(X).splitlines()[0] == new.explain(X).splitlines()[0]
        jaxprs = (jax.make_jaxpr(jax.vmap(g))(X[None]) for g in (f, new))
        assert len(set(map(str, jaxprs))) == 1


def test_equinox_leaves(original, folder):
    blank = eqx.nn.make_with_state(TorchModule)(Net(2))
    layer, state = eqx.tree_deserialise_leaves(folder / "layer.eqx", blank)
    assert_close(layer(X, state)[0], original(torch.tensor(X)))
    assert_close(layer.write_back(state).state_dict(), original.state_dict())


def test_a_pickled_equinox_layer(original, folder):
    layer = pickle.loads((folder / "equinox.pickle").read_bytes())
    assert_close(layer(X), original(torch.tensor(X)))


def test_nnx_state(original, folder):
    require_library("flax.nnx")
    from flax import nnx

    from jaxtorch_prim.nnx import TorchModule

    layer, stored = TorchModule(Net(2), rngs=nnx.Rngs(0)), dict(np.load(folder / "nnx.npz"))
    for path, variable in nnx.to_flat_state(nnx.state(layer, nnx.Not(nnx.RngKey))):
        variable.set_value(jax.numpy.asarray(stored.pop("/".join(path))))
        nnx.update(layer, nnx.from_flat_state([(path, variable)]))
    assert not stored
    assert_close(layer(X), original(torch.tensor(X)))


@pytest.mark.parametrize("name", wrappers())
def test_a_new_pickle_names_nothing_private(name):
    texts = [text for _, text, _ in pickletools.genops(pickle.dumps(wrappers()[name]))]
    assert {text for text in texts if str(text).startswith("jaxtorch_prim")} == {"jaxtorch_prim"}


@pytest.fixture
def deep():
    module, stored = Deep(1), np.load(FORMAT_2 / "unstacked.npz")
    module.load_state_dict({name: torch.tensor(array) for name, array in stored.items()})
    return module


def test_stacked_names(deep):
    f = make_primitive(Deep(2), scan_layers="blocks")
    stored = dict(np.load(FORMAT_2 / "stacked.npz"))
    params, buffers = ({name: stored.pop(name) for name in x} for x in (f.params(), f.buffers()))
    assert not stored
    assert_close(f.apply_stateful(params, buffers, X)[0], deep(torch.tensor(X)))


def test_a_pickled_wrapper_that_scans(deep):
    f = pickle.loads((FORMAT_2 / "scanned.pickle").read_bytes())
    assert f.params()["blocks.0.weight"].shape == (3, 3, 3)
    assert_close(f(X), deep(torch.tensor(X)))


def test_a_pickled_stack(deep):
    stack = pickle.loads((FORMAT_2 / "stack.pickle").read_bytes())
    expected = torch.stack([block[0](torch.tensor(X)) for block in deep.blocks])
    assert_close(eqx.filter_vmap(lambda layer: layer(X))(stack), expected)


@pytest.mark.parametrize("folder", ["2"], indirect=True)
def test_a_pickled_nnx_layer(original, folder):
    require_library("flax.nnx")
    layer = pickle.loads((folder / "nnx.pickle").read_bytes())
    assert_close(layer(X), original(torch.tensor(X)))


@pytest.mark.parametrize(("name", "make"), [("equinox", equinox_model), ("nnx", nnx_model)])
def test_the_state_dict_of_a_jax_model(name, make):
    require_library("flax.nnx" if name == "nnx" else name)
    module = make_torch_module(make(1))
    module.load_state_dict(torch.load(FORMAT_2 / f"{name}_state_dict.pt"))
    assert_close(module(torch.tensor(X[0])), make(0)(X[0]))


def test_a_pickled_jax_model():
    module = pickle.loads((FORMAT_2 / "torch_module.pickle").read_bytes())
    assert_close(module(torch.tensor(X[0])), eqx.nn.Linear(3, 2, key=jax.random.key(0))(X[0]))
