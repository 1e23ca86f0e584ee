"""The models whose wrappers and weights are stored in this folder.

`python stored_models.py FOLDER`, under a released version, writes that version's files. Pickles
name this module, so its names must stay.
"""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import torch
from torch import nn

from jaxtorch_prim import make_primitive


class Net(nn.Module):
    """Has a tied weight, a frozen one, both kinds of buffer, and submodules in two modes."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3).eval(), nn.Linear(3, 3))
        self.layers[2].weight = self.layers[0].weight
        self.layers[2].bias.requires_grad_(False)
        self.layers[1].running_mean.normal_()
        self.register_buffer("gain", torch.rand(3), persistent=False)

    def forward(self, x):
        return self.layers(x) * self.gain

    def features(self, x):
        return self.layers[:2](x)


def first_layer(module, x):
    return module.layers[0](x)


def like_the_argument(x):
    return x


def wrappers():
    return {
        "module": make_primitive(Net(0), name="net", backend="graph", data_parallel=True),
        "eval": make_primitive(Net(0).train(), backend="xla").eval(),
        "named method": make_primitive(Net(0), method="features", vmap_method="sequential"),
        "bound method": make_primitive(Net(0).features, widen_ints=False),
        "function as method": make_primitive(Net(0), method=first_layer, backend="eager"),
        "function": make_primitive(torch.sin, out_shapes=like_the_argument, has_side_effect=True),
    }


def write(folder):
    import equinox as eqx
    from flax import nnx

    from jaxtorch_prim.equinox import TorchModule as EquinoxLayer
    from jaxtorch_prim.nnx import TorchModule as FlaxLayer

    f, flax_layer = make_primitive(Net(0)), FlaxLayer(Net(0), rngs=nnx.Rngs(0))
    np.savez(folder / "params.npz", **f.params())
    np.savez(folder / "buffers.npz", **f.buffers())
    state = nnx.to_flat_state(nnx.state(flax_layer, nnx.Not(nnx.RngKey)))
    np.savez(folder / "nnx.npz", **{"/".join(path): v.get_value() for path, v in state})
    eqx.tree_serialise_leaves(folder / "layer.eqx", eqx.nn.make_with_state(EquinoxLayer)(Net(0)))
    (folder / "wrappers.pickle").write_bytes(pickle.dumps(wrappers()))
    layer = jax.tree.map(lambda x: np.asarray(x) if eqx.is_array(x) else x, EquinoxLayer(Net(0)))
    (folder / "equinox.pickle").write_bytes(pickle.dumps(layer))


if __name__ == "__main__":
    import stored_models

    stored_models.write(Path(sys.argv[1]))
