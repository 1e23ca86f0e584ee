"""`torch.autograd.grad`, with an error wherever it would silently lose part of a derivative."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import quiet_vmap
from jaxtorch_prim._compat.torch_tensors import is_custom_node, is_generic_node, storage_id
from jaxtorch_prim.autograd.fused_kernels import lacks_second_derivative, make_twice_differentiable
from jaxtorch_prim.errors import DerivativeError
from jaxtorch_prim.guard.facts import NO_FACTS, Discovery, Facts, storages_of_earlier_attempts
from jaxtorch_prim.guard.operator_guard import REENTRANT_CHECKPOINT, OperatorGuard, Tensors
from jaxtorch_prim.guard.unwatched import Unwatched
from jaxtorch_prim.tracing.recorder import Recorder

_NO_DERIVATIVE = "torch::autograd::NotImplemented"
_NEEDS_OPERATORS = (
    "Forward mode and higher derivatives need a backward that is written in differentiable torch "
    "operators. For forward mode, a jvp method on the Function will do too."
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


class Pullback:
    """Backward passes from `outputs` to `leaves`. Their gradients are in torch's convention."""

    def __init__(
        self,
        guard: OperatorGuard,
        outputs: Tensors,
        leaves: Tensors,
        *,
        is_transposed: bool = False,
    ) -> None:
        """`is_transposed` says that the outputs are gradients, and the leaves their cotangents."""
        self._guard, self.outputs, self.leaves = guard, outputs, leaves
        self._is_transposed = is_transposed
        self._known = set(map(id, leaves))
        # A view that was taken under `no_grad` says that it requires a gradient, and has none.
        self._used = [i for i, y in enumerate(outputs) if y.grad_fn or id(y) in self._known]
        self._roots = [outputs[i] for i in self._used]

    @functools.cached_property
    def _nodes(self) -> list[Any]:
        return autograd_nodes(self._roots)

    @functools.cached_property
    def _custom(self) -> list[Any]:
        return _nodes_where(is_custom_node, self._nodes)

    @functools.cached_property
    def _sources(self) -> list[torch.Tensor]:
        """Returns the leaves, and the others that a pass has to ask for.

        A Function may reach leaves through a backward pass of its own, as reversible layers do.
        Autograd would skip it if the tape does not lead from it to one of ours. Asking for the
        leaves below it makes it run, and it leaves its part in `.grad`.
        """
        if not self._custom or self._is_transposed:
            return list(self.leaves)
        skipped = _nodes_below(_not_leading_to(self._known, self._custom))
        found = (node.variable for node in skipped if hasattr(node, "variable"))
        return [*self.leaves, *(leaf for leaf in found if leaf.requires_grad)]

    def expect_several_passes(self) -> None:
        """Python in a backward pass may bear neither that nor being differentiated."""
        self._guard.note_python_in_backward({node.name() for node in self._custom})

    def __call__(
        self, cotangents: Tensors, *, create_graph: bool = False, retain_graph: bool = False
    ) -> list[torch.Tensor | None]:
        """Returns None for a leaf that no output depends on."""
        guard, leaves = self._guard, self.leaves
        if not self._roots:
            return [None] * len(leaves)
        seeds = [cotangents[i] for i in self._used]
        if isinstance(guard, Unwatched) and not (guard.facts.has_unusual_tape or create_graph):
            return self._plain_gradients(seeds, retain_graph)
        self._prepare()
        try:
            with self._differentiable() if create_graph else contextlib.nullcontext():
                gradients = torch.autograd.grad(
                    self._roots,
                    self._sources,
                    seeds,
                    retain_graph=retain_graph or create_graph,
                    create_graph=create_graph,
                    allow_unused=True,
                )
        except RuntimeError as error:
            self._explain(error, create_graph)
            raise
        if not isinstance(guard, Recorder) and (self._custom or any(g is None for g in gradients)):
            guard.facts |= Facts(has_unusual_tape=True)
        return [
            _plus_side_gradient(g, leaf, create_graph)
            for g, leaf in zip(gradients, leaves, strict=False)
        ]

    def rows(self, cotangents: Tensors) -> Tensors:
        """Runs one pass for a batch of cotangents, and keeps the tape."""

        def one_row(*seeds: torch.Tensor) -> Tensors:
            gradients = torch.autograd.grad(
                self._roots, self._sources, seeds, retain_graph=True, allow_unused=True
            )
            pairs = zip(gradients, self.leaves, strict=False)
            return [torch.zeros_like(leaf) if g is None else g for g, leaf in pairs]

        if not self._roots:
            return [leaf.new_zeros(len(cotangents[0]), *leaf.shape) for leaf in self.leaves]
        self._prepare()
        with quiet_vmap:
            gradients = torch.vmap(one_row)(*(cotangents[i] for i in self._used))
        if any(leaf.grad is not None for leaf in self.leaves):
            raise self._guard.discover(defeats_torch_vmap=True)
        return gradients

    def _prepare(self) -> None:
        if any(node.name() == "CheckpointFunctionBackward" for node in self._custom):
            raise DerivativeError(REENTRANT_CHECKPOINT)
        for leaf in self.leaves:
            leaf.requires_grad_().grad = None

    @contextlib.contextmanager
    def _differentiable(self) -> Iterator[None]:
        """Has hooks make sure that autograd can follow a pass."""
        guard = self._guard
        self.expect_several_passes()
        with contextlib.ExitStack() as hooks:
            if isinstance(guard, Unwatched):
                hooks.enter_context(guard.watching_imports(self._custom))
            for node in self._custom:
                hooks.enter_context(_refuse_if_opaque(guard, node))
            for node in _nodes_where(lacks_second_derivative, self._nodes):
                hooks.enter_context(make_twice_differentiable(guard, node))
            yield

    def _explain(self, error: RuntimeError, create_graph: bool) -> None:
        """Raises a plainer error, if there is one."""
        # A real kernel may have a derivative where its fake has none, so a recording only fails.
        if isinstance(self._guard, Recorder) or isinstance(error, DerivativeError):
            return
        if _NO_DERIVATIVE in (node.name() for node in self._nodes):
            raise DerivativeError(
                f"PyTorch has no derivative for a kernel here ({error}). If that is a backward "
                "kernel, only jax.grad and jax.vjp work. Otherwise write that part in other "
                "operators."
            ) from error
        # Autograd rejects an operator, such as one with `out=`, with a plain RuntimeError.
        if create_graph and self._custom and type(error) is RuntimeError:
            raise DerivativeError(
                f"A backward pass failed while autograd recorded it ({error}). {_NEEDS_OPERATORS}"
            ) from error

    def _plain_gradients(self, seeds: Tensors, retain_graph: bool) -> list[torch.Tensor | None]:
        """Spares the walk over the tape, which takes a third as long as small kernels do."""
        guard, leaves = self._guard, self.leaves
        try:
            gradients = torch.autograd.grad(self._roots, leaves, seeds, retain_graph=retain_graph)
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


