"""The suites, by name. Each yields its cases lazily, so one case's arrays are alive at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from bench.case import Case, Check
from bench.suites import calls, exchange, gradient, layout, profile


class Suite(NamedTuple):
    summary: str
    # Takes whether this is a quick run.
    cases: Callable[[bool], Iterator[Case | Check]]
    needs_cuda: bool = False


SUITES = {
    "call": Suite("One small operator in a compiled loop", calls.operator_cases),
    "mlp": Suite("A small MLP in a compiled loop", calls.mlp_cases),
    "vmap": Suite("That MLP mapped over 256 rows", calls.vmap_cases),
    "transformer": Suite("A transformer's gradient step", gradient.cases),
    "exchange": Suite("to_torch, to_jax and make_torch_function", exchange.cases),
    "layout": Suite("The layout kernels beside copy_", layout.cases, needs_cuda=True),
    "profile": Suite("Host copies and synchronisation", profile.cases, needs_cuda=True),
}
