"""The suites, by name. Each yields its cases lazily, so one case's arrays are alive at a time."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import NamedTuple

from bench.case import DEVICE, Case, Check
from bench.suites import calls, exchange, gradient, layout, profile, scaling, size, throughput, xla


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
        if self.needs_package and importlib.util.find_spec(self.needs_package) is None:
            return f"the {self.needs_package} package"
        return None


SUITES = {
    "call": Suite("One small operator in a compiled loop", calls.operator_cases),
    "mlp": Suite("A small MLP in a compiled loop", calls.mlp_cases),
    "xla-mlp": Suite("That MLP on the xla backend, beside jax.numpy", xla.mlp_cases),
    "mlp-batch": Suite("The MLP's throughput by batch size", throughput.mlp_cases),
    "vmap": Suite("That MLP mapped over 256 rows", calls.vmap_cases),
    "unjitted": Suite("A call outside jit", calls.unjitted_cases),
    "unjitted-deep": Suite("A 100-layer call outside jit", calls.deep_unjitted_cases),
    "transformer": Suite("A transformer's gradient step", gradient.transformer_cases),
    "minilm": Suite("MiniLM's gradient step", gradient.minilm_cases, needs_package="transformers"),
    "resnet": Suite("ResNet-50's", gradient.resnet_cases, needs_package="transformers"),
    "per-example": Suite("Gradients for each of 64 examples", gradient.per_example_cases),
    "resnet-batch": Suite(
        "ResNet-50's throughput", throughput.resnet_cases, needs_package="transformers"
    ),
    "size": Suite("The bridge's cost by array size", size.cases),
    "scaling": Suite("A data-parallel step on more and more devices", scaling.cases),
    "exchange": Suite("to_torch, to_jax and make_torch_function", exchange.cases),
    "layout": Suite("The layout kernels beside copy_", layout.cases, needs_cuda=True),
    "profile": Suite("Host copies and synchronisation", profile.cases, needs_cuda=True),
    # Last, since a quick run has one process, and importing torchax changes torch.
    "xla": Suite("The xla backend beside libtorch and torchax", xla.cases),
}
