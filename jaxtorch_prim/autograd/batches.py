"""Applies one linear map to many vectors: in batched passes, or else in a loop over its tape."""

import contextlib
from collections.abc import Iterator

import torch

from jaxtorch_prim.autograd.linear_maps import LinearMap, MatrixMap, ReverseMap, split_like
from jaxtorch_prim.autograd.linearity import are_close, probes
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.guard.facts import Discovery
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.guard.unwatched import Unwatched

# A batched pass takes so few rows that its largest tensor has about this size.
MOST_BYTES = 32 << 20
# With fewer rows, a loop is as quick as a batched pass and its check.
_FEWEST_ROWS = 3
# With more outputs, the product with a Jacobian may cost more than the pass that it spares.
_MOST_OUTPUTS = 256


def in_batches(linear: LinearMap, vectors: Tensors) -> Iterator[tuple[slice, Tensors]]:
    """Yields ranges of rows, with their results. Call `check_repeatable` first."""
    guard, count = linear.guard, len(vectors[0])
    if _loops(guard, count):
        for row in range(count):
            with same_draws(guard):
                results = linear([vector[row].clone() for vector in vectors], is_last=False)
            yield slice(row, row + 1), [result[None] for result in results]
        return
    if not isinstance(guard, Unwatched) and not guard.backward.largest_bytes:
        with same_draws(guard):  # Only to have the guard measure a pass.
            linear([vector[0].clone() for vector in vectors], is_last=False)
    largest = guard.backward.largest_bytes
    step = max(MOST_BYTES // max(largest, 1), _FEWEST_ROWS)
    for start in range(0, count, step):
        part, batch = slice(start, start + step), None
        # The loop raises it again if the code is at fault, and not the batching.
        with _ignoring_failure(), same_draws(guard):
            batch = linear.rows([vector[part] for vector in vectors])
        if batch is None:
            raise guard.discover_instead(defeats_torch_vmap=True)
        guard.backward.largest_bytes = largest
        yield part, batch


def written_out(reverse: ReverseMap, direction_count: int) -> MatrixMap | None:
    """Returns the Jacobian, or None if forward mode suits so many directions better."""
    guard, leaves, outputs = reverse.guard, reverse.leaves, reverse.outputs
    count = sum(output.numel() for output in outputs)
    is_complex = any(tensor.is_complex() for tensor in (*leaves, *outputs))
    if is_complex or not 0 < count <= min(direction_count, _MOST_OUTPUTS):
        return None
    check_repeatable(reverse)
    parts = split_like(torch.eye(count, device=guard.device), outputs)
    basis = [part.to(output.dtype) for part, output in zip(parts, outputs, strict=True)]
    batches = [results for _, results in in_batches(reverse, basis)]
    rows = [torch.cat(blocks) for blocks in zip(*batches, strict=True)]
    # One infinite slope would make every product NaN.
    is_finite = torch.stack([block.isfinite().all() for block in rows]).all()
    if not is_finite or guard.backward.has_batch_norm:
        return None
    # Only a linear backward pass has a Jacobian. A batched pass has been checked for that.
    if _loops(guard, count):
        with same_draws(guard):
            if not reverse.matches_one_pass(basis, rows):
                return None
    return MatrixMap(rows, outputs)


def _loops(guard: OperatorGuard, count: int) -> bool:
    return count < _FEWEST_ROWS or guard.facts.defeats_torch_vmap


def check_repeatable(linear: LinearMap) -> None:
    """Starts again, with a forward pass for each row, if a backward pass changes its own tape.

    Reversible layers overwrite what they have saved, and an implicit layer's hook removes itself.
    """
    guard = linear.guard
    linear.backward.expect_several_passes()
    if isinstance(guard, Unwatched) or not guard.backward.python_parts:
        return
    passes = []
    with _ignoring_failure():
        for _ in range(2):
            with same_draws(guard):
                results = linear(probes(linear.domain, "plain"), is_last=False)
            passes.append([result.detach().clone() for result in results])
    if len(passes) < 2 or not are_close(guard, passes[1], passes[0], passes[0]):
        raise guard.discover_instead(has_single_use_tape=True)


@contextlib.contextmanager
def _ignoring_failure() -> Iterator[None]:
    try:
        yield
    except (UnsupportedCodeError, Discovery):
        raise
    except Exception:
        pass


@contextlib.contextmanager
def same_draws(guard: OperatorGuard) -> Iterator[None]:
    """Has the next backward pass draw what this one does, as another call with that key would."""
    state = torch.get_rng_state() if guard.draws.marked else None
    yield
    if state is not None:
        torch.set_rng_state(state)
