"""Finds operands that a program's graph runs on without an error.

Only graphs run here, and never the user's Python. On a GPU each operator is first checked on the
host, so operands that pass are safe for compiled code too.
"""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from jaxtorch_prim.backends.fastest.subject import CannotTune
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.interpreter import Interpreter
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.programs.program import Child, Program, pick
from jaxtorch_prim.programs.residuals import WithResiduals
from jaxtorch_prim.programs.vmap import Vmap
from jaxtorch_prim.tracing.host_checks import checked_on_host
from jaxtorch_prim.tracing.trial import Values, candidates


class Sample(NamedTuple):
    operands: Tensors
    # The share of the graph's time in kernels that a compiler would only call, such as products.
    library_share: float


def sample_for(program: Program, graph: Graph, device_type: str) -> Sample:
    """Raises CannotTune. A result with a NaN says nothing of a candidate, so it does not count."""
    device = torch.device(device_type)
    for values in _values(program):
        with contextlib.suppress(Exception), torch.no_grad(), checked_on_host(device):
            operands, run = _Sampler(values, device).operands(program), _Run(graph)
            if not any(map(_has_nan, run.run(operands))):
                return Sample(operands, run.seconds[True] / (sum(run.seconds.values()) or 1))
    raise CannotTune("the values at hand give an error or a NaN. Real example_args= may help")


def _has_nan(result: torch.Tensor) -> bool:
    return bool((result != result).any())


def _values(program: Program) -> Iterator[Values]:
    """Values of both signs come first, since they tell more candidates apart."""
    generator = torch.Generator().manual_seed(0)
    examples = program.examples()
    yield Values(lambda spec: _varied(spec, generator), examples[0] if examples else ())
    yield from candidates(examples)


def _varied(spec: Spec, generator: torch.Generator) -> torch.Tensor:
    if not spec.is_inexact:
        return torch.randint(2, spec.shape, generator=generator, device="cpu")
    is_complex = spec.dtype.startswith("complex")
    dtype = torch.complex64 if is_complex else torch.float32
    return torch.randn(spec.shape, generator=generator, dtype=dtype, device="cpu")


class _Sampler:
    """Derives a program's operands from those of the user's call."""

    def __init__(self, values: Values, device: torch.device) -> None:
        self._values, self._device = values, device
        self._generator = torch.Generator().manual_seed(1)
        self._call: Tensors = []

    def operands(self, program: Program) -> list[torch.Tensor]:
        if not isinstance(program, Child):
            self._call = self._values.tensors(program.inputs, self._device)
            return list(self._call)
        inherited = self.operands(program.parent)
        if isinstance(program, WithResiduals):
            first = program.parent.primal_count
            return [*inherited[:first], *self._residuals(program), *inherited[first:]]
        if isinstance(program, Vmap):
            return [self._mapped(program, *pair) for pair in enumerate(inherited)]
        return [
            inherited[i] if [*map(Spec.of, inherited[i : i + 1])] == [spec] else self._new(spec)
            for i, spec in enumerate(program.inputs)
        ]

    def _new(self, spec: Spec) -> torch.Tensor:
        return _varied(spec, self._generator).to(self._device, getattr(torch, spec.dtype))

    def _mapped(self, program: Vmap, position: int, row: torch.Tensor) -> torch.Tensor:
        """The rows share a point, which their residuals belong to, and differ in direction."""
        if position not in program.batched:
            return row
        spec = program.inputs[position]
        is_vector = position in program.linear_inputs
        return self._new(spec) if is_vector else row.expand(spec.shape).contiguous()

    def _residuals(self, program: WithResiduals) -> Tensors:
        handover, saved = program.handover, []
        if handover.joint is not None:
            outputs = _Run(handover.joint.forward.require_graph()).run(self._call)
            saved = outputs[len(program.root.outputs) :]
        # A ticket of zeros says that the forward pass ran as a graph.
        for spec in handover.specs[len(saved) :]:
            saved.append(self._new(spec).zero_())
        return [tensor.contiguous() for tensor in pick(saved, program.taken)]


class _Run(Interpreter[torch.Tensor]):
    """Drops each value after its last use, and notes where the time goes."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        operands = (value for node in graph.nodes for value in node.operands)
        self._reads = collections.Counter([*graph.outputs, *operands])
        # By whether the kernel is one that compiled code would call too.
        self.seconds = {False: 0.0, True: 0.0}

    def read(self, value: Value) -> torch.Tensor:
        self._reads[value] -= 1
        return self.known[value] if self._reads[value] else self.known.pop(value)

    def call(self, node: Node) -> Any:
        args, kwargs = self.arguments(node)
        with torch.set_grad_enabled(node.overload in table.NEEDS_GRAD_MODE):
            start = time.perf_counter()
            result = node.op(*args, **kwargs)
            self.seconds[is_library_kernel(node)] += time.perf_counter() - start
        return result


def is_library_kernel(node: Node) -> bool:
    return node.overload in table.MATRIX_PRODUCTS or node.overload in table.ALL_PAIRS
