"""A derivative at one point: a linear map, which serves many vectors from one forward pass."""

from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim.autograd import pullback
from jaxtorch_prim.autograd.linearity import are_adjoint, is_combination, probes, require_adjoint
from jaxtorch_prim.autograd.pullback import Pullback, tracked
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.guard.unwatched import Unwatched

_NOT_LINEAR = (
    "A custom backward or a hook is not a linear function that autograd can follow (it clips or "
    "detaches gradients, or builds a sparse tensor, for example), so there is no forward-mode "
    "derivative that agrees with it. jax.grad and jax.vjp work."
)


class LinearMap:
    """The derivative of `outputs` in `leaves`, which autograd's tape connects."""

    # Tensors with the shapes and dtypes of the vectors that it takes.
    domain: Tensors

    def __init__(
        self, guard: OperatorGuard, leaves: Tensors, outputs: Tensors, nested: bool, is_first: bool
    ) -> None:
        """`nested` says that its results will be differentiated in turn.

        `is_first` says that the outputs are the user's own results, and no derivatives.
        """
        self.guard, self.leaves, self.outputs, self.nested = guard, leaves, outputs, nested
        self.backward = Pullback(guard, outputs, leaves)
        self._is_first, self._was_cut = is_first, guard.backward.cut_graph

    def __call__(self, vectors: Tensors, *, is_last: bool) -> Tensors:
        """Unless `is_last`, the tape is kept for other vectors."""
        raise NotImplementedError

    def rows(self, vectors: Tensors) -> Tensors | None:
        """Maps a batch of vectors in one pass. Returns None if a check of the results fails.

        Some of torch's batching rules are wrong, and a hook may act on a batch as on one vector.
        """
        raise NotImplementedError

    def matches_one_pass(self, vectors: Tensors, results: Tensors) -> bool:
        """Whether these rows agree with a plain pass on a combination of them."""

        def one_pass(combined: Tensors) -> Tensors:
            return self(combined, is_last=False)

        return is_combination(self.guard, one_pass, vectors, results)

    def _check_gradients(self, gradients: Sequence[torch.Tensor | None]) -> None:
        # Further up, a derivative that is constant is common and right.
        if self._is_first:
            pullback.check_connected(self.guard, gradients, self._was_cut)
        if self.nested:
            pullback.check_backward_saw_everything(self.guard)


class ReverseMap(LinearMap):
    """Maps cotangents of the outputs to those of the leaves."""

    @property
    def domain(self) -> Tensors:  # type: ignore[override]
        return self.outputs

    def __call__(self, vectors: Tensors, *, is_last: bool) -> Tensors:
        # JAX transposes where torch takes the adjoint: they differ by a conjugate on each side.
        cotangents = [tensor.conj() for tensor in vectors]
        if self.nested:
            # So that a backward which autograd cannot see through shows itself.
            cotangents = tracked(self.guard, cotangents, range(len(cotangents)))
        gradients = self.backward(cotangents, create_graph=self.nested, retain_graph=not is_last)
        self._check_gradients(gradients)
        return [gradient.conj() for gradient in or_zeros(gradients, self.leaves)]

    def rows(self, vectors: Tensors) -> Tensors | None:
        gradients = self.backward.rows([tensor.conj().clone() for tensor in vectors])
        results = [gradient.conj() for gradient in gradients]
        return results if self.matches_one_pass(vectors, results) else None


class ForwardMap(LinearMap):
    """Maps tangents of the leaves to those of the outputs, as the transpose of reverse mode."""

    def __init__(
        self, guard: OperatorGuard, leaves: Tensors, outputs: Tensors, nested: bool, is_first: bool
    ) -> None:
        super().__init__(guard, leaves, outputs, nested, is_first)
        self.domain = leaves
        # The VJP is linear in these. They are not zeros, since some formulas take their logarithm.
        dummies = [probe.requires_grad_() for probe in probes(outputs, "tiny")]
        found = self.backward(dummies, create_graph=True)
        self._check_gradients(found)
        gradients = or_zeros(found, leaves)
        self._transposed = Pullback(guard, gradients, dummies, is_transposed=True)
        self._is_custom = guard.backward.needs_check
        # Some cotangents and their gradients, against which any result can be checked.
        self._known_pair: tuple[Tensors, Tensors] = dummies, gradients
        if self._is_custom:
            self._known_pair = pulled_probes(self.backward)

    def __call__(self, vectors: Tensors, *, is_last: bool) -> Tensors:
        pushed = self._transposed(vectors, create_graph=self.nested, retain_graph=not is_last)
        results = or_zeros(pushed, self.outputs)
        if self._is_custom:
            cotangents, gradients = self._known_pair
            require_adjoint(self.guard, (results, cotangents), (vectors, gradients), _NOT_LINEAR)
        return results

    def rows(self, vectors: Tensors) -> Tensors | None:
        results = self._transposed.rows([tensor.clone() for tensor in vectors])
        cotangents, gradients = self._known_pair
        if not are_adjoint(self.guard, (results, cotangents), (vectors, gradients), 1).all():
            return None
        # That check costs no pass. This one is finer, and a watched call has the time for it.
        is_right = isinstance(self.guard, Unwatched) or self.matches_one_pass(vectors, results)
        return results if is_right else None


class MatrixMap:
    """A real Jacobian that is written out. `rows` has, for each leaf, one gradient per output."""

    def __init__(self, rows: Tensors, outputs: Tensors) -> None:
        self._blocks = [block.flatten(1) if block.ndim > 1 else block[:, None] for block in rows]
        self._outputs = outputs

    def __call__(self, tangents: Tensors) -> Tensors:
        """Maps a batch of tangents."""
        count, outputs = len(tangents[0]), self._outputs
        flat: Any = 0
        for block, tangent in zip(self._blocks, tangents, strict=True):
            dtype = torch.promote_types(block.dtype, torch.float32)
            flat = flat + tangent.reshape(count, block.shape[1]).to(dtype) @ block.T.to(dtype)
        return [
            part.to(y.dtype) for part, y in zip(split_like(flat, outputs), outputs, strict=True)
        ]


def split_like(flat: torch.Tensor, like: Tensors) -> Tensors:
    """Cuts each row of a matrix into tensors of these shapes."""
    parts = flat.split([tensor.numel() for tensor in like], 1)
    return [part.reshape(len(flat), *x.shape) for part, x in zip(parts, like, strict=True)]


def pulled_probes(backward: Pullback) -> tuple[Tensors, Tensors]:
    """Returns cotangents that are large enough to run into any clipping, and their gradients."""
    cotangents = probes(backward.outputs, "huge")
    return cotangents, or_zeros(backward(cotangents, retain_graph=True), backward.leaves)


def or_zeros(tensors: Sequence[torch.Tensor | None], like: Tensors) -> list[torch.Tensor]:
    return [torch.zeros_like(x) if t is None else t for t, x in zip(tensors, like, strict=True)]
