"""Plays a scenario, and compares each call with a twin of the module that JAX has never seen."""

import faulthandler
import runpy
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import nn

from conformance.judge import CRASHED, REFUSED, RIGHT, WRONG
from conformance.scenarios.models import FEATURES, source
from conformance.scenarios.scripts import (
    Call,
    Change,
    Load,
    PlainTorch,
    Scenario,
    Step,
    generate,
    shrink,
)
from jaxtorch_prim import errors, make_primitive

Weights = dict[str, np.ndarray]

_SECONDS_FOR_A_HANG = 300


class Verdict(NamedTuple):
    step: Step
    outcome: str
    detail: str = ""


class _Traced(NamedTuple):
    """What the script had done when JAX traced a caller."""

    changes: tuple[Change, ...]
    weights: Weights


def run(seed: int) -> tuple[list[str], str]:
    """Returns the outcome of each call, and a report if there is a fault."""
    faulthandler.dump_traceback_later(_SECONDS_FOR_A_HANG, exit=True)
    scenario, report = generate(seed), ""
    verdicts = play(scenario)
    if has_fault(verdicts):
        small = shrink(scenario, lambda scenario: has_fault(play(scenario)))
        report = "\n".join(map(str, (f"Seed {seed}", small, *play(small), "")))
    faulthandler.cancel_dump_traceback_later()
    return [verdict.outcome for verdict in verdicts], report


def play(scenario: Scenario) -> list[Verdict]:
    """Returns a verdict for each call. A refusal that the manual does not allow is a crash."""
    with tempfile.TemporaryDirectory() as root:
        file = Path(root, scenario.folder, "model.py")
        file.parent.mkdir()
        file.write_text(source(scenario.features))
        script = _Script(file, scenario.backend)
        return [verdict for step in scenario.steps if (verdict := script.take(step))]


def has_fault(verdicts: Sequence[Verdict]) -> bool:
    return any(verdict.outcome in (WRONG, CRASHED) for verdict in verdicts)


class _Model:
    """A module, with classes and globals of its own."""

    def __init__(self, file: Path) -> None:
        # The functions hold the real globals, and `run_path` returns a copy.
        self._globals = runpy.run_path(str(file), run_name="model")["closure"].__globals__
        self.module: nn.Module = self._globals["Model"]()

    def change(self, change: Change) -> None:
        variables = {"model": self.module, "value": change.value}
        exec(FEATURES[change.feature].change, self._globals, variables)

    def draw_weights(self, seed: int) -> Weights:
        draw, named = np.random.default_rng(seed), self.module.named_parameters()
        return {name: draw.normal(0, 0.5, x.shape).astype(np.float32) for name, x in named}

    def set_weights(self, weights: Weights) -> None:
        tensors = {name: torch.tensor(value) for name, value in weights.items()}
        self.module.load_state_dict(tensors, strict=False)


class _Script:
    def __init__(self, file: Path, backend: Any) -> None:
        self._file, self._model = file, _Model(file)
        self._changes: tuple[Change, ...] = ()
        self._weights = self._model.draw_weights(0)
        self._model.set_weights(self._weights)
        self._f = make_primitive(self._model.module, backend=backend)
        self._old_jits: dict[tuple[str, bool], Callable[..., Any]] = {}
        self._traced: dict[tuple[str, bool], _Traced] = {}

    def take(self, step: Step) -> Verdict | None:
        match step:
            case Change():
                self._changes += (step,)
                self._model.change(step)
            case Load():
                self._weights = self._model.draw_weights(step.seed)
                self._f.load(self._weights)
            case PlainTorch():
                x = _inputs(step.seed)[0]
                found = self._model.module(torch.tensor(x)).item()
                return _judged(step, found, self._twin("value", self._changes, self._weights, x))
            case Call():
                return self._call(step)
        return None

    def _call(self, call: Call) -> Verdict:
        given = self._model.draw_weights(call.seed) if call.gives_weights else {}
        x = _inputs(call.seed) if call.transformation == "vmap" else _inputs(call.seed)[0]
        kind = call.transformation, call.gives_weights

        def function(params: Weights, x: Any) -> Any:
            if call.way == "old jit":
                self._traced[kind] = _Traced(self._changes, self._weights)
            if call.transformation == "grad":
                return jax.grad(self._f.apply, (0, 1))(params, x)
            if call.transformation == "vmap":
                return jax.vmap(self._f.apply, (None, 0))(params, x)
            return self._f.apply(params, x)

        caller = function if call.way == "direct" else jax.jit(function)
        if call.way == "old jit":
            caller = self._old_jits.setdefault(kind, caller)
        try:
            found = jax.device_get(caller(given, x))
        except Exception as error:
            is_stale = errors.StaleTraceError.__name__ in f"{type(error).__name__} {error}"
            may_refuse = call.way == "old jit" and self._is_outdated(self._traced[kind], call)
            return Verdict(call, REFUSED if is_stale and may_refuse else CRASHED, str(error))
        changes = self._traced[kind].changes if call.way == "old jit" else self._changes
        expected = self._twin(call.transformation, changes, self._weights | given, x)
        if call.transformation == "grad":
            expected = {name: expected[0][name] for name in given}, expected[1]
        return _judged(call, found, expected)

    def _is_outdated(self, traced: _Traced, call: Call) -> bool:
        later = self._changes[len(traced.changes) :]
        has_old_weights = not call.gives_weights and traced.weights is not self._weights
        return has_old_weights or any(FEATURES[change.feature].is_shared for change in later)

    def _twin(
        self, transformation: str, changes: Sequence[Change], weights: Weights, x: np.ndarray
    ) -> Any:
        twin = _Model(self._file)
        twin.set_weights(weights)
        for change in changes:
            twin.change(change)
        tensor = torch.tensor(x, requires_grad=True)
        if transformation == "vmap":
            return np.array([twin.module(row).item() for row in tensor])
        y = twin.module(tensor)
        if transformation == "value":
            return y.item()
        named = dict(twin.module.named_parameters())
        *gradients, last = torch.autograd.grad(y, [*named.values(), tensor])
        return {name: g.numpy() for name, g in zip(named, gradients, strict=True)}, last.numpy()


def _inputs(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=(2, 3)).astype(np.float32)


def _judged(step: Step, found: Any, expected: Any) -> Verdict:
    agree = jax.tree.map(lambda a, b: np.allclose(a, b, rtol=1e-3, atol=1e-4), found, expected)
    if jax.tree.all(agree):
        return Verdict(step, RIGHT)
    return Verdict(step, WRONG, f"{found} for {expected}")
