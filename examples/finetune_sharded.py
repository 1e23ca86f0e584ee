"""Fine-tunes SmolLM2-135M with its weights, optimiser state and batch sharded over every device.

The module is built on the meta device, and each process reads only its part of the checkpoint.

    JAX_NUM_CPU_DEVICES=4 python examples/finetune_sharded.py --save tuned

With --experts it tunes a small mixture of experts instead, through the Flax NNX layer:

    JAX_NUM_CPU_DEVICES=4 python examples/finetune_sharded.py --experts small-mixtral

For two processes, run this once for N = 0 and once for N = 1:

    python examples/finetune_sharded.py --coordinator HOST:PORT --processes 2 --process N
"""

import argparse
import os

import jax
import optax
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from jaxtorch_prim import make_primitive

MODEL, LEARNING_RATE = "HuggingFaceTB/SmolLM2-135M", 1e-4
TEXTS = [f"Locker {n} of the boathouse holds {n * 3} oars and a blue canoe." for n in range(1, 9)]


def load(name):
    """Returns the checkpoint's folder, the tokens, and the model without its weights."""
    patterns = ["*.json", "*.safetensors"]
    folder = name if os.path.isdir(name) else snapshot_download(name, allow_patterns=patterns)
    ids = AutoTokenizer.from_pretrained(folder)(TEXTS, truncation=True, max_length=12).input_ids
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return folder, torch.tensor(ids, dtype=torch.int32).numpy(), model


def publish_experts(folder):
    """Saves a small Mixtral as the real one is published: with three tensors for each expert."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model("mixtral", vocab_size=len(tokenizer), **sizes, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def last_axis(mesh):
    def sharding(name, struct):
        return jax.NamedSharding(mesh, jax.P(*[None] * (struct.ndim - 1), "devices"))

    return sharding


def cross_entropy(logits, ids):
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def train(model, folder, mesh, batch, options):
    f = make_primitive(model, scan_layers="model.layers", data_parallel=True)
    params = f.params(checkpoint=folder, sharding=last_axis(mesh))
    optimiser, whole = optax.adam(LEARNING_RATE), jax.NamedSharding(mesh, jax.P())
    state = optimiser.init(params)
    # Adam's moments are sharded as the weights are, and its step count is on every device.
    places = jax.tree.map(lambda x: x.sharding if x.ndim else whole, (params, state))

    @jax.jit(donate_argnums=(0, 1), out_shardings=(*places, whole))
    def step(params, state, ids):
        def loss(params):
            return cross_entropy(f.apply(params, ids[:, :-1], use_cache=False).logits, ids)

        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    for number in range(options.steps):
        params, state, loss = step(params, state, batch)
        print(f"step {number}: loss {float(loss):.5f}")
    if options.save:
        f.load(params)  # Every process takes part in gathering the weights.


def train_experts(model, folder, mesh, batch, options):
    from flax import nnx

    from jaxtorch_prim.nnx import TorchModule

    # The loss that balances the experts is over all the rows, so this is not data-parallel.
    layer = TorchModule(
        model, scan_layers="model.layers", checkpoint=folder, sharding=last_axis(mesh)
    )
    optimiser = nnx.Optimizer(layer, optax.adam(LEARNING_RATE), wrt=nnx.Param)
    # As above. The step counts start where the first step leaves them, so that it is compiled once.
    whole, state = jax.NamedSharding(mesh, jax.P()), nnx.state((layer, optimiser))
    places = jax.tree.map(lambda x: x.sharding if x.ndim else whole, state)
    nnx.update((layer, optimiser), jax.device_put(state, places))

    @nnx.jit(donate_argnums=(0, 1))
    def step(layer, optimiser, ids):
        def loss(layer):
            result = layer(ids[:, :-1], use_cache=False, output_router_logits=True)
            return cross_entropy(result.logits, ids) + model.router_aux_loss_coef * result.aux_loss

        value, gradients = nnx.value_and_grad(loss)(layer)
        optimiser.update(layer, gradients)
        state = nnx.state((layer, optimiser))
        nnx.update((layer, optimiser), jax.lax.with_sharding_constraint(state, places))
        return value

    for number in range(options.steps):
        print(f"step {number}: loss {float(step(layer, optimiser, batch)):.5f}")
    if options.save:
        layer.write_back()


def main(options):
    if options.experts and not os.path.isdir(options.experts):
        publish_experts(options.experts)
    folder, ids, model = load(options.experts or options.model)
    mesh = jax.sharding.Mesh(jax.devices(), "devices")
    rows = jax.NamedSharding(mesh, jax.P("devices"))
    batch = jax.make_array_from_callback(ids.shape, rows, ids.__getitem__)
    (train_experts if options.experts else train)(model, folder, mesh, batch, options)
    if options.save and jax.process_index() == 0:
        model.save_pretrained(options.save)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a Llama's name on the hub, or its folder")
    parser.add_argument("--experts", help="a Mixtral's folder. If there is none, it is made")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save", help="a folder for from_pretrained")
    parser.add_argument("--coordinator", help="HOST:PORT, which process 0 listens on")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int)
    options = parser.parse_args()
    if address := options.coordinator:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        place = options.processes, options.process
        jax.distributed.initialize(address, *place, coordinator_bind_address=address)
    main(options)
