"""The root of every family of programs: the user's code at one signature."""

import contextlib
from collections.abc import Sequence
from typing import Protocol

from jaxtorch_prim.errors import (
    DerivativeError,
    InvalidTypeError,
    TracingError,
    UnsupportedCodeError,
)
from jaxtorch_prim.programs import residuals, tracing
from jaxtorch_prim.programs.axes import Axis, resized
from jaxtorch_prim.programs.batch import PROMISE, batch_axis
from jaxtorch_prim.programs.errors import Retry
from jaxtorch_prim.programs.graphs.graph import Graph
from jaxtorch_prim.programs.guard import Guard
from jaxtorch_prim.programs.mixing import mixing_operator
from jaxtorch_prim.programs.program import Derived, Indices, Program, Tensors, Widened
from jaxtorch_prim.programs.source import Source
from jaxtorch_prim.programs.spec import Spec
from jaxtorch_prim.programs.state import Buffer, without_derivative
from jaxtorch_prim.programs.vmap import Vmap


class Body(Protocol):
    """The user's code as a flat function. Its inputs are weights, maybe a key, and arguments."""

    weight_count: int
    has_key: bool
    # How many outputs, at the end, are new values of buffers.
    state_count: int
    state_names: tuple[str, ...]

    def __call__(self, guard: Guard, tensors: Tensors) -> Tensors: ...

    def describe_output(self, position: int) -> str: ...

    def fingerprint(self) -> str:
        """Text that is the same for the same code in any process."""


