"""Program: the one parameter of the primitive, and the derivations that every rule uses."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.guard.facts import Facts
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.passes.comparing import graph_key
from jaxtorch_prim.programs.axes import Axis
from jaxtorch_prim.programs.origin import Origin
from jaxtorch_prim.tracing.recording import record
from jaxtorch_prim.tracing.trace import Assumptions, Trace
from jaxtorch_prim.tracing.trial import Example

Indices = tuple[int, ...]


class Derived(NamedTuple):
    """A program that takes its parent's inputs at `kept`, then new tangents or cotangents."""

    program: "Program"
    kept: Indices


class Widened(NamedTuple):
    """A program with a leading axis on all outputs, and that axis's size for each input."""

    program: "Program"
    leading: tuple[int | None, ...]


class Bare(NamedTuple):
    """A program with no residuals, which takes the inputs at `kept` of one that has them."""

    program: "Program"
    kept: Indices
    # For each output of the other, its position among this one's, or None for a residual.
    outputs: tuple[int | None, ...]
    # The `Handover` that those residuals belong to, and its ticket's position in the other's
    # outputs or inputs, if it has one.
    handover: Any = None
    ticket: int | None = None


class Program:
    """An immutable flat torch computation. Equal derivations of one program are one object.

    A program refers to its parent and never to its children, so it is freed without the cycle
    collector's help once JAX and XLA let go of it.
    """

    # The inputs that it is linear in by construction.
    linear_inputs: Indices = ()
    # The inputs that are residuals. Leaving them out changes no value and no derivative.
    residual_inputs: Indices = ()
    # The axes that it can be sharded along, outermost first.
    axes: tuple[Axis, ...] = ()
    # The axis that data_parallel=True promises. Only the user's own call has it.
    batch: Axis | None = None
    # Its outputs' shapes come from a trial run, so it must run and check them even if only the
    # shapes are used.
    has_guessed_shapes = False
    # The inputs that it copies before the user's code sees them, if its guard is `Unwatched`.
    copied_inputs: Indices = ()

    def __init__(
        self, origin: Origin, label: str, inputs: Sequence[Spec], outputs: Sequence[Spec]
    ) -> None:
        self.origin = origin
        self.label = label
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self._key: Hashable = None
        self._traces: dict[str, Trace] = {}
        # By device type, the graphs that calls have recorded for the paths that they took.
        self.paths: dict[str, Any] = {}
        self._children: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def __repr__(self) -> str:
        return self.label

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        """Runs the user's Python, on tensors that it is free to overwrite.

        Being callable also makes JAX's caches hold a program weakly.
        """
        raise NotImplementedError

    @property
    def root(self) -> "Program":
        """The call of the user's code that it is derived from."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Returns text that is the same for the same Python code in any process."""
        return self.root.fingerprint()

    def examples(self) -> Sequence[Example]:
        """Returns sets of real values for the root's inputs, for trial runs."""
        return self.root.examples()

    def describe_output(self, position: int) -> str:
        return f"output {position} of {self.label}"

    def facts(self) -> Facts:
        """Returns what the traces of the programs that it runs have shown of the user's code."""
        raise NotImplementedError

    def assumptions(self) -> Assumptions:
        """Returns what the call's own recording took for granted, as every later one may."""
        return self.root.assumptions()

    def trace(self, device_type: str | None = None) -> Trace:
        """Traces it once for each device type. The default is the one that gave the shapes."""
        device_type = device_type or self.origin.device_type
        if device_type not in self._traces:
            trace = self._make_trace(device_type)
            self.origin.versions.add(trace.captured, runs_python=self._may_run_python(trace))
            self._traces.setdefault(device_type, trace)
        return self._traces[device_type]

    def _may_run_python(self, trace: Trace) -> bool:
        has_graph = trace.graph is not None or trace.runs_by_rows
        return not (has_graph and self.origin.options.backend.runs_graphs) or trace.may_fall_back

    def graph_key(self) -> Hashable:
        """Returns a key that is equal for programs that compute the same in the same way.

        That is the program itself, if it may run Python.
        """
        options = self.origin.options
        if self._key is None and options.backend.runs_graphs and not options.has_side_effect:
            trace = self.trace()
            # Their versions do not show a write through `.data`, so embedded values may be old.
            embeds_tensors = options.backend.is_inlined and bool(self.origin.versions.tensors)
            if trace.graph and not self._may_run_python(trace) and not embeds_tensors:
                self._key = self.label, self.origin.layout, graph_key(trace.graph)
        return self._key or self

    def _make_trace(self, device_type: str) -> Trace:
        return record(self, self.inputs, device_type, self.facts(), self.assumptions())

    def trace_path(self, device_type: str, operands: Tensors) -> Trace:
        """Records the path that these real operands take, during a compiled call."""
        assumptions = self.assumptions()._replace(answers={})
        how = device_type, self.facts(), assumptions, operands
        trace = record(self, self.inputs, *how, is_ahead=False)
        self.origin.versions.add(trace.captured, runs_python=True)
        return trace

    def trace_along(self, path: Trace, device_type: str) -> Trace:
        """Returns its trace, given one of the program for a single row."""
        return path

    def cannot_trace(self, trace: Trace) -> TracingError:
        """Returns the error of a backend that needs a graph."""
        error = TracingError(
            f"backend={self.origin.options.backend.name!r} cannot trace '{self.label}': "
            f"{trace.obstacle}. Use backend='auto' or backend='fastest', which take any code."
        )
        error.__cause__ = trace.cause
        return error

    def derive(self, kind: Callable[..., "Program"], *details: Hashable) -> Any:
        """Returns `kind(self, *details)`, which is one object for as long as it lives."""
        child = self._children.get((kind, details))
        if child is None:
            child = self._children.setdefault((kind, details), kind(self, *details))
        return child

    # Derivations. `wrt` and `linear` index inputs; `of` and `keep` index outputs.

    def check_differentiable(self) -> None:
        """Raises if it has no derivative."""
        self.root.check_differentiable()

    def outputs_with_tangents(self, wrt: Indices) -> Indices:
        """The outputs that can have a tangent when these inputs do."""
        return tuple(i for i, spec in enumerate(self.outputs) if spec.is_inexact)

    def jvp(self, wrt: Indices, of: Indices) -> Derived:
        """Maps the tangents of `wrt` to those of `of`."""
        raise NotImplementedError

    def jvp_from_results(self, wrt: Indices, of: Indices) -> Derived:
        """As `jvp`. For its `kept`, this program's outputs count as further inputs."""
        return self.jvp(wrt, of)

    def transpose(self, linear: Indices, of: Indices) -> Derived:
        """Maps the cotangents of `of` to those of `linear`, which it must be linear in."""
        raise NotImplementedError

    def linearize(self, wrt: Indices, of: Indices) -> tuple["Program", Derived]:
        """A forward program, whose outputs past this one's are residuals, and the JVP.

        For the JVP's `kept`, the residuals count as further inputs of this program.
        """
        return self, self.jvp(wrt, of)

    def select(self, keep: Indices) -> "Program":
        """Computes only these outputs."""
        return self if len(keep) == len(self.outputs) else self.derive(Select, keep)

    def bare(self) -> Bare:
        return Bare(self, tuple(range(len(self.inputs))), tuple(range(len(self.outputs))))

    def unbatched_residuals(self, batched: Indices) -> Indices:
        """The outputs that are residuals and depend on none of these inputs."""
        return ()

    def widen(self, batched: Indices, size: int, others: int) -> Widened | None:
        """Returns a program that passes the mapped axis itself to the user's code.

        An argument that is not mapped gets an axis of size `others`. Returns None for mapped
        weights, random numbers and state.
        """
        return None

    def shard(self, sizes: Indices) -> "Program":
        """Returns the program for one shard, which has these numbers of rows along `axes`.

        It may leave out an axis that has one row.
        """
        return self

    def in_blocks(self, count: int) -> "Program | None":
        """Returns the program with its data-parallel batch cut into `count` blocks, or None.

        The blocks are a mapped axis, the last in `axes`. Each has a key and residuals of its own.
        """
        return None


