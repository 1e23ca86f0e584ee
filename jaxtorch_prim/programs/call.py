"""The root of every family of programs: the user's code at one signature."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import torch

from jaxtorch_prim._compat.torch_tensors import is_write_to_leaf
from jaxtorch_prim.autograd.tapes import Tapes
from jaxtorch_prim.errors import (
    DerivativeError,
    InvalidTypeError,
    UnsupportedCodeError,
)
from jaxtorch_prim.guard.facts import NO_FACTS, Facts
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.passes.comparing import graph_key
from jaxtorch_prim.passes.mixing import mixing_operator
from jaxtorch_prim.programs import residuals
from jaxtorch_prim.programs.agreement import differs_from_a_run
from jaxtorch_prim.programs.axes import Axis, resized
from jaxtorch_prim.programs.batch import PROMISE, batch_axis
from jaxtorch_prim.programs.derivatives import (
    DerivedByAutograd,
    check_ignores_requires_grad,
    has_one_graph,
)
from jaxtorch_prim.programs.joint import JointTrace
from jaxtorch_prim.programs.origin import Origin
from jaxtorch_prim.programs.program import Derived, Indices, Program, Widened
from jaxtorch_prim.programs.state import Buffer, check_still_constant, without_derivative
from jaxtorch_prim.programs.vmap import Vmap
from jaxtorch_prim.tracing.quirks import folding
from jaxtorch_prim.tracing.recording import record
from jaxtorch_prim.tracing.trace import Assumptions, Trace
from jaxtorch_prim.tracing.trial import Example, Tried, raises_if_flipped, try_out

# Every error about a result of another shape or structure says this.
VARYING_RESULT = "a result whose shapes, dtypes and structure do not depend on values"

_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_TYPE = operator.attrgetter("shape", "dtype")


class UnseenChange(Exception):
    """A call's Python has changed something that no run ahead of time did.

    Outside the run, `check(program)` raises unless that is harmless. Then the call starts again.
    """

    def __init__(self, check: Callable[["Call"], None], program: "Call | None") -> None:
        self.check, self.program = check, program


class UserCode(Protocol):
    """The user's code as a function of flat tensors, in the order that `CallLayout` gives."""

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors: ...

    def describe_output(self, position: int) -> str: ...

    def fingerprint(self) -> str: ...

    def captured_tensors(self) -> Tensors: ...

    def examples(self) -> Sequence[Example]: ...

    def has_example_arguments(self) -> bool: ...

    def advice_on_trial(self) -> str:
        """Says what a trial runs on, and how to change that. Empty for the call's own values."""

    def advice_on_result(self) -> str:
        """Says what to do about a result of another shape than was expected."""


def check_output(code: UserCode, position: int, found: Spec, expected: Spec) -> None:
    if found != expected:
        raise UnsupportedCodeError(
            f"{code.describe_output(position)} is {found}, but {expected} was expected. JAX needs "
            f"{VARYING_RESULT}. {code.advice_on_result()}"
        )


