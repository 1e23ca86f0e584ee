"""Program: the one parameter of the primitive, and the derivations that every rule uses."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.programs import tracing
from jaxtorch_prim.programs.axes import Axis
from jaxtorch_prim.programs.graphs.graph import Graph
from jaxtorch_prim.programs.graphs.pruning import pruned
from jaxtorch_prim.programs.guard import Guard
from jaxtorch_prim.programs.source import Source
from jaxtorch_prim.programs.spec import Spec

if TYPE_CHECKING:
    from jaxtorch_prim.programs.call import Call

Indices = tuple[int, ...]
Tensors = Sequence[torch.Tensor]


class Derived(NamedTuple):
    """A program that takes its parent's inputs at `kept`, then new tangents or cotangents."""

    program: "Program"
    kept: Indices


class Widened(NamedTuple):
    """A program with a leading axis on all outputs, and that axis's size for each input."""

    program: "Program"
    leading: tuple[int | None, ...]


class Program:
    """An immutable flat torch computation. Equal derivations of one program are one object.

    A program refers to its parent and never to its children, so it is freed without the cycle
    collector's help once JAX and XLA let go of it.
    """

    # The inputs that it is linear in by construction.
    linear_inputs: Indices = ()
    # The inputs that only save work: leaving them out changes no value and no derivative.
    cache_inputs: Indices = ()
    # The axes that it can be sharded along, outermost first.
    axes: tuple[Axis, ...] = ()

    def __init__(
        self, source: Source, label: str, inputs: Sequence[Spec], outputs: Sequence[Spec]
    ) -> None:
        self.source = source
        self.label = label
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self._graphs: dict[str, Graph | str] = {}
        self._children: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def __repr__(self) -> str:
        return self.label

    def __call__(self, guard: Guard, tensors: Tensors) -> Tensors:
        """Runs the user's Python, on tensors that it is free to overwrite.

        Being callable also makes JAX's caches hold a program weakly.
        """
        raise NotImplementedError

    @property
    def root(self) -> "Call":
        raise NotImplementedError

    def describe_output(self, position: int) -> str:
        return f"output {position} of {self.label}"

    def graph(self, device_type: str) -> Graph:
        """Traced once for each device type. Raises TracingError if the code does not trace."""
        if device_type not in self._graphs:
            try:
                self._graphs[device_type] = self._build_graph(device_type)
            except TracingError as error:
                self._graphs[device_type] = str(error)
                raise
        graph = self._graphs[device_type]
        if isinstance(graph, str):
            raise TracingError(graph)
        return graph

    def _build_graph(self, device_type: str) -> Graph:
        return tracing.record(self.source, device_type, self.inputs, self)

    def derive(self, kind: Callable[..., "Program"], *details: Hashable) -> Any:
        child = self._children.get((kind, details))
        if child is None:
            child = self._children.setdefault((kind, details), kind(self, *details))
        return child

    # Derivations. `wrt` and `linear` index inputs; `of` and `keep` index outputs.

    def check_differentiable(self) -> None:
        """Raises if it is not. Also finds out how far its derivatives can be trusted."""
        raise NotImplementedError

    def responsive(self, wrt: Indices) -> Indices:
        """The outputs that can have a tangent when these inputs do."""
        return tuple(i for i, spec in enumerate(self.outputs) if spec.is_inexact)

    def jvp(self, wrt: Indices, of: Indices) -> Derived:
        """Maps the tangents of `wrt` to those of `of`."""
        from jaxtorch_prim.programs.derivatives import Jvp

        return Derived(self.derive(Jvp, wrt, of), tuple(range(len(self.inputs))))

    def transpose(self, linear: Indices, of: Indices) -> Derived:
        """Maps the cotangents of `of` to those of `linear`, which it must be linear in."""
        from jaxtorch_prim.programs.derivatives import Transpose

        return Derived(self.derive(Transpose, linear, of), without(len(self.inputs), linear))

    def linearize(self, wrt: Indices, of: Indices) -> tuple["Program", Derived]:
        """A forward program, whose outputs past this one's are residuals, and the JVP.

        For the JVP's `kept`, the residuals count as further inputs of this program.
        """
        return self, self.jvp(wrt, of)

    def select(self, keep: Indices) -> "Program":
        """Computes only these outputs."""
        return self if len(keep) == len(self.outputs) else self.derive(Select, keep)

    def vmap(self, batched: Indices, size: int) -> "Program":
        """Maps over a new leading axis of these inputs."""
        from jaxtorch_prim.programs.vmap import Vmap

        return self.derive(Vmap, batched, size, (), self.unaffected_caches(batched))

    def unaffected_caches(self, batched: Indices) -> Indices:
        """The outputs that are residuals and depend on none of these inputs."""
        return ()

    def widen(self, batched: Indices, size: int, others: int) -> Widened | None:
        """Hands the user's code the mapped axis itself, with size `others` where there is none.

        None where that cannot be right: for mapped weights, random numbers and state.
        """
        return None

    def shard(self, sizes: Indices) -> "Program":
        """For so many rows of each of `axes`. It may leave out an axis that has one row."""
        return self

    def in_blocks(self, count: int) -> "Program | None":
        """With a data-parallel batch as `count` blocks, on a mapped axis that is last in `axes`.

        Each block has a key and residuals of its own. None if there is no such batch.
        """
        return None


class Child(Program):
    """A program derived from another."""

    def __init__(
        self, parent: Program, label: str, inputs: Sequence[Spec], outputs: Sequence[Spec]
    ) -> None:
        super().__init__(parent.source, label, inputs, outputs)
        self.parent = parent

    @property
    def root(self) -> "Call":
        return self.parent.root

    def check_differentiable(self) -> None:
        self.parent.check_differentiable()


class Select(Child):
    """Some of a program's outputs."""

    def __init__(self, parent: Program, keep: Indices) -> None:
        super().__init__(parent, parent.label, parent.inputs, pick(parent.outputs, keep))
        self.keep = keep
        self.linear_inputs, self.cache_inputs = parent.linear_inputs, parent.cache_inputs
        self.axes = tuple(axis.selected(keep) for axis in parent.axes)

    def __call__(self, guard: Guard, tensors: Tensors) -> Tensors:
        return pick(self.parent(guard, tensors), self.keep)

    def _build_graph(self, device_type: str) -> Graph:
        graph = self.parent.graph(device_type)
        return pruned(graph, pick(graph.outputs, self.keep))

    def describe_output(self, position: int) -> str:
        return self.parent.describe_output(self.keep[position])

    def responsive(self, wrt: Indices) -> Indices:
        return positions(self.keep, self.parent.responsive(wrt))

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

    def unaffected_caches(self, batched: Indices) -> Indices:
        return positions(self.keep, self.parent.unaffected_caches(batched))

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
    dropped = set(indices)
    return tuple(i for i in range(count) if i not in dropped)
