"""Makes `torch.cond`, and torch's `while_loop` and `scan`, into JAX's own, for `backend="xla"`.

Each becomes a JAX function inside the code. Its branches or body are calls of a primitive, so their
derivatives still come from autograd.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch.overrides import TorchFunctionMode

from jaxtorch_prim._compat.jax_internals import forbid_jax
from jaxtorch_prim._compat.torch_tensors import FakeTensor
from jaxtorch_prim.errors import MissingKeyError, TracingError, UnsupportedCodeError
from jaxtorch_prim.guard.control_flow import in_python
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.ir.trees import leaves, map_leaves, with_leaves
from jaxtorch_prim.jax_in_torch.autograd import JaxCall, apply
from jaxtorch_prim.jax_in_torch.flat_function import FlatFunction
from jaxtorch_prim.jax_in_torch.nesting import jax_allowed
from jaxtorch_prim.objects.copying import Copy, private_state, with_referrers
from jaxtorch_prim.objects.walk import Walk
from jaxtorch_prim.primitive.binding import rebind
from jaxtorch_prim.primitive.definition import Definition
from jaxtorch_prim.programs.call import Call
from jaxtorch_prim.programs.origin import CallLayout, Options, Origin
from jaxtorch_prim.programs.tensor_versions import TensorVersions
from jaxtorch_prim.tracing.recorder import Recorder


def staged_control_flow(guard: OperatorGuard, options: Options) -> Any:
    """Returns the context in which to run the code."""
    is_wanted = options.backend.is_inlined and guard.facts.has_control_flow_operators
    return _Staging(guard, options) if is_wanted else contextlib.nullcontext()


class _Staging(TorchFunctionMode):
    def __init__(self, guard: OperatorGuard, options: Options) -> None:
        super().__init__()
        self._guard, self._options = guard, options

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (plain := in_python(func)) is None or not isinstance(self._guard, Recorder):
            return func(*args, **(kwargs or {}))
        stage = {"cond": self._cond, "while_loop": self._while_loop, "scan": self._scan}
        with self, contextlib.suppress(_Unrolls):
            return stage[func.name()](*args)
        with self:
            return plain(*args)

    def _body(self, function: Callable[..., Any], arguments: Any) -> "_Body":
        return _Body(function, arguments, self._options, self._guard.device.type)

    def _cond(self, predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
        if not isinstance(predicate, FakeTensor):
            raise _Unrolls
        first, second = (self._body(branch, operands) for branch in (if_true, if_false))
        if first.outputs != second.outputs:
            found = " and ".join(f"({', '.join(map(str, b.outputs))})" for b in (first, second))
            raise UnsupportedCodeError(f"torch.cond's branches return {found}. Make them agree.")

        def run(flag: Any, given: Any, ours: Any, theirs: Any) -> Any:
            branches = (
                functools.partial(first, given, ours),
                functools.partial(second, given, theirs),
            )
            return lax.cond(flag[0].reshape(()) != 0, *branches)

        given = _tensors(operands)
        return first.rebuilt(_in_jax(run, [predicate], given, first.captured, second.captured))

    def _while_loop(self, goes_on: Any, step: Any, state: Any, fixed: Any) -> Any:
        # A loop that counts to a constant is unrolled, which lets it be differentiated.
        while not isinstance(flag := goes_on(*state, *fixed), FakeTensor):
            if not flag:
                return tuple(state)
            state = step(*state, *fixed)
        device = self._guard.device
        start = [x if torch.is_tensor(x) else torch.tensor(x, device=device) for x in state]
        test, body = (self._body(function, (*start, *fixed)) for function in (goes_on, step))
        groups = start, _tensors(fixed), test.captured, body.captured

        def run(state: Any, fixed: Any, tested: Any, captured: Any) -> Any:
            return _differentiable_loop(
                lambda state, rest: test([*state, *rest[0]], rest[1])[0].reshape(()) != 0,
                lambda state, rest: body([*state, *rest[0]], rest[2]),
                state,
                (fixed, tested, captured),
            )

        return tuple(_in_jax(run, *groups))

    def _scan(self, step: Any, state: Any, inputs: Any, fixed: Any) -> Any:
        try:
            body = self._body(step, (*state, *(x[0] for x in inputs), *fixed))
        except UnsupportedCodeError:
            raise _Unrolls from None

        def run(state: Any, inputs: Any, fixed: Any, captured: Any) -> Any:
            def advance(state: Any, row: Any) -> Any:
                results = body([*state, *row, *fixed], captured)
                return results[: len(state)], results[len(state) :]

            state, stacked = lax.scan(advance, state, inputs)
            return [*state, *stacked]

        return body.rebuilt(_in_jax(run, state, inputs, _tensors(fixed), body.captured))


def _differentiable_loop(goes_on: Any, step: Any, start: list[Any], rest: Any) -> Any:
    """`lax.while_loop` has no reverse mode, since no array can hold an unknown number of states.

    This one computes each state again from the start, so n steps cost n * n / 2 going back.
    """

    def forward(start: Any, rest: Any) -> Any:
        count, last = lax.while_loop(
            lambda x: goes_on(x[1], rest), lambda x: (x[0] + 1, step(x[1], rest)), (0, start)
        )
        return last, (count, start, rest)

    def backward(saved: Any, cotangents: Any) -> Any:
        count, start, rest = saved

        def pull(done: Any, carry: Any) -> Any:
            state = lax.fori_loop(done + 1, count, lambda _, x: step(x, rest), start)
            earlier, more = jax.vjp(step, state, rest)[1](carry[0])
            return earlier, jax.tree.map(_added, carry[1], more)

        # Zeros in the dtypes of cotangents, which an integer's is not.
        zeros = jax.vjp(lambda _: (), rest)[1](())[0]
        return lax.fori_loop(0, count, pull, (cotangents, zeros))

    loop = jax.custom_vjp(lambda start, rest: forward(start, rest)[0])
    loop.defvjp(forward, backward)
    return loop(start, rest)


def _added(total: Any, more: Any) -> Any:
    return total if total.dtype == jax.dtypes.float0 else total + more


class _Unrolls(Exception):
    """The operator runs as plain Python after all."""


def _tensors(tree: Any) -> list[torch.Tensor]:
    return list(leaves(tree, torch.Tensor))


def _in_jax(function: Callable[..., Any], *groups: Tensors) -> Tensors:
    """Calls it on a list of arrays for each group, with int64 and float64 as they are."""
    sizes = [*map(len, groups)]

    def flat(_: Any, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return function(*([next(remaining) for _ in range(size)] for size in sizes))

    return apply(JaxCall(FlatFunction(flat), (), x64=True), _tensors(groups))


class _Body:
    """A branch or a loop's body, as a JAX function. What it closes over becomes operands."""

    def __init__(self, function: Any, arguments: Any, options: Options, device_type: str) -> None:
        options = dataclasses.replace(options, vmap_method="auto", data_parallel=False)
        given = _tensors(arguments)
        # As it is now, since a derivative is traced after the code has gone on.
        closure = Walk({"function": function}, follows_code=False)
        self.captured = list(closure.values(FakeTensor))
        self._code = _BodyCode(closure, function, self.captured, arguments, options)
        origin = Origin(options, CallLayout(), device_type, TensorVersions())
        try:
            with jax_allowed():
                inputs = [*map(Spec.of, (*given, *self.captured))]
                self._program = Call(origin, self._code, inputs, None)
        except (MissingKeyError, TracingError) as error:
            fault = "draws random numbers" if type(error) is MissingKeyError else "does not trace"
            raise UnsupportedCodeError(
                f"A branch or body of torch's control flow {fault}, so backend='xla' cannot stage "
                "it. Move that part outside it, or use backend='auto'."
            ) from error
        self.outputs = self._program.outputs
        self._definition = Definition(options)

    def __call__(self, given: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        operands = [*map(jnp.asarray, (*given, *captured))]
        return rebind(self._definition.primitive, self._program, operands)

    def rebuilt(self, tensors: Tensors) -> Any:
        return with_leaves(self._code.result, tensors, Spec)


class _BodyCode:
    """Runs a copy of the function, with its last operands in place of the `captured` tensors."""

    def __init__(
        self, closure: Walk, function: Any, captured: Tensors, arguments: Any, options: Options
    ) -> None:
        self._function, self._captured, self._options = function, captured, options
        holders = (x for tensor in captured for x in closure.nodes[id(tensor)].referrers)
        self._copied = with_referrers(closure, [*private_state(closure), *holders])
        self._arguments = map_leaves(Spec.of, arguments, torch.Tensor)
        self.result: Any = None

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        guard.begin_call(None)
        for tensor in tensors:
            guard.protect(tensor, _writes_to_operand)
        count = len(tensors) - len(self._captured)
        replaced = dict(zip(map(id, self._captured), tensors[count:], strict=True))
        function = Copy(self._copied, replaced).of(self._function)
        with forbid_jax(), staged_control_flow(guard, self._options):
            result = function(*with_leaves(self._arguments, tensors[:count], Spec))
        self.result = map_leaves(Spec.of, result, torch.Tensor)
        return _tensors(result)

    def describe_output(self, position: int) -> str:
        return f"result {position} of a branch or body"

    def fingerprint(self) -> str:
        return "control flow"

    def captured_tensors(self) -> Tensors:
        return ()

    def examples(self) -> Sequence[Any]:
        return ()

    def has_example_arguments(self) -> bool:
        return False

    def advice_on_trial(self) -> str:
        return "This was raised in a branch or body that ran on made-up values, to find its shapes."

    def advice_on_result(self) -> str:
        return "Pad or mask it to a fixed size."


def _writes_to_operand() -> Exception:
    return UnsupportedCodeError(
        "A branch or body of torch's control flow writes to a tensor from outside it. Clone that "
        "tensor, and return the new value."
    )
