"""A program mapped over a leading axis."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import torch

from jaxtorch_prim.errors import TracingError, UnsupportedCodeError
from jaxtorch_prim.guard.facts import Discovery
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.passes.vectorise import torch_vmap_is_right, vectorised
from jaxtorch_prim.programs.axes import Axis
from jaxtorch_prim.programs.directions import Directions, MappedAxis
from jaxtorch_prim.programs.origin import Options
from jaxtorch_prim.programs.program import (
    Bare,
    Child,
    Derived,
    Indices,
    Program,
    Select,
    pick,
    positions,
    without,
)
from jaxtorch_prim.tracing.trace import Trace


def mapped(program: Program, batched: Indices, size: int) -> Program:
    """Returns the program mapped over a new leading axis of these inputs."""
    return program.derive(Vmap, batched, size, (), program.unbatched_residuals(batched))


def innermost(program: Program) -> Program:
    """Returns the program for one row."""
    return innermost(program.parent) if isinstance(program, Vmap) else program


def maps_sequentially(options: Options) -> bool:
    return options.has_side_effect or options.vmap_method == "sequential"


class Vmap(Child):
    """Inputs are `batched` or common to all rows. Outputs are stacked, `summed` or `common`.

    Transposing turns a common input into a summed output and back, so every derivative of a Vmap
    is a Vmap of a derivative, and autograd never has to see through `torch.vmap`.
    """

    def __init__(
        self, parent: Program, batched: Indices, size: int, summed: Indices, common: Indices
    ) -> None:
        self.batched, self.size, self.summed, self.common = batched, size, summed, common
        self.stacked = without(len(parent.outputs), summed + common)
        inputs, outputs = list(parent.inputs), list(parent.outputs)
        for specs, indices in ((inputs, batched), (outputs, self.stacked)):
            for i in indices:
                specs[i] = specs[i].stacked(size)
        super().__init__(parent, f"vmap({parent.label})", inputs, outputs)
        self.linear_inputs, self.residual_inputs = parent.linear_inputs, parent.residual_inputs
        self.has_guessed_shapes = parent.has_guessed_shapes
        own = Axis(
            size, _leading(len(inputs), batched), _leading(len(outputs), self.stacked), summed
        )
        self.axes = (own, *(axis.with_leading_dim(batched, self.stacked) for axis in parent.axes))
        self._may_vectorise = size > 0 and not maps_sequentially(self.origin.options)
        self._suits_python_vmap = self._may_vectorise and not summed and self._suits_torch_vmap()

    def _suits_torch_vmap(self) -> bool:
        """Whether it runs the Python of a plain call, with no operator that torch maps wrongly."""
        program: Program = self
        batched: set[int] = set()
        while isinstance(program, (Vmap, Select)):
            batched.update(program.batched if isinstance(program, Vmap) else ())
            program = program.parent
        origin = self.origin
        if origin.options.backend.runs_graphs or program is not self.root or origin.layout.has_key:
            return False
        graph = program.trace().graph
        return graph is not None and torch_vmap_is_right(graph, batched)

    def levels(self) -> list["Vmap"]:
        """Returns the nested maps that it is made of, from the outermost."""
        return [self, *(self.parent.levels() if isinstance(self.parent, Vmap) else ())]

    def python_runs(self) -> str:
        """Says how often the user's code runs in one call without a graph."""
        if self._directions:
            return "once for each point, whatever the number of directions"
        return "once, under torch.vmap" if self._suits_python_vmap else "once for each row"

    def describe_output(self, position: int) -> str:
        return self.parent.describe_output(position)

    @functools.cached_property
    def _directions(self) -> Directions | None:
        """How to evaluate each point once, if it is a derivative whose rows share points."""
        levels = self.levels()
        if any(level.common or not level._may_vectorise for level in levels):
            return None
        axes = [MappedAxis(level.size, level.batched, level.summed) for level in levels]
        directions = Directions(innermost(self), axes)
        return directions if directions.shares_points else None

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        if self._directions and not (guard.facts.has_single_use_tape or guard.facts.uses_own_jvp):
            return self._directions(guard, tensors)
        if self._suits_python_vmap and not guard.facts.defeats_torch_vmap:
            rows = set(self.batched)
            axes = tuple(0 if i in rows else None for i in range(len(tensors)))
            try:
                return torch.vmap(lambda *row: tuple(self.parent(guard, row)), axes)(*tensors)
            except (UnsupportedCodeError, Discovery):
                raise
            except Exception:
                # The loop raises it again if the code is at fault, and not `torch.vmap`.
                raise guard.discover(defeats_torch_vmap=True) from None
        weights = self.origin.layout.weight_count

        def run_on_copies(*row: torch.Tensor) -> Tensors:
            return self.parent(guard, [*row[:weights], *(t.clone() for t in row[weights:])])

        return self.loop(run_on_copies, tensors, guard.device)

    def loop(self, run: Callable[..., Tensors], tensors: Tensors, device: torch.device) -> Tensors:
        """Calls the parent's `run` once for each row."""
        dtypes = [getattr(torch, spec.dtype) for spec in self.outputs]
        # A running sum in bfloat16 would stop growing at 256 rows.
        wide = {i: torch.float32 for i in self.summed if dtypes[i].itemsize < 4}
        results = [
            torch.zeros(spec.shape, dtype=wide.get(i, dtypes[i]), device=device)
            for i, spec in enumerate(self.outputs)
        ]
        row = list(tensors)
        for index in range(self.size):
            for i in self.batched:
                # Copied, since code that uses as_strided counts from the start of the storage.
                row[i] = tensors[i][index].clone()
            produced = [tensor.detach() for tensor in run(*row)]
            for i in self.stacked:
                results[i][index] = produced[i]
            for i in self.summed + (self.common if index == 0 else ()):
                results[i] += produced[i]
        return [result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)]

    def _make_trace(self, device_type: str) -> Trace:
        return self._mapped_trace(self.parent.trace(device_type), device_type)

    def trace_along(self, path: Trace, device_type: str) -> Trace:
        row = self.parent.trace_along(path, device_type)
        if device_type in self._traces and row is self.parent.trace(device_type):
            return self.trace(device_type)
        return self._mapped_trace(row, device_type)

    def _mapped_trace(self, row: Trace, device_type: str) -> Trace:
        if row.graph is None:
            return row
        if self._may_vectorise:
            with contextlib.suppress(TracingError):
                return row.rewritten(lambda graph: self.vectorise(graph, device_type))
        return dataclasses.replace(
            row, graph=None, obstacle="it runs row by row", runs_by_rows=True
        )

    def vectorise(self, graph: Graph, device_type: str) -> Graph:
        """Maps a graph with the parent's inputs and outputs. Any further outputs are stacked."""
        how = self.inputs, self.batched, self.size, self.summed, self.common
        graph = self.origin.options.backend.with_fixed_sizes(graph, device_type)
        return vectorised(graph, device_type, *how)

    def _mapped(
        self, inner: Derived, batched: Indices, vectors: Indices, summed: Indices
    ) -> Derived:
        """`inner` mapped like this program. `vectors` are its new operands that have rows."""
        rows = positions(inner.kept, batched) + tuple(len(inner.kept) + i for i in vectors)
        return Derived(inner.program.derive(Vmap, rows, self.size, summed, ()), inner.kept)

    def outputs_with_tangents(self, wrt: Indices) -> Indices:
        return self.parent.outputs_with_tangents(wrt)

    def jvp(self, wrt: Indices, of: Indices) -> Derived:
        inner = self.parent.jvp(wrt, of)
        return self._mapped(
            inner, self.batched, positions(wrt, self.batched), positions(of, self.summed)
        )

    def transpose(self, linear: Indices, of: Indices) -> Derived:
        inner = self.parent.transpose(linear, of)
        summed = without(len(linear), positions(linear, self.batched))
        return self._mapped(inner, self.batched, positions(of, self.stacked), summed)

    def linearize(self, wrt: Indices, of: Indices) -> tuple[Program, Derived]:
        forward, inner = self.parent.linearize(wrt, of)
        common = forward.unbatched_residuals(self.batched)
        first = len(self.outputs)
        stacked = (i for i in without(len(forward.outputs), common) if i >= first)
        batched = self.batched + tuple(len(self.inputs) + i - first for i in stacked)
        jvp = self._mapped(inner, batched, positions(wrt, self.batched), positions(of, self.summed))
        if forward is self.parent:
            return self, jvp
        return forward.derive(Vmap, self.batched, self.size, self.summed, common), jvp

    def select(self, keep: Indices) -> Program:
        modes = positions(keep, self.summed), positions(keep, self.common)
        return self.parent.select(keep).derive(Vmap, self.batched, self.size, *modes)

    def bare(self) -> Bare:
        row = self.parent.bare()
        if row.handover is None:
            return super().bare()
        summed = tuple(i for i in pick(row.outputs, self.summed) if i is not None)
        mapped = row.program.derive(Vmap, positions(row.kept, self.batched), self.size, summed, ())
        return row._replace(program=mapped)

    def unbatched_residuals(self, batched: Indices) -> Indices:
        return self.parent.unbatched_residuals(batched)

    def shard(self, sizes: Indices) -> Program:
        inner = self.parent.shard(sizes[1:])
        if sizes[0] == 1:
            return inner
        return inner.derive(Vmap, self.batched, sizes[0], self.summed, self.common)

    def in_blocks(self, count: int) -> Program | None:
        blocks = self.parent.in_blocks(count)
        return blocks and blocks.derive(Vmap, self.batched, self.size, self.summed, self.common)


def _leading(count: int, indices: Indices) -> tuple[int | None, ...]:
    chosen = set(indices)
    return tuple(0 if i in chosen else None for i in range(count))
