"""Runs a FlatFunction as one node of torch's autograd graph."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import torch

from jaxtorch_prim._compat.exchange import hidden_from_dynamo
from jaxtorch_prim.exchange.arrays import arrays_to_torch, replaced, tensors_to_jax
from jaxtorch_prim.jax_in_torch.flat_function import Arrays, FlatFunction, Positions
from jaxtorch_prim.jax_in_torch.nesting import call_within, run_ahead_of_time

Tensors = tuple[torch.Tensor, ...]


@dataclasses.dataclass(frozen=True)
class JaxCall:
    """What a call needs beside its tensors."""

    function: FlatFunction
    constants: Sequence[Any]
    # JAX's setting is per thread, and backward may run on another thread or outside its block.
    x64: bool
    # The user's function, if `function` refers to one weakly.
    owner: Any = None
    # For error messages. Derived functions have none.
    names: Sequence[str] = ()

    def derived(self, function: FlatFunction) -> "JaxCall":
        return JaxCall(function, self.constants, self.x64, self.owner)


@dataclasses.dataclass
class _Tape:
    """One node's residuals. Only a cache: without them, backward starts from the inputs."""

    wrt: Positions
    linear: Any = None
    specs: tuple[jax.ShapeDtypeStruct, ...] = ()

    def clear(self) -> None:
        self.linear = None


class _Shortcut(NamedTuple):
    """Computes a backward call's results from residuals and its last operands, the cotangents."""

    run: Callable[[Arrays], Arrays]
    operands: int


@dataclasses.dataclass(frozen=True)
class _Node:
    """Opaque to `torch.func`, which would rebuild the containers among a Function's arguments."""

    call: JaxCall
    tape: _Tape
    shortcut: _Shortcut | None


def apply(
    call: JaxCall, tensors: Sequence[torch.Tensor], shortcut: _Shortcut | None = None
) -> Tensors:
    """The results of `call` on `tensors`, differentiable and batchable by torch."""
    recording = torch.is_grad_enabled()
    tape = _Tape(tuple(i for i, t in enumerate(tensors) if recording and t.requires_grad))
    token = None
    if tape.wrt:
        # Residuals may share memory with the inputs, which the caller is free to overwrite.
        tensors = [t.clone(memory_format=torch.contiguous_format) for t in tensors]
        # Saved with the inputs, so that the residuals go when autograd frees its saved tensors,
        # and not only when the last result dies.
        token = torch.empty(0, device="cpu")
        weakref.finalize(token, tape.clear).atexit = False
    return JaxFunction.apply(_Node(call, tape, shortcut), token, *tensors)


def _evaluate(node: _Node, tensors: Tensors) -> Tensors:
    call, tape = node.call, node.tape
    if node.shortcut:
        tensors = tensors[-node.shortcut.operands :]
    arrays = tensors_to_jax(tensors, call.names or ["An operand"] * len(tensors), copy=None)
    if node.shortcut:
        results = node.shortcut.run(arrays)
    elif tape.wrt:
        results, tape.linear = call.function.linearize(tape.wrt, call.constants, arrays)
        tape.specs = tuple(jax.ShapeDtypeStruct(arrays[i].shape, arrays[i].dtype) for i in tape.wrt)
    else:
        results = call.function.run(call.constants, arrays)
    # A compiled function gives each result a buffer of its own, which torch may then overwrite.
    # Importing the results also orders torch's later writes to the inputs after JAX's reads.
    copy = jax.config.jax_disable_jit  # type: ignore[attr-defined, unused-ignore]
    return tuple(arrays_to_torch(results, ["A result"] * len(results), copy=copy))


def _is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _present(values: Sequence[torch.Tensor | None]) -> tuple[Positions, list[torch.Tensor]]:
    positions = tuple(i for i, value in enumerate(values) if value is not None)
    return positions, [value for value in values if value is not None]


class JaxFunction(torch.autograd.Function):
    """Every rule applies this Function again, to a derived function, so the rules compose."""

    @staticmethod
    def forward(node: _Node, token: torch.Tensor | None, *tensors: torch.Tensor) -> Tensors:
        with jax.enable_x64(node.call.x64):
            if (run := run_ahead_of_time()) is not None:
                return call_within(run, node.call.function, node.call.constants, tensors)
            return _evaluate(node, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        node, token, *tensors = inputs
        # Not the node: its shortcut holds another node's residuals.
        ctx.call, ctx.tape = node.call, node.tape
        ctx.result_count = len(output)
        ctx.differentiable = tuple(i for i, t in enumerate(output) if _is_differentiable(t))
        ctx.mark_non_differentiable(*(t for t in output if not _is_differentiable(t)))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(token, *tensors)
        ctx.save_for_forward(token, *tensors)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, tape = ctx.call, ctx.tape
        _, *tensors = ctx.saved_tensors
        wrt = tuple(i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed)
        used, present = _present(cotangents)
        nothing = [None] * len(tensors)
        if not used:
            return None, None, *nothing

        shortcut = None
        if (linear := tape.linear) is not None and set(wrt) <= set(tape.wrt):
            wanted = tuple(map(tape.wrt.index, wrt))
            transpose = functools.partial(call.function.transpose, linear, tape.specs, wanted, used)
            shortcut = _Shortcut(transpose, len(used))
        gradients = apply(call.derived(call.function.vjp(wrt, used)), tensors + present, shortcut)
        return None, None, *replaced(nothing, wrt, gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call = ctx.call
        _, *tensors = ctx.saved_tensors
        wrt, present = _present(tangents[2:])
        results = apply(call.derived(call.function.jvp(wrt, ctx.differentiable)), tensors + present)
        return tuple(replaced([None] * ctx.result_count, ctx.differentiable, results))

    @staticmethod
    def vmap(
        info: Any,
        in_dims: tuple[int | None, ...],
        node: _Node,
        token: torch.Tensor | None,
        *tensors: torch.Tensor,
    ) -> tuple[Tensors, int]:
        batched = node.call.function.vmap(tuple(in_dims[2:]))
        return apply(dataclasses.replace(node.call, function=batched), tensors), 0
