"""A data-parallel gradient step on one batch, spread over more and more devices.

A CPU's devices are its cores, with one torch thread each. JAX fixes their number when it starts,
so each contender runs in a process of its own, which takes a step for each line that it reads.
"""

import json
import os
import subprocess
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import torch

from bench import allocator, models
from bench.case import DEVICE, OURS, PLAIN, Case, Run, as_array, compiled
from jaxtorch_prim import make_primitive

MOST_DEVICES = 8


def cases(quick: bool) -> Iterator[Case]:
    is_cpu = DEVICE.type == "cpu"
    available = len(os.sched_getaffinity(0)) if is_cpu else jax.local_device_count()
    counts = [n for n in (1, 2, 4, MOST_DEVICES) if n <= available][: 2 if quick else None]
    set_up, unit = (_in_a_process, "core") if is_cpu else (_step, "GPU")
    # A quick run spares the seconds that each process takes to start.
    contenders = {
        f"{PLAIN}, 1 {unit}": partial(_step if quick else set_up, 0, quick),
        **{
            f"{OURS}, {n} {unit}{'s' * (n > 1)}": partial(set_up, n, quick)
            for n in ([] if quick else counts[:-1])
        },
        OURS: partial(set_up, counts[-1], quick),
    }
    spread = f"{counts[-1]} {unit}{'s' * (counts[-1] > 1)}"
    yield Case(f"Transformer gradient step, data-parallel on {spread}", contenders)


def _step(devices: int, quick: bool) -> Run:
    """Plain PyTorch for no devices. A step gives the loss and the norm of each gradient."""
    torch.manual_seed(0)
    depth, width, tokens = (1, 16, 8) if quick else (4, 256, 128)
    model = models.transformer(depth, width)
    x = torch.randn(8 if DEVICE.type == "cpu" else 256, tokens, width, device=DEVICE)
    names, weights = zip(*model.named_parameters(), strict=True)

    def plain() -> Any:
        loss = model(x).square().mean()
        gradients = torch.autograd.grad(loss, weights)
        return torch.stack([loss.detach(), *(gradient.norm() for gradient in gradients)])

    if not devices:
        return plain
    f = make_primitive(model, data_parallel=True)
    mesh = jax.sharding.Mesh(jax.local_devices()[:devices], "batch")

    def step(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        loss, gradients = jax.value_and_grad(lambda p: (f.apply(p, x) ** 2).mean())(params)
        return jax.numpy.stack([loss, *(jax.numpy.linalg.norm(gradients[n]) for n in names)])

    whole, rows = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("batch")))
    return compiled(step, jax.device_put(f.params(), whole), jax.device_put(as_array(x), rows))


def _in_a_process(devices: int, quick: bool) -> Run:
    # Before JAX starts its threads, which would spread over every core whatever the devices.
    cores = sorted(os.sched_getaffinity(0))[: max(devices, 1)]
    start = f"import os; os.sched_setaffinity(0, {cores}); from {__name__} import serve"
    settings = {"JAX_NUM_CPU_DEVICES": str(len(cores)), "OMP_NUM_THREADS": "1"}
    if not devices:
        settings |= allocator.environment()
    worker = subprocess.Popen(
        [sys.executable, "-c", f"{start}; serve({devices}, {quick})"],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )

    def run() -> torch.Tensor:
        assert worker.stdin and worker.stdout
        print(file=worker.stdin, flush=True)
        if not (answer := worker.stdout.readline()):
            raise RuntimeError(f"its process ended with status {worker.wait()}")
        return torch.tensor(json.loads(answer))

    # It leaves when its input is closed.
    weakref.finalize(run, worker.communicate)
    return run


def serve(devices: int, quick: bool) -> None:
    step = _step(devices, quick)
    for _ in sys.stdin:
        print(json.dumps(step().tolist()), flush=True)
