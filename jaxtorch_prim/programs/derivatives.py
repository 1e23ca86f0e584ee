"""Derivatives of a program, all defined by PyTorch's reverse mode on the user's own Python.

A traced graph has lost custom backwards, hooks and `no_grad`, and torch's forward mode ignores
them. So a JVP is the transpose of the VJP, which is itself a VJP.
"""

import contextlib
from collections.abc import Sequence

import torch

from jaxtorch_prim.autograd import own_jvp
from jaxtorch_prim.autograd.linear_maps import ForwardMap, LinearMap, ReverseMap
from jaxtorch_prim.autograd.linearity import probes, require_adjoint
from jaxtorch_prim.autograd.pullback import tracked
from jaxtorch_prim.errors import DerivativeError, StaleTraceError
from jaxtorch_prim.guard.facts import Facts
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.passes.comparing import same_function
from jaxtorch_prim.programs.program import Child, Derived, Indices, Program, Widened, pick, without
from jaxtorch_prim.tracing.recording import record
from jaxtorch_prim.tracing.trace import Trace
from jaxtorch_prim.tracing.trial import Values, candidates, run_trial


class DerivedByAutograd(Program):
    """A program whose derivatives come from running its Python under torch's autograd."""

    def jvp(self, wrt: Indices, of: Indices) -> Derived:
        return Derived(self.derive(Jvp, wrt, of), tuple(range(len(self.inputs))))

    def transpose(self, linear: Indices, of: Indices) -> Derived:
        return Derived(self.derive(Transpose, linear, of), without(len(self.inputs), linear))


def check_unchanged(call: Program, device_type: str, now: Graph, wrt: Indices) -> None:
    """Raises if `now`, the code's graph under autograd, is another function than `call`'s graph.

    A derivative runs the Python again. If a global or a helper object has changed meanwhile, it
    would be the derivative of something other than what the value's graph computes.
    """
    # A change to a tensor has an error of its own.
    if not call.origin.options.backend.runs_graphs or call.origin.versions.change():
        return
    then = call.trace(device_type)
    if same_function(then.require_graph(), now):
        return
    # Torch may pick other kernels for tensors that require gradients, so compare like with like.
    again = record(call, call.inputs, device_type, then.facts, then.assumptions).graph
    if again is None or not same_function(then.require_graph(), again):
        raise StaleTraceError(
            f"'{call.label}' computes something else now than when it was first traced, so its "
            "derivative would not belong to its value. It reads Python state that has changed: a "
            "global, a closure, a helper object, a random generator or one of torch's settings. "
            "Pass that as an argument, or call make_primitive again."
        )

    def without_fused_layers(guard: OperatorGuard, tensors: Tensors) -> Tensors:
        # A function mode turns off torch.nn's fused transformer layers, as a gradient does.
        with torch.overrides.BaseTorchFunctionMode():
            return call(guard, tensors)

    unfused = record(
        without_fused_layers, call.inputs, device_type, then.facts, then.assumptions
    ).graph
    if unfused is None or not same_function(unfused, now):
        check_ignores_requires_grad(call, device_type, wrt)


def has_one_graph(call: Program, device_type: str, wrt: Indices) -> bool:
    """Whether recordings show that the code ignores whether these inputs require gradients."""

    def under_autograd(guard: OperatorGuard, tensors: Tensors) -> Tensors:
        return call(guard, tracked(guard, tensors, wrt))

    then = call.trace(device_type)
    if then.graph is None:
        return False
    now = record(under_autograd, call.inputs, device_type, then.facts, then.assumptions).graph
    return now is not None and same_function(then.graph, now)


def check_ignores_requires_grad(call: Program, device_type: str, wrt: Indices) -> None:
    """Raises if the code's results in a trial change once these inputs require gradients."""

    def results(wrt: Indices, values: Values) -> Tensors:
        def run(guard: OperatorGuard, tensors: Tensors) -> Tensors:
            return [result.detach() for result in call(guard, tracked(guard, tensors, wrt))]

        return run_trial(run, call.inputs, device_type, values, call.trace().facts)[0]

    pairs = []
    # Made-up values come first: a real input may give zeros, which hide a difference.
    for values in (next(candidates(())), *candidates(call.examples())):
        with contextlib.suppress(Exception):  # The code rejects those values.
            pairs = list(zip(results((), values), results(wrt, values), strict=True))
            break
    for plain, under_autograd in pairs:
        # Loosely, since the two may come from other kernels.
        if Spec.of(plain).is_inexact and (plain - under_autograd).norm() > 0.05 * plain.norm():
            raise DerivativeError(
                f"'{call.label}' computes something else when its inputs require gradients, so "
                "its derivative would not belong to its value. Pass a flag as an argument, and "
                "branch on that in place of requires_grad."
            )


