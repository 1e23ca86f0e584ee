"""Lets a recording compute for real all that does not depend on its inputs.

Code that fills a cache on first use often does so in ways that have no fake kernel: with a Sobol
engine, a generator of its own, NumPy or a sparse matrix. Here small weights and captured tensors
count as literals, so that such code runs, and the graph checks that they keep their values. An
input is always fake, so no constant can depend on one.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim._compat.torch_tensors import holds_own_memory, sparse_values, storage_id
from jaxtorch_prim.errors import TracingError, UnsupportedCodeError
from jaxtorch_prim.guard.operator_guard import CAPTURED_WRITE, Tensors
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.layouts import restrided
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.sizes import span, symbols_in
from jaxtorch_prim.ir.trees import leaves, map_leaves
from jaxtorch_prim.tracing import sites, value_reads
from jaxtorch_prim.tracing.quirks.sparse import is_sparse
from jaxtorch_prim.tracing.trace import Trace
from jaxtorch_prim.tracing.traced_tensors import NOT_STRIDED, TracedTensor

# Of dense tensors in all. Each call compares them, so larger ones stay constants of the graph.
MOST_BYTES = 8 << 20
NOT_FOLDED: Any = object()


def may_help(trace: Trace) -> bool:
    """Whether code that has failed to trace fills a cache, or uses a sparse tensor."""
    return trace.graph is None and (bool(trace.changed) or trace.obstacle == NOT_STRIDED)


class Folder:
    """The part of a recorder that acts on `Facts.folds_constants`."""

    def __init__(self) -> None:
        # By a captured tensor's id: that tensor, and the copy that stands for it.
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._copied_storages: set[int] = set()
        self._bytes = 0
        # By storage, where it was allocated.
        self._origins: dict[int, Hashable] = {}

    def run(
        self, recorder: Any, op: OpOverload, args: Any, kwargs: Any, compute: Callable[..., Any]
    ) -> Any:
        """Returns `compute(op, args, kwargs)`, or `NOT_FOLDED` if the call has to be recorded."""
        tensors = leaves((args, kwargs), torch.Tensor)
        if any(isinstance(t, TracedTensor) for t in tensors) or symbols_in((args, kwargs)):
            return NOT_FOLDED
        origin = sites.site(), op
        written = operator(op).written(args, kwargs)
        if origin in recorder.facts.written_literals:
            return NOT_FOLDED
        if not all(self._may_copy(t) for t in tensors if not _is_literal(recorder, t)):
            return NOT_FOLDED
        self._check_writes(recorder, written)
        args, kwargs = map_leaves(lambda t: self.literal(recorder, t), (args, kwargs), torch.Tensor)
        result = compute(op, args, kwargs)
        read = {storage_id(_memory(t)) for t in leaves((args, kwargs), torch.Tensor)}
        for tensor in map(_memory, leaves(result, torch.Tensor)):
            if storage_id(tensor) not in read:
                recorder.adopt([tensor])
                self._origins[storage_id(tensor)] = origin
                if op in table.UNINITIALISED:  # So that each recording gives the same graph.
                    tensor.zero_()
        return result

    def literal(self, recorder: Any, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a real tensor as it is, or the checked copy of one that is captured."""
        if _is_literal(recorder, tensor):
            return tensor
        if id(tensor) not in self._copies:
            with no_dispatch_modes():
                copy = _copy_of(tensor)
            recorder.captured[id(tensor)] = tensor
            recorder.adopt([_memory(copy)])
            value_reads.pin(recorder, recorder.as_fake(_memory(tensor)), _memory(copy))
            self._copies[id(tensor)] = tensor, copy
            self._copied_storages.add(storage_id(_memory(copy)))
            self._bytes += 0 if is_sparse(tensor) else tensor.nbytes
        return self._copies[id(tensor)][1]

    def cannot_write(self, recorder: Any, written: Tensors) -> Exception:
        """Returns the error for a recorded write to real tensors. The next attempt fakes those."""
        real = [tensor for tensor in written if not isinstance(tensor, TracedTensor)]
        self._check_writes(recorder, real)
        origins = {self._origins.get(storage_id(tensor)) for tensor in real}
        if None in origins or origins <= recorder.facts.written_literals:
            return recorder.stop(TracingError("it changes a tensor that it did not create"))
        return recorder.discover(written_literals=frozenset(origins))

    def _may_copy(self, tensor: torch.Tensor) -> bool:
        if id(tensor) in self._copies or is_sparse(tensor):
            return True
        is_plain = holds_own_memory(tensor) and not (tensor.is_nested or tensor.is_quantized)
        return is_plain and self._bytes + _span(tensor) * tensor.element_size() <= MOST_BYTES

    def _check_writes(self, recorder: Any, written: Tensors) -> None:
        """The guard takes a view of a copy for the code's own."""
        for tensor in written:
            is_copy = storage_id(_memory(tensor)) in self._copied_storages
            if is_copy or not _is_literal(recorder, tensor):
                raise recorder.stop(UnsupportedCodeError(CAPTURED_WRITE))


def _is_literal(recorder: Any, tensor: torch.Tensor) -> bool:
    return recorder.owns(_memory(tensor))


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    return sparse_values(tensor) if is_sparse(tensor) else tensor


def _span(tensor: torch.Tensor) -> int:
    return span(tensor.shape, tensor.stride(), 0)


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, which decide what the code's `contiguous` and `view` do."""
    tensor = tensor.detach()
    return tensor.clone() if is_sparse(tensor) else restrided(tensor.clone(), tensor.stride())
