"""What decides whether a large model fits: a Llama on 4 CPU devices.

JAX fixes the number of devices when it starts, so each figure is taken in a process of its own.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import torch

from bench import memory
from bench.case import Check
from jaxtorch_prim import make_primitive

DEVICES, WIDTH, TOKENS = 4, 512, 16
LAYERS = "model.layers"


def cases(quick: bool) -> Iterator[Check]:
    def check(name: str, at_most: float, figure: str, *variants: Any) -> Check:
        return Check(name, lambda: {str(v): _apart(f"{figure}({v!r})") for v in variants}, at_most)

    name = "Temporary memory of a device over all the weights, 24 scanned layers"
    yield check(name, 0.2, "temporary_memory", *("auto", "xla")[: 1 if quick else None])
    if not quick:
        name = "Host memory of loading a checkpoint, beyond the arrays, over the largest tensor"
        yield check(name, 2, "loading_memory", "whole", "sharded", "stacked")
        name = "The same for a Mixtral, whose experts are merged as they load"
        yield check(name, 2, "merging_memory", "whole", "sharded", "stacked")
        name = "Time to load this many tensors, over safetensors' load_file and jnp.array"
        yield check(name, 3, "many_tensors", 500, 5000)
        yield check("Time to the first step, 32 scanned layers over 4", 1.5, "first_steps", "xla")
        yield check("Time of a step, 32 scanned layers over 4", 10, "later_steps", "auto")


def _apart(call: str) -> float:
    done = subprocess.run(
        [sys.executable, "-c", f"import {__name__} as suite; print(suite.{call})"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(DEVICES)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr.strip().splitlines()[-1:])
    return round(float(done.stdout), 3)


def _llama(depth: int, device: str, vocabulary: int = 256) -> Any:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=WIDTH,
        intermediate_size=3 * WIDTH,
        num_hidden_layers=depth,
        num_attention_heads=8,
        use_cache=False,
    )
    with torch.device(device):
        return transformers.LlamaForCausalLM(config)


def _mixtral(device: str) -> Any:
    """Its largest tensors are the experts', which the checkpoint holds in 16 parts each."""
    import transformers

    config = transformers.MixtralConfig(
        vocab_size=256,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=8,
    )
    with torch.device(device):
        return transformers.MixtralForCausalLM(config)


def _on_last_axis(name: str, struct: Any) -> jax.NamedSharding:
    mesh = jax.sharding.Mesh(jax.devices(), "model")
    return jax.NamedSharding(mesh, jax.P(*[None] * (struct.ndim - 1), "model"))


def _gradient_step(model: Any, backend: str) -> tuple[Any, Any]:
    f = make_primitive(model, scan_layers=LAYERS, backend=backend)
    params, ids = f.params(sharding=_on_last_axis), jnp.arange(TOKENS)[None]
    gradient = jax.grad(lambda params, ids: f.apply(params, ids, labels=ids).loss)
    step = jax.jit(gradient, out_shardings={name: p.sharding for name, p in params.items()})
    return step, (params, ids)


def temporary_memory(backend: str) -> float:
    step, (params, ids) = _gradient_step(_llama(24, "cpu"), backend)
    planned = step.lower(params, ids).compile().memory_analysis()
    return planned.temp_size_in_bytes / sum(p.nbytes for p in params.values())


def loading_memory(kind: str) -> float:
    return _loading_memory(partial(_llama, 12, vocabulary=32_000), kind)


def merging_memory(kind: str) -> float:
    return _loading_memory(_mixtral, kind)


def _loading_memory(build: Callable[[str], Any], kind: str) -> float:
    f = make_primitive(build("meta"), scan_layers=LAYERS if kind == "stacked" else None)
    with tempfile.TemporaryDirectory() as folder:
        build("cpu").bfloat16().save_pretrained(folder, max_shard_size="50MB")
        sharding = None if kind == "whole" else _on_last_axis
        load = partial(f.params, checkpoint=folder, sharding=sharding)
        sizes = [array.nbytes for array in load().values()]
        return (memory.peak(load) - sum(sizes)) / max(sizes)


def many_tensors(count: int) -> float:
    from safetensors.torch import load_file, save_file

    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(count // 2)))
    with tempfile.TemporaryDirectory() as folder:
        save_file(model.state_dict(), path := f"{folder}/model.safetensors")
        f = make_primitive(model.to("meta"))

        def by_hand() -> Any:
            arrays = {name: jnp.array(x.numpy()) for name, x in load_file(path).items()}
            return jax.block_until_ready(arrays)

        runs = partial(f.params, checkpoint=path), by_hand
        times = [[timeit.timeit(run, number=1) for run in runs] for _ in range(5)]
    ours, theirs = map(min, zip(*times, strict=True))
    return ours / theirs


def first_steps(backend: str) -> float:
    def seconds(depth: int) -> float:
        jax.clear_caches()
        step, operands = _gradient_step(_llama(depth, "cpu"), backend)
        start = time.perf_counter()
        jax.block_until_ready(step(*operands))
        return time.perf_counter() - start

    seconds(2)  # Imports what tracing needs.
    return statistics.median(seconds(32) / seconds(4) for _ in range(3))


def later_steps(backend: str) -> float:
    def seconds(depth: int) -> float:
        f = make_primitive(_llama(depth, "cpu"), scan_layers=LAYERS, backend=backend)
        params, ids = f.params(), jnp.arange(TOKENS)[None]
        step = jax.jit(jax.grad(lambda params: f.apply(params, ids, labels=ids).loss))
        times = timeit.repeat(lambda: jax.block_until_ready(step(params)), number=1, repeat=8)
        return statistics.median(times[1:])

    return seconds(32) / seconds(4)
