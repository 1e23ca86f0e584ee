"""Runs the user's code ahead of time on real tensors: examples, or else made-up values."""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.guard.facts import Facts, with_discoveries
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.ir.kinds import Outside
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.tracing import sites
from jaxtorch_prim.tracing.host_checks import checked_on_host
from jaxtorch_prim.tracing.recording import Run, changed_paths, learnt, leaving_no_mark
from jaxtorch_prim.tracing.trace import Trace
from jaxtorch_prim.tracing.value_reads import READS

# Real values for the first inputs. None stands for one that has to be made up.
Example = Sequence[torch.Tensor | None]

_WRONG_CALLS = TypeError, AttributeError, NameError, ImportError


class Trial(OperatorGuard):
    """A run ahead of time. It must not reach the module's own memory, even through NumPy."""

    def __init__(self, device: torch.device, facts: Facts, flipped: Hashable = None) -> None:
        """At the site `flipped`, the code gets the opposite of the first flag that it reads."""
        super().__init__(device, facts)
        self._flipped, self.compares_weights = flipped, True
        # By site, the numbers and flags that the code has read.
        self.reads: dict[Hashable, set[Any]] = {}

    @property
    def answers(self) -> dict[Hashable, tuple[int, ...]]:
        """The flags and integers that were the same each time that a site was reached."""
        steady = ((site, *found) for site, found in self.reads.items() if len(found) == 1)
        return {site: (answer,) for site, answer in steady if isinstance(answer, int)}

    def call_jax(self, parts: Any, tensors: Tensors, results: Any) -> Any:
        self.adopt(made := Outside(*parts)(*tensors))
        return made

    def execute(self, op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().execute(op, args, kwargs)
        if op not in READS:
            return result
        site = sites.site()
        is_flipped = site == self._flipped and site not in self.reads
        self.reads.setdefault(site, set()).add(result)
        return not result if is_flipped else result


class Values(NamedTuple):
    """One set of inputs for a trial."""

    make: Callable[[Spec], torch.Tensor]
    example: Example = ()

    def tensors(self, inputs: Sequence[Spec], device: torch.device) -> Tensors:
        given = dict(enumerate(self.example))
        found = (self.make(s) if (x := given.get(i)) is None else x for i, s in enumerate(inputs))
        return [
            x.detach().to(device, getattr(torch, spec.dtype), copy=True).contiguous()
            for x, spec in zip(found, inputs, strict=True)
        ]


def candidates(examples: Sequence[Example]) -> Iterator[Values]:
    """Yields the values to try, the likeliest first."""
    for example in (*examples, ()):
        yield Values(_fractions, example)
        if not example or any(tensor is None for tensor in example):
            yield Values(_identity, example)


class Tried(NamedTuple):
    trace: Trace
    values: Values
    answers: dict[Hashable, tuple[int, ...]]


def try_out(
    run: Run,
    inputs: Sequence[Spec],
    device_type: str,
    failed: Trace,
    note: str,
    examples: Sequence[Example],
) -> Tried:
    """Runs code that does not trace, and adds its shapes to the failed trace.

    An error gets the `note`, which says what the code ran on, if those values may be its cause.
    """
    errors = []
    for values in candidates(examples):
        try:
            attempt = functools.partial(run_trial, run, inputs, device_type, values)
            trace, trial = _with_trial(failed, attempt)
            return Tried(trace, values, trial.answers)
        except UnsupportedCodeError:
            raise
        except Exception as error:
            errors.append(error)
    if note and _may_come_from_values(errors[0], failed):
        errors[0].add_note(note)
    raise errors[0]


def _may_come_from_values(error: Exception, failed: Trace) -> bool:
    if isinstance(error, _WRONG_CALLS) or re.search(r"dtype|scalar type", str(error)):
        return False
    # The recording had no values at all, and may have failed at the very same step.
    return sites.origin_of(error) != failed.failed_at


def raises_if_flipped(
    run: Run, inputs: Sequence[Spec], device_type: str, tried: Tried, site: Hashable
) -> bool:
    """Whether the other branch at this site ends in an error."""
    kind = functools.partial(Trial, flipped=site)
    try:
        run_trial(run, inputs, device_type, tried.values, tried.trace.facts, kind)
    except Exception as error:
        return not isinstance(error, UnsupportedCodeError)
    return False


def _with_trial(
    failed: Trace, attempt: Callable[[Facts], tuple[Tensors, Trial]]
) -> tuple[Trace, Trial]:
    results, first = attempt(failed.facts)
    facts = first.facts
    if first.generators:
        # A generator that the code seeds in each call starts from the same state again.
        _, second = attempt(facts)
        starts = [[state.tolist() for state in t.generators.values()] for t in (first, second)]
        if starts[0] != starts[1]:
            facts |= Facts(impurity="it draws from a torch.Generator that outlives the call")
        for generator, state in first.generators.items():
            generator.set_state(state)
    outputs, captured = (*map(Spec.of, results),), (*first.captured.values(),)
    trace = dataclasses.replace(
        failed, outputs=outputs, facts=facts, captured=captured, changed=changed_paths(first)
    )
    return trace, first


def run_trial(
    run: Run,
    inputs: Sequence[Spec],
    device_type: str,
    values: Values,
    facts: Facts,
    kind: Callable[[torch.device, Facts], Trial] = Trial,
) -> tuple[Tensors, Trial]:
    """Returns the results on these values, and the guard, with the facts learnt."""

    def attempt(facts: Facts) -> tuple[Tensors, Trial]:
        trial = kind(torch.device(device_type), facts)
        impurities: list[str] = []
        with leaving_no_mark(trial, impurities):
            tensors = values.tensors(inputs, trial.device)
            trial.adopt(tensors)
            with checked_on_host(trial.device), trial.watching(mark_draws=True):
                results = sites.start(run, trial, tensors)
        trial.facts = learnt(trial, impurities)
        return results, trial

    return with_discoveries(attempt, facts)


def _fractions(spec: Spec) -> torch.Tensor:
    """Distinct values that are valid for logarithms and probabilities, and index 0."""
    if not spec.is_inexact:
        return torch.full(spec.shape, int(spec.dtype == "bool"))
    return torch.empty(spec.shape).uniform_(0.1, 0.9, generator=torch.Generator().manual_seed(0))


def _identity(spec: Spec) -> torch.Tensor:
    """Positive-definite matrices, and sizes or counts of 1."""
    if spec.is_inexact and len(spec.shape) >= 2:
        return torch.eye(*spec.shape[-2:]).expand(spec.shape).clone()
    return torch.ones(spec.shape)
