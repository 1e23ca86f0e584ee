"""`backend="fastest"` beside every other way to take a gradient step, and its first calls."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax

from bench import step_models, workloads
from bench.case import FASTEST, INDUCTOR, OURS, PLAIN, TORCH_COMPILE, XLA, Case, Check, Target
from bench.peers import TORCH2JAX

STEPS = step_models.TWELVE | {"depthwise": (step_models.depthwise_net, None)}
# On the time over PyTorch's.
_MEAN_BOUND, _BOUNDS = 0.25, {"gp": 0.4, "botorch": 0.4}


def step_cases(name: str, quick: bool) -> Iterator[Case]:
    work = STEPS[name][0](quick)
    ways = workloads.gradient(work, sizes_vary=False)
    del ways[TORCH2JAX]
    if quick:
        del ways[XLA]
    against = {OURS: 1, TORCH_COMPILE: 1, XLA: 1 / 1.1, INDUCTOR: 1 / 1.1}
    if name in _BOUNDS:
        against[PLAIN] = 1 / _BOUNDS[name]
    targets = [Target(way, bound, of=FASTEST) for way, bound in against.items()]
    if name in step_models.TWELVE:
        targets.append(Target(PLAIN, 1 / _MEAN_BOUND, of=FASTEST, mean="The twelve steps"))
    title = f"Gradient step on every backend, {work.name}"
    yield Case(title, ways, workloads.BATCHES, tuple(targets), tolerance=1e-3, is_apart=True)


def first_call_cases(quick: bool) -> Iterator[Check]:
    """A quick run has one process, in which later calls find more than a new one would."""
    for name in ["mlp"] if quick else ["mlp", "transformer", "gru", "pairs"]:
        title = f"First step of {name} with a warm cache, over the default's"
        yield Check(title, partial(_warm_over_default, name, quick), at_most=2)


def _warm_over_default(name: str, quick: bool) -> dict[str, float]:
    def seconds(contender: str, jax_cache: str | None) -> float:
        if quick:
            return _first_step(name, quick, contender, None)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_first_step, name, quick, contender, jax_cache).result()

    with tempfile.TemporaryDirectory() as folder:
        # The first makes the choices, and the second fills JAX's cache as a warm start needs it.
        seconds(FASTEST, None)
        seconds(FASTEST, folder)
        default = seconds(OURS, None)
        return {
            "our cache alone": seconds(FASTEST, None) / default,
            "with JAX's compilation cache": seconds(FASTEST, folder) / default,
        }


def _first_step(name: str, quick: bool, contender: str, jax_cache: str | None) -> float:
    if jax_cache is not None:
        jax.config.update("jax_compilation_cache_dir", jax_cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    set_up = workloads.gradient(STEPS[name][0](quick))[contender]
    start = time.perf_counter()
    set_up()()
    return time.perf_counter() - start