class Call(Program):
    # What data_parallel=True promises. None in a call that is derived from another.
    batch: Axis | None = None

    def __init__(
        self, source: Source, body: Body, inputs: Sequence[Spec], outputs: Sequence[Spec] | None
    ) -> None:
        """Finds the outputs' shapes and dtypes if none are given."""
        super().__init__(source, source.options.name, inputs, outputs or ())
        self.body = body
        self._outputs_known = outputs is not None
        self._responsive: dict[Indices, Indices] = {}
        if outputs is None:
            self.outputs = self._infer_outputs()
            self._outputs_known = True
        if source.options.data_parallel and type(self) is Call:
            self.batch = batch_axis(self)
            # What it draws would depend on the shards, which a backward pass may cut otherwise.
            if not body.has_key or source.options.has_side_effect:
                self.axes = (self.batch,)

    @property
    def root(self) -> "Call":
        return self

    @property
    def first_argument(self) -> int:
        return self.body.weight_count + self.body.has_key

    def describe_output(self, position: int) -> str:
        return self.body.describe_output(position)

    def __call__(self, guard: Guard, tensors: Tensors) -> Tensors:
        weights, arguments = tensors[: self.first_argument], tensors[self.first_argument :]
        has_leaves = any(tensor.requires_grad for tensor in arguments)
        # Leaves unless it writes to them, since `x.requires_grad = True` works on nothing else.
        if copies := self.source.writes_arguments:
            arguments = [t.clone() if t.requires_grad else t for t in arguments]
        try:
            results = self.body(guard, [*weights, *arguments])
        except RuntimeError as error:
            if copies or not has_leaves or "leaf Variable that requires grad" not in str(error):
                raise
            self.source.writes_arguments = True
            raise guard.stop(Retry()) from None
        if self._outputs_known:
            for position, result in enumerate(results):
                self._check_output(position, Spec.of(result))
        return results

    def _check_output(self, position: int, found: Spec) -> None:
        if found != self.outputs[position]:
            raise UnsupportedCodeError(
                f"{self.describe_output(position)} is {found}, but {self.outputs[position]} was "
                "expected. JAX needs shapes and dtypes that do not depend on values: pad or mask "
                "the result to a fixed size, or correct out_shapes."
            )

    def _infer_outputs(self) -> tuple[Spec, ...]:
        try:
            return tuple(map(Spec.of, self.graph(self.source.device_type).outputs))
        except TracingError as error:
            reason = error
        # First, so that an error of the code's own comes out as itself.
        results = tracing.try_out(self.source, self.inputs, self)
        if self.source.options.needs_graph:
            raise cannot_trace(self, reason) from reason.__cause__
        return tuple(map(Spec.of, results))

    def _build_graph(self, device_type: str) -> Graph:
        if self.source.options.has_side_effect:
            raise TracingError("it has side effects")
        return super()._build_graph(device_type)

    def check_differentiable(self) -> None:
        if self.source.options.has_side_effect:
            raise InvalidTypeError(
                f"'{self.label}' has side effects, so it is not differentiable. Pass its "
                "arguments through jax.lax.stop_gradient, or wrap the pure part on its own."
            )
        # The attempt finds out how far derivatives can be trusted.
        with contextlib.suppress(TracingError):
            self.graph(self.source.device_type)
        if self.source.impurity:
            raise DerivativeError(
                f"'{self.label}' cannot be differentiated: {self.source.impurity}, so the "
                "backward pass would see other numbers than the forward pass. Draw them with "
                "torch's random functions and pass rng=, or pass them in as an argument."
            )

    def responsive(self, wrt: Indices) -> Indices:
        inexact, body = super().responsive(wrt), self.body
        if not body.state_count:
            return inexact
        if wrt not in self._responsive:
            buffers = [
                Buffer(name, body.weight_count + i, len(self.outputs) + i)
                for i, name in enumerate(body.state_names, -body.state_count)
                if self.outputs[i].is_inexact
            ]
            constant = {buffer.output for buffer in without_derivative(self, wrt, buffers)}
            self._responsive[wrt] = tuple(i for i in inexact if i not in constant)
        return self._responsive[wrt]

    def linearize(self, wrt: Indices, of: Indices) -> tuple[Program, Derived]:
        return residuals.linearize(self, wrt, of) or super().linearize(wrt, of)

    def widen(self, batched: Indices, size: int, others: int) -> Widened | None:
        first = self.first_argument
        if self.body.has_key or self.body.state_count or min(batched, default=0) < first:
            return None
        mapped = set(batched)
        leading = tuple(
            None if i < first else size if i in mapped else others for i in range(len(self.inputs))
        )
        return Widened(self.derive(WideCall, leading, size), leading)

    def shard(self, sizes: Indices) -> Program:
        is_whole = sizes == tuple(axis.size for axis in self.axes)
        return self if is_whole else self.derive(ShardCall, self.axes, sizes)

    def in_blocks(self, count: int) -> Program | None:
        if (batch := self.batch) is None:
            return None
        block = self.derive(ShardCall, (batch,), (batch.size // count,))
        key = (self.body.weight_count,) if self.body.has_key else ()
        batched = key + tuple(i for i, dim in enumerate(batch.inputs) if dim is not None)
        state = tuple(i for i, dim in enumerate(batch.outputs) if dim is None)
        return block.derive(Vmap, batched, count, (), state)


class ShardCall(Call):
    """The same code on fewer rows, which it has promised to treat one by one."""

    def __init__(self, whole: Call, axes: tuple[Axis, ...], sizes: Indices) -> None:
        inputs, outputs = list(whole.inputs), list(whole.outputs)
        for axis, size in zip(axes, sizes, strict=True):
            inputs = resized(inputs, axis.inputs, size)
            outputs = resized(outputs, axis.outputs, size)
        super().__init__(whole.source, whole.body, inputs, outputs)
        self._whole = whole
        # Not if it has never been traced, which out_shapes may be there to prevent.
        if isinstance(traced := whole._graphs.get(self.source.device_type), Graph):
            batched = {i for axis in axes for i, dim in enumerate(axis.inputs) if dim is not None}
            self._check_promise(traced, batched)

    def _check_promise(self, whole: Graph, batched: set[int]) -> None:
        try:
            graph = self.graph(self.source.device_type)
        except TracingError as error:
            raise self._broken_promise(f"it fails ({error.__cause__ or error})") from error
        if node := mixing_operator(whole, graph, batched):
            raise self._broken_promise(
                f"its results would differ, as {node.op} mixes rows or counts them"
            )

    def _check_output(self, position: int, found: Spec) -> None:
        if found != self.outputs[position]:
            raise self._broken_promise(
                f"{self.describe_output(position)} is {found}, not {self.outputs[position]}"
            )

    def _broken_promise(self, fault: str) -> UnsupportedCodeError:
        options = self.source.options
        promise = f"vmap_method={options.vmap_method!r} hands the code a mapped axis"
        shard, whole = (
            ", ".join(map(str, call.inputs[self.first_argument :])) for call in (self, self._whole)
        )
        return UnsupportedCodeError(
            f"'{self.label}': {PROMISE if options.data_parallel else promise}, but on the shard "
            f"({shard}) of ({whole}) {fault}. Make the code work for any number of rows, each on "
            "its own, or drop the option. Inside jax.shard_map, the code may mix a shard's rows."
        )


class WideCall(Call):
    """The same code on arguments with a new leading axis, which it has promised to keep."""

    def __init__(self, narrow: Call, leading: tuple[int | None, ...], size: int) -> None:
        inputs = [
            spec if rows is None else spec.stacked(rows)
            for spec, rows in zip(narrow.inputs, leading, strict=True)
        ]
        outputs = [spec.stacked(size) for spec in narrow.outputs]
        super().__init__(narrow.source, narrow.body, inputs, outputs)
        mapped = tuple(0 if rows == size else None for rows in leading)
        widened = [i for i, rows in enumerate(leading) if rows is not None]
        self.axes = (
            Axis(size, mapped, (0,) * len(outputs)),
            *(axis.behind(widened, range(len(outputs))) for axis in narrow.axes),
        )

    def _check_output(self, position: int, found: Spec) -> None:
        if found != self.outputs[position]:
            raise UnsupportedCodeError(
                f"With vmap_method={self.source.options.vmap_method!r}, '{self.label}' must keep "
                f"the leading axis that its arguments gain. But {self.describe_output(position)} "
                f"is {found}, not {self.outputs[position]}. Use vmap_method='auto'."
            )


def cannot_trace(program: Program, reason: Exception) -> TracingError:
    return TracingError(
        f"backend={program.source.options.backend!r} cannot trace '{program.label}': {reason}. "
        "Use backend='auto' or backend='eager', which run the Python on every call."
    )