def autograd_nodes(roots: Tensors) -> list[Any]:
    return _nodes_below(root.grad_fn for root in roots)


def _nodes_where(holds: Callable[[Any], bool], nodes: Sequence[Any]) -> list[Any]:
    """Asks once for each class of node. Only those that C++ extensions define share a class."""
    samples = {type(node): node for node in nodes}
    kinds = {kind for kind, node in samples.items() if is_generic_node(node) or holds(node)}
    return [node for node in nodes if type(node) in kinds and holds(node)]


def _not_leading_to(leaf_ids: set[int], nodes: Sequence[Any]) -> Iterator[Any]:
    """Yields the nodes from which the tape leads to none of these leaves."""
    leads: dict[Any, bool] = {None: False}
    for start in nodes:
        path = [start]
        while path:
            node = path[-1]
            sources = [source for source, _ in node.next_functions]
            if any(map(leads.get, sources)) or id(getattr(node, "variable", None)) in leaf_ids:
                leads.update(dict.fromkeys(path, True))
                break
            unknown = [source for source in sources if source not in leads]
            if unknown:
                path.append(unknown[0])
            else:
                leads[path.pop()] = False
        if not leads[start]:
            yield start


def _nodes_below(starts: Iterable[Any]) -> list[Any]:
    nodes = [node for node in dict.fromkeys(starts) if node is not None]
    seen = {None, *nodes}
    for node in nodes:
        for source, _ in node.next_functions:
            if source not in seen:
                seen.add(source)
                nodes.append(source)
    return nodes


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
    if not (guard.has_read_number or guard.facts.has_lost_gradient or isinstance(guard, Recorder)):
        raise guard.discover(has_lost_gradient=True)
    if guard.has_read_number:
        raise DerivativeError(
            "The result is not connected to the inputs: the code turns a tensor into a Python "
            "number, as .item() and .tolist() do. Keep it a tensor, or use jax.lax.stop_gradient "
            "if zero is meant."
        )
    if guard.has_used_no_grad:
        warnings.warn(
            "The derivative is zero, because the torch code computes its result under no_grad. If "
            "that is meant, put jax.lax.stop_gradient on its inputs.",
            stacklevel=1,
        )
