"""Trains a PyTorch model data-parallel on every device of every process.

One process, on whatever devices it has:

    python examples/train_on_a_cluster.py

Under Slurm or Open MPI, where JAX finds the other processes by itself:

    srun --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 \\
        python examples/train_on_a_cluster.py --cluster

By hand, once on each machine, with N from 0 up and the first machine's address:

    python examples/train_on_a_cluster.py --coordinator HOST:PORT --processes 2 --process N
"""

import argparse
import hashlib
import os

# Leaves torch room on a GPU. It must be set before JAX starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import optax
import torch
from torch import nn

from jaxtorch_prim import make_primitive

FEATURES, CLASSES = 16, 4


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cluster", action="store_true", help="ask the scheduler who takes part")
    parser.add_argument("--coordinator", help="HOST:PORT, which process 0 listens on")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int)
    parser.add_argument("--batch", type=int, default=256, help="over all devices")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save", help="where process 0 writes the module's state_dict")
    return parser.parse_args()


def local_batch(step, size):
    """This process's share of the step's examples. A real loader would read only those."""
    x = np.random.default_rng(step).standard_normal((size, FEATURES), np.float32)
    labels = x[:, :CLASSES].argmax(1).astype(np.int32)
    return [np.split(array, jax.process_count())[jax.process_index()] for array in (x, labels)]


def main():
    options = parse_arguments()
    if options.cluster or options.coordinator:
        # GPUs use NCCL whatever this says.
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process,
            coordinator_bind_address=options.coordinator,
        )
    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    jax.set_mesh(mesh)

    # Every process builds the same module.
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(FEATURES, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, CLASSES)
    )
    f = make_primitive(model, data_parallel=True)
    optimiser = optax.sgd(0.2, momentum=0.9)
    params = f.params()
    state = optimiser.init(params)

    @jax.jit
    def train_step(params, state, step, x, labels):
        def loss(params):
            logits = f.apply(params, x, rng=jax.random.fold_in(jax.random.key(0), step))
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    rows = jax.NamedSharding(mesh, jax.P("batch"))
    for step in range(options.steps):
        batch = jax.make_array_from_process_local_data(rows, local_batch(step, options.batch))
        params, state, loss = train_step(params, state, step, *batch)
        if jax.process_index() == 0 and (step % 20 == 0 or step == options.steps - 1):
            print(f"step {step}: loss {float(loss):.4f}")

    # Processes must compile the same program. Where a run hangs, compare these first.
    text = train_step.lower(params, state, 0, *batch).as_text()
    print(f"program {hashlib.sha256(text.encode()).hexdigest()[:16]}")
    f.load(params)
    if options.save and jax.process_index() == 0:
        torch.save(model.state_dict(), options.save)


if __name__ == "__main__":
    main()
