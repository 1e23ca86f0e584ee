"""The suites, by name. Each yields its cases lazily, so one case's arrays are alive at a time."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from bench import scientific
from bench.case import DEVICE, Case, Check
from bench.suites import (
    branching,
    calls,
    cuda_graphs,
    dropout,
    exchange,
    fastest,
    first_calls,
    gradient,
    jacobians,
    keys,
    large,
    layout,
    parity,
    profile,
    ragged,
    scaling,
    size,
    throughput,
    xla,
)


class Suite(NamedTuple):
    summary: str
    # Takes whether this is a quick run.
    cases: Callable[[bool], Iterator[Case | Check]]
    needs_cuda: bool = False
    needs_package: str | None = None

    def missing(self) -> str | None:
        """What it needs and does not have here."""
        if self.needs_cuda and DEVICE.type != "cuda":
            return "a CUDA device"
        try:
            if self.needs_package:
                importlib.import_module(self.needs_package)
        except (ImportError, AttributeError):  # The second is a library that this torch breaks.
            return f"the {self.needs_package} package, in a version that imports"
        return None


def _library(
    make: Callable[[bool], scientific.Workload],
    summary: str,
    package: str | None,
    bound: float = 0.9,
) -> Suite:
    cases = partial(branching.library_cases, make, bound)
    return Suite(f"The gradient step of {summary}", cases, needs_package=package)


SUITES = {
    "call": Suite("One small operator in a compiled loop", calls.operator_cases),
    "mlp": Suite("A small MLP in a compiled loop", calls.mlp_cases),
    "xla-mlp": Suite("That MLP on the xla backend, beside jax.numpy", xla.mlp_cases),
    "mlp-batch": Suite("The MLP's throughput by batch size", throughput.mlp_cases),
    "vmap": Suite("That MLP mapped over 256 rows", calls.vmap_cases),
    "keys": Suite("A stochastic policy in 512 environments", keys.cases),
    "unjitted": Suite("A call outside jit", calls.unjitted_cases),
    "unjitted-deep": Suite("A 100-layer call outside jit", calls.deep_unjitted_cases),
    "first-calls": Suite("Calls at new shapes", first_calls.cases, needs_package="transformers"),
    "transformer": Suite("A transformer's gradient step", gradient.transformer_cases),
    "minilm": Suite("MiniLM's gradient step", gradient.minilm_cases, needs_package="transformers"),
    "resnet": Suite("ResNet-50's", gradient.resnet_cases, needs_package="transformers"),
    "resnet-steps": Suite("Those by batch size", parity.resnet_cases, needs_package="transformers"),
    "convolutions": Suite("A small network with batch norm", parity.convolution_cases),
    "lstm": Suite("An LSTM's gradient step", parity.lstm_cases),
    "hessian": Suite("Hessian-vector products", parity.hessian_cases),
    "generate": Suite("Text generation", parity.generation_cases, needs_package="transformers"),
    "per-example": Suite("Gradients for each of 64 examples", gradient.per_example_cases),
    "resnet-batch": Suite(
        "ResNet-50's throughput", throughput.resnet_cases, needs_package="transformers"
    ),
    "branch": Suite("The MLP with one branch", branching.branch_cases),
    "minilm-branch": Suite(
        "MiniLM with one", branching.minilm_branch_cases, needs_package="transformers"
    ),
    "eager": Suite("Gradients on the eager backend", branching.eager_cases),
    "gcn": _library(scientific.gcn, "PyG's GCN", "torch_geometric"),
    "pairs": _library(partial(scientific.pair_potential, 6), "a small pair potential", None),
    "pairs-large": _library(partial(scientific.pair_potential, 10), "a larger one", None, 1.15),
    "ani": _library(scientific.ani, "TorchANI", "torchani"),
    "schnet": _library(scientific.schnet, "PyG's SchNet", "torch_geometric"),
    "flow": _library(scientific.spline_flow, "nflows' spline flow", "nflows"),
    "ani-mapped": Suite("Replicas and a Hessian", ragged.ani_cases, needs_package="torchani"),
    "forces": Suite("Training on forces", ragged.schnet_cases, needs_package="torch_geometric"),
    "chains": Suite("That flow's gradient in 16 chains", ragged.flow_cases, needs_package="nflows"),
    "replicas": Suite("The pair potential's forces in 16 replicas", ragged.pair_cases),
    "mace": Suite("A first Hessian through TorchScript", ragged.mace_cases, needs_package="mace"),
    "gp": _library(scientific.exact_gp, "a GPyTorch exact GP", "gpytorch", 1.15),
    "rk4": _library(partial(scientific.ode, "rk4"), "a fixed-step ODE", "torchdiffeq", 1.15),
    "dopri5": _library(partial(scientific.ode, "dopri5"), "an adaptive ODE", "torchdiffeq", 1.15),
    "jacobian": Suite("That ODE's Jacobian", jacobians.solver_cases, needs_package="torchdiffeq"),
    "botorch": Suite("BoTorch's qLogEI", jacobians.acquisition_cases, needs_package="botorch"),
    **{
        f"step-{name}": Suite(
            f"Every backend's gradient step: {name}",
            partial(fastest.step_cases, name),
            needs_package=package,
        )
        for name, (_, package) in fastest.STEPS.items()
    },
    "warm-start": Suite("First calls on the fastest backend", fastest.first_call_cases),
    "size": Suite("The bridge's cost by array size", size.cases),
    "scaling": Suite("A data-parallel step on more and more devices", scaling.cases),
    "large": Suite("Sharded weights and scanned layers", large.cases, needs_package="transformers"),
    "exchange": Suite("to_torch, to_jax and make_torch_function", exchange.cases),
    "layout": Suite("The layout kernels beside copy_", layout.cases, needs_cuda=True),
    "profile": Suite("Host copies and synchronisation", profile.cases, needs_cuda=True),
    "host": Suite("The host's time for a small call", cuda_graphs.host_cases, needs_cuda=True),
    "dropout": Suite("The host's time for a step with dropout", dropout.cases, needs_cuda=True),
    "cuda-graphs": Suite("Steps with and without them", cuda_graphs.step_cases, needs_cuda=True),
    "xla": Suite("The xla backend beside libtorch and torchax", xla.cases),
}