class Call(DerivedByAutograd):
    """The user's code at one signature."""

    def __init__(
        self,
        origin: Origin,
        code: UserCode,
        inputs: Sequence[Spec],
        outputs: Sequence[Spec] | None,
        like: "Call | None" = None,
    ) -> None:
        """Finds the outputs' shapes and dtypes if none are given.

        `like` is a call of the same code at other shapes, whose facts and assumptions carry over.
        """
        super().__init__(origin, origin.options.name, inputs, outputs or ())
        options, self.code = origin.options, code
        has_fallback = options.backend.runs_graphs and not options.backend.needs_graph
        self._known = like.facts() if like else NO_FACTS
        self._assumptions = (
            like.assumptions() if like else Assumptions(has_fallback, options.backend.runs_graphs)
        )
        self._first_argument = origin.layout.first_argument
        # The shapes and dtypes of results that have passed the check.
        self._checked_types: Sequence[object] | None = None
        self.copied_inputs = tuple(range(origin.layout.weight_count))
        self._recorded_key: Hashable = None
        self._joint_traces: dict[Indices, JointTrace] = {}
        self._handovers: dict[Indices, residuals.Handover] = {}
        self._checked_inputs: set[Indices] = set()
        self._with_tangents: dict[Indices, Indices] = {}
        self._constant_buffers: dict[Indices, list[Buffer]] = {}
        # With out_shapes, the eager backend's value calls run no code ahead of time.
        checks_rows = options.data_parallel and not options.has_side_effect
        self.is_traced = outputs is None or options.backend.runs_graphs or checks_rows
        self._outputs_known = outputs is not None
        if outputs is None:
            trace = self.trace()
            if trace.graph is None and options.backend.needs_graph:
                raise self.cannot_trace(trace)
            self.outputs, self._outputs_known = trace.outputs or (), True
            is_guessed = not trace.graph or (
                has_fallback and (bool(trace.assumptions.answers) or trace.graph.is_varying)
            )
            self.has_guessed_shapes = is_guessed and any(spec.shape for spec in self.outputs)
        if not self.is_traced:
            origin.versions.add((), runs_python=True)
        if options.data_parallel and type(self) is Call:
            self.batch = batch_axis(self)
            # What it draws would depend on the shards, which a backward pass may cut otherwise.
            if not origin.layout.has_key or options.has_side_effect:
                self.axes = (self.batch,)

    @property
    def root(self) -> "Call":
        return self

    def fingerprint(self) -> str:
        return self.code.fingerprint()

    def examples(self) -> Sequence[Example]:
        return self.code.examples()

    def describe_output(self, position: int) -> str:
        return self.code.describe_output(position)

    def facts(self) -> Facts:
        if self.is_traced or self.origin.options.has_side_effect:
            return self.trace().facts
        # Nothing has shown that it leaves the generator alone.
        return self._known | Facts(steers_generator=self.origin.layout.has_key)

    def assumptions(self) -> Assumptions:
        trace = self.trace() if self.is_traced else None
        return trace.assumptions if trace and trace.graph else self._assumptions

    def _make_trace(self, device_type: str) -> Trace:
        if self.origin.options.has_side_effect:
            return Trace(None, "it has side effects")
        trace = self._recorded(device_type)
        # With out_shapes, the code never runs on made-up arguments.
        may_run = not self._outputs_known or self._has_example_arguments()
        if (
            may_run
            and trace.graph
            and trace.shows_symbols
            and differs_from_a_run(self, trace, device_type)
        ):
            self._assumptions = self._assumptions._replace(has_symbols=False)
            return self._recorded(device_type)
        return trace

    def _recorded(self, device_type: str) -> Trace:
        trace = record(self, self.inputs, device_type, self._known, self._assumptions)
        if trace.graph:
            return trace
        may_assume = trace.wants_answers and self.origin.options.backend.runs_graphs
        if self._outputs_known and not (may_assume and self._has_example_arguments()):
            return trace
        try:
            # Also where a graph is needed, so that an error of the code's own comes out as itself.
            note = self.code.advice_on_trial()
            tried = try_out(self, self.inputs, device_type, trace, note, self.examples())
        except Exception:
            if self._outputs_known:
                return trace
            raise
        trace = self._assuming(tried, device_type) if may_assume else tried.trace
        if self.origin.options.backend.runs_graphs and folding.may_help(trace):
            facts = dataclasses.replace(trace.facts, folds_constants=True, writes_literals=False)
            plain = dataclasses.replace(tried.trace, facts=facts)
            folded = self._assuming(tried._replace(trace=plain), device_type)
            return folded if folded.graph else trace
        return trace

    def records_the_same_graph(self) -> bool:
        """Records the code again. It is true too for a call that runs the Python every time."""
        if not self.is_traced or not self.origin.options.backend.runs_graphs:
            return True
        then = self.trace()
        if then.graph is None:
            return True
        try:
            now = record(self, self.inputs, self.origin.device_type, then.facts, then.assumptions)
        except UnsupportedCodeError:  # As for a result of another shape.
            return False
        if now.graph is None or not set(now.changed) <= set(then.changed):
            return False
        if now.gradient_stops != then.gradient_stops:
            return False
        self._recorded_key = self._recorded_key or graph_key(then.graph)
        return graph_key(now.graph) == self._recorded_key

    def _has_example_arguments(self) -> bool:
        return self.code.has_example_arguments()

    def _assuming(self, tried: Tried, device_type: str) -> Trace:
        """Records the code again, with the trial's answers where it reads a flag or an integer."""
        answers, plain = tried.answers, tried.trace
        if plain.facts.impurity:
            return plain
        example = None
        if self._assumptions.has_fallback:
            example = tried.values.tensors(self.inputs, torch.device(device_type))
        else:
            flags = (site for site, (answer,) in answers.items() if isinstance(answer, bool))
            checks = [
                s for s in flags if raises_if_flipped(self, self.inputs, device_type, tried, s)
            ]
            answers = {site: answers[site] for site in checks}
        assumptions = self._assumptions._replace(answers=answers)
        trace = record(self, self.inputs, device_type, plain.facts, assumptions, example)
        if trace.graph is None:
            facts = plain.facts | Facts(leaves_torch=trace.facts.leaves_torch)
            return dataclasses.replace(
                plain, obstacle=trace.obstacle, cause=trace.cause, facts=facts, wants_answers=False
            )
        changed = tuple(dict.fromkeys(plain.changed + trace.changed))
        return dataclasses.replace(trace, captured=plain.captured + trace.captured, changed=changed)

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        first, inputs = self._first_argument, tensors
        # Leaves unless it writes to them, since `x.requires_grad = True` works on nothing else.
        if copies := guard.facts.writes_arguments:
            inputs = [
                *tensors[:first],
                *(t.clone() if t.requires_grad else t for t in tensors[first:]),
            ]
        has_leaves = any(map(_REQUIRES_GRAD, tensors[first:]))
        try:
            results = self.code(guard, inputs)
        except UnseenChange as unseen:
            unseen.program = self
            raise
        except RuntimeError as error:
            if copies or not has_leaves or not is_write_to_leaf(error):
                raise
            raise guard.discover(writes_arguments=True) from None
        if self._outputs_known and (types := [*map(_TYPE, results)]) != self._checked_types:
            for position, result in enumerate(results):
                self._check_output(position, Spec.of(result))
            self._checked_types = types
        if self._constant_buffers and guard.tracked:
            check_still_constant(guard, self._constant_buffers, tensors, results)
        if guard.call_results is None:
            guard.call_results = results
        return results

    def _check_output(self, position: int, found: Spec) -> None:
        check_output(self.code, position, found, self.outputs[position])

    def check_differentiable(self) -> None:
        if self.origin.options.has_side_effect:
            raise InvalidTypeError(
                f"'{self.label}' has side effects, so it is not differentiable. Pass its "
                "arguments through jax.lax.stop_gradient, or wrap the pure part on its own."
            )
        if impurity := self.trace().facts.impurity:
            raise DerivativeError(
                f"'{self.label}' cannot be differentiated: {impurity}, so the "
                "backward pass would see other numbers than the forward pass. Draw them with "
                "torch's random functions and pass rng=, or pass them in as an argument."
            )

    def _joint_trace(self, wrt: Indices) -> JointTrace:
        if wrt not in self._joint_traces:
            self._joint_traces.setdefault(wrt, JointTrace(self, wrt))
        return self._joint_traces[wrt]

    def _check_eager_derivative(self, wrt: Indices) -> None:
        """A derivative that is traced makes this check by comparing graphs."""
        if wrt in self._checked_inputs or not self.is_traced:
            return
        trace = self.trace()
        runs_graph = trace.graph and self.origin.options.backend.runs_graphs
        device_type, has_run = self.origin.device_type, trace.outputs is not None
        if has_run and not runs_graph and not has_one_graph(self, device_type, wrt):
            check_ignores_requires_grad(self, device_type, wrt)
        self._checked_inputs.add(wrt)

    def outputs_with_tangents(self, wrt: Indices) -> Indices:
        self._check_eager_derivative(wrt)
        inexact, layout = super().outputs_with_tangents(wrt), self.origin.layout
        if not layout.buffer_names:
            return inexact
        if wrt not in self._with_tangents:
            buffers = [
                Buffer(name, layout.weight_count + i, len(self.outputs) + i)
                for i, name in enumerate(layout.buffer_names, -len(layout.buffer_names))
                if self.outputs[i].is_inexact
            ]
            joint, note = self._joint_trace(wrt), self.code.advice_on_trial()
            found = without_derivative(self, joint, buffers, note)
            self._constant_buffers[wrt], constant = found, {buffer.output for buffer in found}
            self._with_tangents[wrt] = tuple(i for i in inexact if i not in constant)
        return self._with_tangents[wrt]

    def linearize(self, wrt: Indices, of: Indices) -> tuple[Program, Derived]:
        options = self.origin.options
        # With these vmap methods, the code itself sees the batch axis and saves other tensors.
        sees_batch = options.vmap_method in ("expand_dims", "broadcast_all")
        handover = None if sees_batch else self._handover(wrt)
        return residuals.linearize(self, handover, of) if handover else super().linearize(wrt, of)

    def _handover(self, wrt: Indices) -> residuals.Handover | None:
        if wrt not in self._handovers:
            backend = self.origin.options.backend
            # XLA cannot hold a residual whose size depends on values.
            graph = self.trace().graph if backend.runs_graphs else None
            joint = self._joint_trace(wrt) if graph and not graph.is_varying else None
            if joint and joint.forward.graph and not joint.forward.graph.is_varying:
                tapes = Tapes() if joint.forward.may_fall_back else None
                self._handovers.setdefault(wrt, residuals.Handover(wrt, joint, tapes))
            elif not backend.needs_graph:
                self._handovers.setdefault(wrt, residuals.Handover(wrt, None, Tapes()))
        return self._handovers.get(wrt)

    def widen(self, batched: Indices, size: int, others: int) -> Widened | None:
        layout = self.origin.layout
        first = layout.first_argument
        if layout.has_key or layout.buffer_names or min(batched, default=0) < first:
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
        layout = self.origin.layout
        key = (layout.weight_count,) if layout.has_key else ()
        batched = key + tuple(i for i, dim in enumerate(batch.inputs) if dim is not None)
        state = tuple(i for i, dim in enumerate(batch.outputs) if dim is None)
        return block.derive(Vmap, batched, count, (), state)


