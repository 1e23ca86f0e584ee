"""`torch.autograd.grad`, with an error wherever it would silently lose part of a derivative."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_tensors import is_custom_node, storage_id
from jaxtorch_prim.autograd.fused_kernels import make_twice_differentiable
from jaxtorch_prim.errors import DerivativeError
from jaxtorch_prim.guard.facts import NO_FACTS, Discovery, Facts, storages_of_earlier_attempts
from jaxtorch_prim.guard.operator_guard import REENTRANT_CHECKPOINT, OperatorGuard, Tensors
from jaxtorch_prim.guard.unwatched import Unwatched
from jaxtorch_prim.tracing.recorder import Recorder

_NO_DERIVATIVE = "torch::autograd::NotImplemented"
_NEEDS_OPERATORS = (
    "Forward mode and higher derivatives need a backward that is written in differentiable torch "
    "operators."
)
_FIRST_ORDER_ONLY = f"jax.grad and jax.vjp work. {_NEEDS_OPERATORS}"


def tracked(guard: OperatorGuard, tensors: Tensors, wrt: Sequence[int]) -> list[torch.Tensor]:
    """The tensors, with those at `wrt` as leaves that require gradients."""
    tensors = list(tensors)
    for i in wrt:
        if not tensors[i].requires_grad:
            tensors[i] = tensors[i].detach().requires_grad_()
        guard.tracked.add(storage_id(tensors[i]))
    return tensors


def pull_back(
    guard: OperatorGuard,
    outputs: Tensors,
    leaves: Tensors,
    cotangents: Tensors,
    *,
    create_graph: bool = False,
    retain_graph: bool = False,
) -> list[torch.Tensor | None]:
    """Gradients in torch's convention. None for a leaf that no output depends on."""
    known = set(map(id, leaves))
    # A view that was taken under `no_grad` says that it requires a gradient, and has none.
    pairs = [
        (y, u) for y, u in zip(outputs, cotangents, strict=True) if y.grad_fn or id(y) in known
    ]
    if not pairs:
        return [None] * len(leaves)
    roots, seeds = zip(*pairs, strict=True)
    if isinstance(guard, Unwatched) and not guard.facts.has_unusual_tape:
        return _plain_gradients(guard, roots, leaves, seeds)
    nodes = list(autograd_nodes(roots))
    custom = [node for node in nodes if is_custom_node(node)]
    if any(node.name() == "CheckpointFunctionBackward" for node in custom):
        raise DerivativeError(REENTRANT_CHECKPOINT)
    hooks = []
    if create_graph:
        hooks += [_refuse_if_opaque(guard, node) for node in custom]
        hooks += filter(None, (make_twice_differentiable(guard, node) for node in nodes))
    # A Function may reach leaves through a backward pass of its own, as reversible layers do.
    # Asking for every leaf makes all such Functions run; they leave their part in `.grad`.
    found = (node.variable for node in nodes if custom and hasattr(node, "variable"))
    others = [leaf for leaf in found if id(leaf) not in known and leaf.requires_grad]
    for leaf in leaves:
        leaf.requires_grad_().grad = None
    try:
        gradients = torch.autograd.grad(
            roots,
            [*leaves, *others],
            seeds,
            retain_graph=retain_graph or create_graph,
            create_graph=create_graph,
            allow_unused=True,
        )
    except RuntimeError as error:
        # A real kernel may have a derivative where its fake has none, so a recording only fails.
        if isinstance(guard, Recorder):
            raise
        if _NO_DERIVATIVE in (node.name() for node in nodes):
            raise DerivativeError(
                f"PyTorch has no derivative for a kernel here ({error}). If that is a backward "
                "kernel, only jax.grad and jax.vjp work. Otherwise write that part in other "
                "operators."
            ) from error
        # Autograd rejects an operator, such as one with `out=`, with a plain RuntimeError.
        if create_graph and custom and type(error) is RuntimeError:
            raise DerivativeError(
                f"A backward pass failed while autograd recorded it ({error}). {_NEEDS_OPERATORS}"
            ) from error
        raise
    finally:
        for hook in hooks:
            hook.remove()
    if not isinstance(guard, Recorder) and (custom or any(g is None for g in gradients)):
        guard.facts |= Facts(has_unusual_tape=True)
    return [
        _plus_side_gradient(g, leaf, create_graph)
        for g, leaf in zip(gradients, leaves, strict=False)
    ]


