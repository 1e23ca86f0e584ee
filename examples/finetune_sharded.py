"""Fine-tunes SmolLM2-135M with its weights, optimiser state and batch sharded over every device.

The module is built on the meta device, and each process reads only its part of the checkpoint.

    JAX_NUM_CPU_DEVICES=4 python examples/finetune_sharded.py --save tuned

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
    # No checkpoint holds the rotary frequencies.
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return folder, torch.tensor(ids, dtype=torch.int32).numpy(), model


def train(options):
    folder, ids, model = load(options.model)
    mesh = jax.sharding.Mesh(jax.devices(), "devices")
    whole, rows = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("devices"))

    def sharding(name, struct):
        return jax.NamedSharding(mesh, jax.P(*[None] * (struct.ndim - 1), "devices"))

    f = make_primitive(model, scan_layers="model.layers", data_parallel=True)
    params, buffers = f.params(checkpoint=folder, sharding=sharding), f.buffers(sharding=whole)
    optimiser = optax.adam(LEARNING_RATE)
    state = optimiser.init(params)
    # Adam's moments are sharded as the weights are, and its step count is on every device.
    places = jax.tree.map(lambda x: x.sharding if x.ndim else whole, (params, state))

    @jax.jit(donate_argnums=(0, 1), out_shardings=(*places, whole))
    def step(params, state, buffers, ids):
        def loss(params):
            logits = f.apply_stateful(params, buffers, ids[:, :-1], use_cache=False)[0].logits
            return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    batch = jax.make_array_from_callback(ids.shape, rows, ids.__getitem__)
    for number in range(options.steps):
        params, state, loss = step(params, state, buffers, batch)
        print(f"step {number}: loss {float(loss):.5f}")

    if options.save:
        f.load(params)  # Every process takes part in gathering the weights.
        if jax.process_index() == 0:
            model.save_pretrained(options.save)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a Llama's name on the hub, or its folder")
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
    train(options)
