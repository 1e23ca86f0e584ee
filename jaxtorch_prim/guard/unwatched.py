"""The guard for code that has run under watch once, and now runs at PyTorch's own speed."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.utils.hooks import RemovableHandle

from jaxtorch_prim._compat.torch_draws import (
    can_handle_draws,
    start_handling_draws,
    stop_handling_draws,
)
from jaxtorch_prim._compat.torch_modes import DispatchMode, call_from_mode
from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim._compat.torch_tensors import backward_id
from jaxtorch_prim.guard.facts import Facts
from jaxtorch_prim.guard.operator_guard import BackwardReport, OperatorGuard, Tensors
from jaxtorch_prim.guard.recurrent import PlainCudnn
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.operators import operator


class Loan(Protocol):
    """A private copy of the module, which serves one call at a time."""

    # The memory that it keeps, and that a later call will overwrite or read.
    storages: set[int]
    # About how many bytes it keeps between calls.
    size: int
    # Its copies of the guard's `differentiated` weights.
    leaves: dict[str, torch.Tensor]

    def give_back(self) -> None: ...


def may_run_unwatched(facts: Facts) -> bool:
    return can_handle_draws() and not (
        facts.needs_watching
        or facts.steers_generator
        or facts.writes_buffers
        or facts.has_control_flow_operators
    )


class Unwatched(OperatorGuard):
    """Sees random operators alone. Whoever finds that it has missed something calls `give_up`."""

    def __init__(
        self, device: torch.device, facts: Facts, borrows_inputs: bool, watched: BackwardReport
    ) -> None:
        """`watched` is what the backward passes of the earlier, watched calls did."""
        super().__init__(device, facts)
        self._watched = watched
        self.borrows_inputs = borrows_inputs
        # The borrowed weights whose copies must require gradients.
        self.differentiated: frozenset[str] = frozenset()
        self.loan: Loan | None = None

    def begin_call(self, key: torch.Tensor | None) -> None:
        if self.loan is not None:
            self.end_loan()
        self._key, self._hook_count = key, RemovableHandle.next_id
        self.draws.restart()

    def protect(self, tensor: torch.Tensor, error: Callable[[], Exception]) -> None:
        """The copy of the module looks for writes when the call ends."""

    def note_python_in_backward(self, functions: set[str]) -> None:
        """Only Python that a watched call has checked may run unwatched."""
        super().note_python_in_backward(functions)
        parts = self.backward.python_parts
        if not parts <= self._watched.python_parts:
            raise self.give_up()
        report, watched = self.backward, self._watched
        report.needs_check |= watched.needs_check or bool(parts)
        report.epsilon, report.largest_bytes = watched.epsilon, watched.largest_bytes

    @contextlib.contextmanager
    def watching_imports(self, nodes: Sequence[Any]) -> Iterator[None]:
        """Reports values that come from outside torch into these custom nodes, or into a hook."""
        with contextlib.ExitStack() as stack:
            spotter = _ImportSpotter(self.backward)
            if self.facts.leaves_torch and self.has_hooks:
                stack.enter_context(spotter)
            elif self.facts.leaves_torch:
                for node in nodes:
                    # After an error, autograd's engine restores the thread's modes itself.
                    stack.enter_context(node.register_prehook(spotter.start))
                    stack.enter_context(node.register_hook(spotter.end))
            yield

    def end_loan(self) -> None:
        loan, self.loan = self.loan, None
        if loan is not None:
            loan.give_back()

    def give_up(self) -> Exception:
        """Returns the error to raise so that the call starts again, watched."""
        return self.discover(needs_watching=True)

    def run(self, program: Callable[[OperatorGuard, Tensors], Tensors], inputs: Tensors) -> Tensors:
        start_handling_draws(self._maybe_draw)
        try:
            if self.facts.has_cudnn_layers:
                with PlainCudnn():
                    return program(self, inputs)
            return program(self, inputs)
        finally:
            stop_handling_draws()
            stop, self._stop = self._stop, None
            if stop is not None:
                raise stop

    def _maybe_draw(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if not operator(op).draws(args, kwargs):
            return op(*args, **kwargs)
        draw = functools.partial(self._draw, in_backward=backward_id() != self._outer_backward)
        if not Draw(op, 0).may_replace_kernel:
            return draw(op, args, kwargs)
        # Our own code takes the place of torch's kernel, so autograd has to see the call first.
        with _BelowAutograd(draw):
            return op(*args, **kwargs)


class _ImportSpotter(DispatchMode):
    def __init__(self, report: BackwardReport) -> None:
        super().__init__()
        self._report = report

    def start(self, *gradients: Any) -> None:
        self.__enter__()

    def end(self, *gradients: Any) -> None:
        self.__exit__()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.lift_fresh.default:
            self._report.imported_values |= args[0].is_floating_point() or args[0].is_complex()
        return call_from_mode(op, args, kwargs or {})


class _BelowAutograd(DispatchMode):
    def __init__(self, draw: Callable[..., Any]) -> None:
        super().__init__()
        self._draw = draw

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The code's own `torch.vmap` may have put another random operator in its place.
        is_draw = operator(op).draws(args, kwargs or {})
        return (self._draw if is_draw else call_from_mode)(op, args, kwargs or {})