def _plain_gradients(
    guard: Unwatched, roots: Tensors, leaves: Tensors, seeds: Tensors
) -> list[torch.Tensor | None]:
    """Spares the walk over autograd's graph, which takes a third as long as small kernels do."""
    try:
        gradients = torch.autograd.grad(roots, leaves, seeds)
    except RuntimeError:
        raise guard.discover(has_unusual_tape=True) from None
    if any(leaf.grad is not None for leaf in leaves):
        raise guard.discover(has_unusual_tape=True)
    return [g if g.layout == torch.strided else g.to_dense() for g in gradients]


def _plus_side_gradient(
    gradient: torch.Tensor | None, leaf: torch.Tensor, create_graph: bool
) -> torch.Tensor | None:
    parts = [part for part in (gradient, leaf.grad) if part is not None]
    if leaf.grad is not None and create_graph:
        raise DerivativeError(
            f"A custom backward accumulates into .grad itself. {_FIRST_ORDER_ONLY}"
        )
    # Embeddings can give sparse gradients.
    parts = [part if part.layout == torch.strided else part.to_dense() for part in parts]
    return sum(parts[1:], parts[0]) if parts else None


def autograd_nodes(roots: Tensors) -> Iterator[Any]:
    pending: list[Any] = [root.grad_fn for root in roots]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += (parent for parent, _ in node.next_functions)


def _refuse_if_opaque(guard: OperatorGuard, node: Any) -> Any:
    name = node.name()

    def check(produced: Sequence[Any], received: Sequence[Any]) -> None:
        gradients = [gradient for gradient in produced if gradient is not None]
        was_connected = any(u is not None and u.requires_grad for u in received)
        lost = was_connected and gradients and not any(g.requires_grad for g in gradients)
        # `once_differentiable` hangs its error on a graph that leads nowhere, so it never fires.
        once = any(g.grad_fn and g.grad_fn.name().endswith("::Error") for g in gradients)
        if lost or once:
            raise guard.stop(
                DerivativeError(f"Autograd cannot see inside {name}. {_FIRST_ORDER_ONLY}")
            )

    return node.register_hook(check)


def check_backward_saw_everything(guard: OperatorGuard) -> None:
    """Raises if a backward pass that is about to be differentiated took values from outside."""
    report, known = guard.backward, storages_of_earlier_attempts()
    is_imported = guard.facts.leaves_torch and report.imported_values
    # Memory that a second attempt uses again was not made by the call, and so holds a constant.
    if report.borrowed and not known and not is_imported:
        raise guard.stop(Discovery(NO_FACTS, frozenset(report.borrowed)))
    if is_imported or not report.borrowed <= known:
        raise DerivativeError(
            "A custom backward or a hook computes values outside torch, in NumPy for example, so "
            f"its own derivative is unknown. {_FIRST_ORDER_ONLY}"
        )


def check_connected(
    guard: OperatorGuard, gradients: Sequence[torch.Tensor | None], cut: bool
) -> None:
    """Refuses to call a derivative zero when the code more likely lost autograd's graph."""
    if any(gradient is not None for gradient in gradients):
        return
    if isinstance(guard, Unwatched):
        raise guard.give_up()
    if cut:
        raise DerivativeError(
            "The result is not connected to the inputs: the code calls torch.autograd.grad "
            "without create_graph=True. Set it, or use jax.lax.stop_gradient if zero is meant."
        )
    if guard.facts.leaves_torch:
        raise DerivativeError(
            "The result is not connected to the inputs: the code leaves torch, for NumPy or an "
            "extension. Give that part a torch.autograd.Function, or use jax.lax.stop_gradient "
            "if zero is meant."
        )
    if guard.has_read_number:
        raise DerivativeError(
            "The result is not connected to the inputs: the code turns a tensor into a Python "
            "number, as .item() does. Keep it a tensor, or use jax.lax.stop_gradient if zero is "
            "meant."
        )
    if guard.has_used_no_grad:
        warnings.warn(
            "The derivative is zero, because the torch code computes its result under no_grad. If "
            "that is meant, put jax.lax.stop_gradient on its inputs.",
            stacklevel=1,
        )
