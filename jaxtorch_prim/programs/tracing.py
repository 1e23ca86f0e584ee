"""Runs the user's code ahead of time, on fake tensors or on made-up ones, and leaves no trace."""

import contextlib
import random
import traceback
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from jaxtorch_prim._compat.torch_modes import clean_thread_state, uncompiled
from jaxtorch_prim._compat.torch_tensors import (
    DATA_DEPENDENT_ERRORS,
    FakeTensor,
    quiet_fake_tensors,
)
from jaxtorch_prim.errors import TracingError, UnsupportedCodeError
from jaxtorch_prim.programs.errors import Retry
from jaxtorch_prim.programs.graphs.graph import Graph
from jaxtorch_prim.programs.graphs.pruning import pruned
from jaxtorch_prim.programs.graphs.recorder import LIBRARIES, Recorder
from jaxtorch_prim.programs.guard import Guard
from jaxtorch_prim.programs.randomness import GLOBAL_GENERATORS, Draw, missing_key
from jaxtorch_prim.programs.source import Source
from jaxtorch_prim.programs.spec import Spec

Run = Callable[[Guard, Sequence[torch.Tensor]], Sequence[torch.Tensor]]


class Trial(Guard):
    """A run on made-up values. It must not reach the module's own memory, even through NumPy."""


@contextlib.contextmanager
def _without_side_effects(source: Source) -> Iterator[None]:
    # One at a time: this borrows several process-wide settings.
    with (
        GLOBAL_GENERATORS,
        clean_thread_state(),
        quiet_fake_tensors(),
        uncompiled,
    ):
        python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
        try:
            yield
        finally:
            same_numpy = repr(np.random.get_state(legacy=False)) == repr(numpy_state)
            if random.getstate() != python_state or not same_numpy:
                source.impurity = "it draws from NumPy's or Python's global generator"
                random.setstate(python_state)
                np.random.set_state(numpy_state)


def record(
    source: Source,
    device_type: str,
    inputs: Sequence[Spec],
    run: Callable[[Recorder, Sequence[torch.Tensor]], Sequence[torch.Tensor]],
    *,
    is_users_code: bool = True,
) -> Graph:
    """The pruned graph of `run`. Raises TracingError, or UnsupportedCodeError."""
    while True:
        folds = is_users_code and not source.writes_constants
        recorder = Recorder(source, torch.device(device_type), fold_constants=folds)
        try:
            with _without_side_effects(source):
                tensors = recorder.placeholders(inputs)
                with recorder.watching(mark_draws=True):
                    recorded = recorder.finish(run(recorder, tensors))
            break
        except Retry:
            continue
        except (UnsupportedCodeError, TracingError):
            raise
        except Exception as error:
            if is_users_code and not isinstance(error, DATA_DEPENDENT_ERRORS):
                source.is_opaque = True
            raise _explained(error) from error
        finally:
            for tensor in recorder.captured.values():
                # The code called backward() on a module in its closure.
                if tensor.is_leaf and isinstance(tensor.grad, FakeTensor):
                    tensor.grad = None
    if source.impurity:
        raise TracingError(source.impurity)
    graph = pruned(recorded, recorded.outputs)
    for node in graph.nodes:
        if isinstance(node.op, Draw) and node.args[0] is None:
            raise missing_key(node.op.op)
    source.has_idle_draws |= any(
        isinstance(node.op, Draw) and node.args[0] is None for node in recorded.nodes
    )
    if is_users_code:
        source.watch.add_captured(recorder.captured.values())
    return graph


def _explained(error: Exception) -> TracingError:
    if isinstance(error, DATA_DEPENDENT_ERRORS):
        cause = f"its control flow or a shape depends on values ({error})"
    else:
        summary = str(error).strip().partition("\n")[0]
        cause = f"it needs real data ({type(error).__name__}: {summary})"
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(LIBRARIES)]
    place = f", at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return TracingError(cause + place)


def try_out(source: Source, inputs: Sequence[Spec], run: Run) -> Sequence[torch.Tensor]:
    """The results of `run` on made-up values, for code that cannot run on fake tensors."""
    errors = []
    for make in (fractions, _identity):
        try:
            return _run_trial(source, inputs, run, make)
        except UnsupportedCodeError:
            raise
        except Exception as error:
            errors.append(error)
    errors[0].add_note(
        f"This was raised while jaxtorch_prim ran '{source.options.name}' on made-up values to "
        "find the shapes of its results. If the values are the cause, pass out_shapes= to "
        "make_primitive."
    )
    raise errors[0]


def _run_trial(
    source: Source, inputs: Sequence[Spec], run: Run, make: Callable[[Spec], torch.Tensor]
) -> Sequence[torch.Tensor]:
    device = torch.device(source.device_type)

    def once() -> tuple[Sequence[torch.Tensor], Trial]:
        trial = Trial(source, device)
        tensors = [make(spec).to(device, getattr(torch, spec.dtype)) for spec in inputs]
        trial.adopt(tensors)
        try:
            with trial.watching(mark_draws=True):
                return run(trial, tensors), trial
        except Retry:
            return once()

    with _without_side_effects(source):
        results, first = once()
        if first.generators:
            # A generator that the code seeds in each call starts from the same state again.
            _, second = once()
            starts = [[state.tolist() for state in t.generators.values()] for t in (first, second)]
            if starts[0] != starts[1]:
                source.impurity = "it draws from a torch.Generator that outlives the call"
            for generator, state in first.generators.items():
                generator.set_state(state)
    source.watch.add_captured(first.captured.values())
    return results


def fractions(spec: Spec) -> torch.Tensor:
    """Distinct values that are valid for logarithms and probabilities, and index 0."""
    if not spec.is_inexact:
        return torch.full(spec.shape, int(spec.dtype == "bool"))
    return torch.empty(spec.shape).uniform_(0.1, 0.9, generator=torch.Generator().manual_seed(0))


def _identity(spec: Spec) -> torch.Tensor:
    """Positive-definite matrices, and sizes or counts of 1."""
    if spec.is_inexact and len(spec.shape) >= 2:
        return torch.eye(*spec.shape[-2:]).expand(spec.shape).clone()
    return torch.ones(spec.shape)