class Derivative(Child, DerivedByAutograd):
    """Takes the parent's inputs, then the vectors that it is linear in."""

    def __init__(
        self,
        parent: Program,
        wrt: Indices,
        of: Indices,
        vectors: Sequence[Spec],
        outputs: Sequence[Spec],
    ) -> None:
        label = f"{type(self).__name__.lower()}({parent.label})"
        super().__init__(parent, label, (*parent.inputs, *vectors), outputs)
        self.wrt, self.of = wrt, of
        self.primal_count = len(parent.inputs)
        self.linear_inputs = tuple(range(self.primal_count, len(self.inputs)))

    def facts(self) -> Facts:
        own = self._traces.get(self.origin.device_type)
        # Its own recording has run all that its parent's would.
        return own.facts if own and own.graph else self.parent.facts() | self.parent.trace().facts

    def _make_trace(self, device_type: str) -> Trace:
        root = self.root.trace(device_type)
        if root.graph is None:
            return root  # Spares the attempt, and gives the plainer reason.

        def run(recorder: OperatorGuard, tensors: Tensors) -> Tensors:
            return [*self(recorder, tensors), *(recorder.call_results or ())]

        trace = record(run, self.inputs, device_type, root.facts, root.assumptions)
        count = len(self.outputs)
        if graph := trace.graph:
            wrt = tuple(i for i in self.wrt if i < len(self.root.inputs))
            check_unchanged(self.root, device_type, pruned(graph, graph.outputs[count:]), wrt)
        return trace.rewritten(lambda graph: pruned(graph, graph.outputs[:count]))

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        nested = any(tensor.requires_grad for tensor in tensors)
        primals = tracked(guard, tensors[: self.primal_count], self.wrt)
        leaves, outputs = pick(primals, self.wrt), pick(self.parent(guard, primals), self.of)
        if self.parent is self.root:
            guard.note_hooks()
        return self.from_forward(guard, leaves, outputs, tensors[self.primal_count :], nested)

    def from_forward(
        self,
        guard: OperatorGuard,
        leaves: Tensors,
        outputs: Tensors,
        vectors: Tensors,
        nested: bool,
    ) -> Tensors:
        """Returns its results, given the inputs at `wrt` and the outputs at `of` of a forward pass.

        `nested` says that these results will be differentiated in turn.
        """
        with self.with_fallback(guard, outputs, nested):
            return self.at_point(guard, leaves, outputs, nested)(vectors, is_last=True)

    def at_point(
        self, guard: OperatorGuard, leaves: Tensors, outputs: Tensors, nested: bool
    ) -> LinearMap:
        """As `from_forward`, for any number of vectors."""
        raise NotImplementedError

    def with_fallback(
        self, guard: OperatorGuard, outputs: Tensors, nested: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Surrounds the use of `at_point`. If that fails, it may restart the run another way."""
        return contextlib.nullcontext()

    def _adjoint(self, vectors: Indices, outputs: Indices) -> Program:
        raise NotImplementedError

    def transpose(self, linear: Indices, of: Indices) -> Derived:
        if min(linear) < self.primal_count:
            return super().transpose(linear, of)
        vectors = tuple(i - self.primal_count for i in linear)
        return Derived(self._adjoint(vectors, of), tuple(range(self.primal_count)))

    def widen(self, batched: Indices, size: int, others: int) -> Widened | None:
        # Each row needs its own derivative, so it needs its own copy of `wrt`.
        mapped = {i for i in batched if i < self.primal_count}.union(self.wrt)
        wide = self.parent.widen(tuple(sorted(mapped)), size, others)
        if wide is None:
            return None
        program = wide.program.derive(type(self), self.wrt, self.of)
        return Widened(program, wide.leading + (size,) * len(self.linear_inputs))

    def shard(self, sizes: Indices) -> Program:
        return self.parent.shard(sizes).derive(type(self), self.wrt, self.of)


class Vjp(Derivative):
    """Maps cotangents of the outputs at `of` to those of the inputs at `wrt`."""

    def __init__(self, parent: Program, wrt: Indices, of: Indices) -> None:
        super().__init__(parent, wrt, of, pick(parent.outputs, of), pick(parent.inputs, wrt))
        self.axes = tuple(a.pulled_back(range(self.primal_count), of, wrt) for a in parent.axes)

    def at_point(
        self, guard: OperatorGuard, leaves: Tensors, outputs: Tensors, nested: bool
    ) -> LinearMap:
        return ReverseMap(guard, leaves, outputs, nested, self.parent is self.root)

    def _adjoint(self, vectors: Indices, outputs: Indices) -> Program:
        return self.parent.derive(Jvp, pick(self.wrt, outputs), pick(self.of, vectors))

    def select(self, keep: Indices) -> Program:
        return self.parent.derive(Vjp, pick(self.wrt, keep), self.of)


class Jvp(Derivative):
    """Maps tangents of the inputs at `wrt` to those of the outputs at `of`."""

    def __init__(self, parent: Program, wrt: Indices, of: Indices) -> None:
        super().__init__(parent, wrt, of, pick(parent.inputs, wrt), pick(parent.outputs, of))
        self.axes = tuple(
            axis.selected(of)._replace(inputs=axis.inputs + pick(axis.inputs, wrt))
            for axis in parent.axes
        )

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        is_nested = any(tensor.requires_grad for tensor in tensors)
        if not guard.facts.uses_own_jvp or is_nested or self.parent is not self.root:
            return super().__call__(guard, tensors)

        def run(inputs: Tensors) -> Tensors:
            return pick(self.parent(guard, inputs), self.of)

        primals, tangents = tensors[: self.primal_count], tensors[self.primal_count :]
        return own_jvp.in_forward_mode(guard, run, primals, self.wrt, tangents)

    def at_point(
        self, guard: OperatorGuard, leaves: Tensors, outputs: Tensors, nested: bool
    ) -> LinearMap:
        return ForwardMap(guard, leaves, outputs, nested, self.parent is self.root)

    def with_fallback(
        self, guard: OperatorGuard, outputs: Tensors, nested: bool
    ) -> contextlib.AbstractContextManager[None]:
        # A Function's `jvp` says nothing of higher derivatives.
        if nested or self.parent is not self.root:
            return contextlib.nullcontext()
        return own_jvp.falling_back_to_own_jvp(guard, outputs)

    def jvp(self, wrt: Indices, of: Indices) -> Derived:
        if min(wrt) < self.primal_count:
            return super().jvp(wrt, of)
        # It is its own derivative in the tangents, which JAX must see does not depend on them.
        inputs = pick(self.wrt, [i - self.primal_count for i in wrt])
        program = self.parent.derive(Jvp, inputs, pick(self.of, of))
        return Derived(program, tuple(range(self.primal_count)))

    def _adjoint(self, vectors: Indices, outputs: Indices) -> Program:
        return self.parent.derive(Vjp, pick(self.wrt, vectors), pick(self.of, outputs))

    def select(self, keep: Indices) -> Program:
        return self.parent.derive(Jvp, self.wrt, pick(self.of, keep))


class Transpose(Child, DerivedByAutograd):
    """The transpose of a program that the caller says is linear: its VJP at zero, checked."""

    def __init__(self, parent: Program, linear: Indices, of: Indices) -> None:
        self.linear, self.of = linear, of
        self.fixed = without(len(parent.inputs), linear)
        inputs = (*pick(parent.inputs, self.fixed), *pick(parent.outputs, of))
        super().__init__(parent, f"transpose({parent.label})", inputs, pick(parent.inputs, linear))
        self.vjp = parent.derive(Vjp, linear, of)
        self.axes = tuple(axis.pulled_back(self.fixed, of, linear) for axis in parent.axes)

    def facts(self) -> Facts:
        return self.vjp.facts()

    def shard(self, sizes: Indices) -> Program:
        return self.parent.shard(sizes).derive(Transpose, self.linear, self.of)

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        fixed, cotangents = tensors[: len(self.fixed)], tensors[len(self.fixed) :]

        def inputs_with(fixed: Tensors, linear: Tensors) -> list[torch.Tensor]:
            placed = dict(zip((*self.fixed, *self.linear), (*fixed, *linear), strict=True))
            return [placed[i] for i in range(len(placed))]

        def copies(originals: Tensors) -> Tensors:
            return [tensor.detach().clone() for tensor in originals]

        zeros = [
            cotangents[0].new_zeros(s.shape, dtype=getattr(torch, s.dtype)) for s in self.outputs
        ]
        point, conjugates = probes(zeros, "plain"), [u.conj() for u in copies(cotangents)]
        values = pick(self.parent(guard, inputs_with(copies(fixed), copies(point))), self.of)
        results = self.vjp(guard, [*inputs_with(fixed, zeros), *cotangents])
        require_adjoint(
            guard,
            (values, conjugates),
            (point, [result.conj() for result in results]),
            f"'{self.parent.label}' is not linear in the arguments that it is transposed in. Use "
            "jax.vjp to transpose its derivative.",
        )
        return results
