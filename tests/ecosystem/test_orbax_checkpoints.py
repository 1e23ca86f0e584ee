"""Checkpoints go through Orbax and back into torch modules."""

import orbax.checkpoint as ocp
import torch

from jaxtorch_prim import make_primitive
from layer_cases import Tied, normalised_net, trained_copy
from support import DEVICE, assert_close, normal, require_library, tensor

require_library("flax.nnx")

from flax import nnx  # noqa: E402

from jaxtorch_prim.nnx import TorchModule  # noqa: E402


def test_weights_trained_in_jax_reach_a_new_torch_module(example, tmp_path):
    script, x = example("orbax_checkpoint"), normal(16, 3)
    net = script.make_net()
    script.save(tmp_path / "step", script.train(net, x, steps=3))
    restored = script.restore(tmp_path / "step", script.make_net())
    assert_close(restored.state_dict(), trained_copy(net, x, 3, 0.1, 0).state_dict())


def test_tied_bfloat16_weights_come_back_exactly_without_a_target(example, tmp_path):
    saved, loaded = (Tied().to(DEVICE, torch.bfloat16) for _ in "ab")
    example("orbax_checkpoint").save(tmp_path / "step", make_primitive(saved).params())
    make_primitive(loaded).load(ocp.StandardCheckpointer().restore(tmp_path / "step"))
    assert torch.equal(loaded.head.weight, saved.head.weight)
    assert loaded.head.weight is loaded.embed.weight


def test_an_nnx_state_restores_into_an_abstract_layer(example, tmp_path):
    net, x = normalised_net(), normal(8, 3)
    layer = TorchModule(net, rngs=nnx.Rngs(0))
    layer(x)
    net(tensor(x))
    example("orbax_checkpoint").save(tmp_path / "step", nnx.state(layer))
    abstract = nnx.eval_shape(lambda: TorchModule(normalised_net(), rngs=nnx.Rngs(0)))
    graphdef, like = nnx.split(abstract)
    restored = nnx.merge(graphdef, ocp.StandardCheckpointer().restore(tmp_path / "step", like))
    assert_close(restored.write_back().state_dict(), net.state_dict())
