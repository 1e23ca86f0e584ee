"""The models whose wrappers, layers and weights are stored in `2/`, beside `stored_models`' own.

`python stored_models_2.py FOLDER`, under a released version, writes that version's files. Pickles
name this module, so its names must stay.
"""

import pickle
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import stored_models
import torch
from torch import nn

from jaxtorch_prim import make_primitive, make_torch_module
from jaxtorch_prim.equinox import TorchModule


class Deep(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        blocks = (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()) for _ in range(3))
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(3, 2)
        for block in self.blocks:
            block[1].running_mean.normal_()
        self.eval()

    def forward(self, x):
        return self.head(self.blocks(x))


def equinox_model(seed):
    return eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(seed))


def nnx_model(seed):
    from flax import nnx

    rngs = nnx.Rngs(seed)
    norm = nnx.BatchNorm(2, use_running_average=True, rngs=rngs)
    norm.mean.set_value(jax.random.normal(rngs(), (2,)))
    return nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), norm)


def _on_the_host(layer):
    return jax.tree.map(lambda x: np.asarray(x) if eqx.is_array(x) else x, layer)


def write(folder):
    from jaxtorch_prim.nnx import TorchModule as FlaxLayer

    stored_models.write(folder)
    scanned = make_primitive(Deep(0), scan_layers="blocks")
    np.savez(folder / "stacked.npz", **scanned.params(), **scanned.buffers())
    np.savez(folder / "unstacked.npz", **Deep(0).state_dict())
    (folder / "scanned.pickle").write_bytes(pickle.dumps(scanned))
    stack = TorchModule.stack([block[0] for block in Deep(0).blocks])
    (folder / "stack.pickle").write_bytes(pickle.dumps(_on_the_host(stack)))
    layer = FlaxLayer(stored_models.Net(0))
    (folder / "nnx.pickle").write_bytes(pickle.dumps(_on_the_host(layer)))
    for name, model in ("equinox", equinox_model(0)), ("nnx", nnx_model(0)):
        module = make_torch_module(model)
        torch.save(module.state_dict(), folder / f"{name}_state_dict.pt")
    module = make_torch_module(eqx.nn.Linear(3, 2, key=jax.random.key(0)))
    (folder / "torch_module.pickle").write_bytes(pickle.dumps(module))


if __name__ == "__main__":
    import stored_models_2

    stored_models_2.write(Path(sys.argv[1]))