class _ResizedCall(Call):
    """The same code on other shapes, which no example has."""

    def examples(self) -> Sequence[Example]:
        return ()

    def _has_example_arguments(self) -> bool:
        return False


class ShardCall(_ResizedCall):
    """The call for one shard of a batch, whose rows the code has promised to keep apart."""

    def __init__(self, whole: Call, axes: tuple[Axis, ...], sizes: Indices) -> None:
        inputs, outputs = list(whole.inputs), list(whole.outputs)
        for axis, size in zip(axes, sizes, strict=True):
            inputs = resized(inputs, axis.inputs, size)
            outputs = resized(outputs, axis.outputs, size)
        super().__init__(whole.origin, whole.code, inputs, outputs, whole)
        self._whole = whole
        # What the whole batch answered says nothing of one shard.
        traced = whole.trace().graph if whole.is_traced else None
        if traced and not (whole.assumptions().answers or traced.is_varying):
            batched = {i for axis in axes for i, dim in enumerate(axis.inputs) if dim is not None}
            self._check_promise(traced, batched)

    def _check_promise(self, whole: Graph, batched: set[int]) -> None:
        trace = self.trace()
        if trace.graph is None:
            raise self._broken_promise(f"it fails ({trace.cause or trace.obstacle})")
        if node := mixing_operator(whole, trace.graph, batched):
            raise self._broken_promise(
                f"its results would differ, as {node.op} mixes rows or counts them"
            )

    def _check_output(self, position: int, found: Spec) -> None:
        if found != self.outputs[position]:
            raise self._broken_promise(
                f"{self.describe_output(position)} is {found}, not {self.outputs[position]}"
            )

    def _broken_promise(self, fault: str) -> UnsupportedCodeError:
        options = self.origin.options
        promise = f"vmap_method={options.vmap_method!r} hands the code a mapped axis"
        shard, whole = (
            ", ".join(map(str, call.inputs[self.origin.layout.first_argument :]))
            for call in (self, self._whole)
        )
        return UnsupportedCodeError(
            f"'{self.label}': {PROMISE if options.data_parallel else promise}, but on the shard "
            f"({shard}) of ({whole}) {fault}. Make the code work for any number of rows, each on "
            "its own, or drop the option. Inside jax.shard_map, the code may mix a shard's rows."
        )


class WideCall(_ResizedCall):
    """The same code on arguments with a new leading axis, which it has promised to keep."""

    def __init__(self, narrow: Call, leading: tuple[int | None, ...], size: int) -> None:
        inputs = [
            spec if rows is None else spec.stacked(rows)
            for spec, rows in zip(narrow.inputs, leading, strict=True)
        ]
        outputs = [spec.stacked(size) for spec in narrow.outputs]
        super().__init__(narrow.origin, narrow.code, inputs, outputs, narrow)
        mapped = tuple(0 if rows == size else None for rows in leading)
        widened = [i for i, rows in enumerate(leading) if rows is not None]
        self.axes = (
            Axis(size, mapped, (0,) * len(outputs)),
            *(axis.with_leading_dim(widened, range(len(outputs))) for axis in narrow.axes),
        )

    def _check_output(self, position: int, found: Spec) -> None:
        if found != self.outputs[position]:
            raise UnsupportedCodeError(
                f"With vmap_method={self.origin.options.vmap_method!r}, '{self.label}' must keep "
                f"the leading axis that its arguments gain. But {self.describe_output(position)} "
                f"is {found}, not {self.outputs[position]}. Use vmap_method='auto'."
            )