class Child(Program):
    """A program derived from another."""

    def __init__(
        self, parent: Program, label: str, inputs: Sequence[Spec], outputs: Sequence[Spec]
    ) -> None:
        super().__init__(parent.origin, label, inputs, outputs)
        self.parent = parent

    @property
    def root(self) -> "Program":
        return self.parent.root

    def facts(self) -> Facts:
        return self.parent.facts()


class Select(Child):
    """Some of a program's outputs."""

    def __init__(self, parent: Program, keep: Indices) -> None:
        super().__init__(parent, parent.label, parent.inputs, pick(parent.outputs, keep))
        self.keep, self.has_guessed_shapes = keep, parent.has_guessed_shapes
        self.copied_inputs = parent.copied_inputs
        self.linear_inputs, self.residual_inputs = parent.linear_inputs, parent.residual_inputs
        self.axes = tuple(axis.selected(keep) for axis in parent.axes)

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        return pick(self.parent(guard, tensors), self.keep)

    def _make_trace(self, device_type: str) -> Trace:
        whole = self.parent.trace(device_type)
        return whole.rewritten(lambda graph: pruned(graph, pick(graph.outputs, self.keep)))

    def describe_output(self, position: int) -> str:
        return self.parent.describe_output(self.keep[position])

    def outputs_with_tangents(self, wrt: Indices) -> Indices:
        return positions(self.keep, self.parent.outputs_with_tangents(wrt))

    def jvp(self, wrt: Indices, of: Indices) -> Derived:
        return self.parent.jvp(wrt, pick(self.keep, of))

    def transpose(self, linear: Indices, of: Indices) -> Derived:
        return self.parent.transpose(linear, pick(self.keep, of))

    def linearize(self, wrt: Indices, of: Indices) -> tuple[Program, Derived]:
        forward, jvp = self.parent.linearize(wrt, pick(self.keep, of))
        residuals = range(len(self.parent.outputs), len(forward.outputs))
        return (forward.derive(Select, (*self.keep, *residuals)) if residuals else self), jvp

    def select(self, keep: Indices) -> Program:
        return self.parent.select(pick(self.keep, keep))

    def bare(self) -> Bare:
        whole = self.parent.bare()
        if whole.handover is None:
            return super().bare()
        if None not in whole.outputs:
            return whole._replace(
                program=whole.program.select(self.keep), outputs=tuple(range(len(self.keep)))
            )
        ticket = self.keep.index(whole.ticket) if whole.ticket in self.keep else None
        return whole._replace(outputs=pick(whole.outputs, self.keep), ticket=ticket)

    def unbatched_residuals(self, batched: Indices) -> Indices:
        return positions(self.keep, self.parent.unbatched_residuals(batched))

    def widen(self, batched: Indices, size: int, others: int) -> Widened | None:
        wide = self.parent.widen(batched, size, others)
        return wide and Widened(wide.program.derive(Select, self.keep), wide.leading)

    def shard(self, sizes: Indices) -> Program:
        return self.parent.shard(sizes).derive(Select, self.keep)

    def in_blocks(self, count: int) -> Program | None:
        blocks = self.parent.in_blocks(count)
        return blocks and blocks.select(self.keep)


def pick(items: Sequence[Any], indices: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[i] for i in indices)


def positions(items: Sequence[int], among: Sequence[int]) -> Indices:
    """Where `items` holds one of `among`."""
    wanted = set(among)
    return tuple(position for position, item in enumerate(items) if item in wanted)


def without(count: int, indices: Sequence[int]) -> Indices:
    """Returns `range(count)` less these indices."""
    dropped = set(indices)
    return tuple(i for i in range(count) if i not in dropped)
