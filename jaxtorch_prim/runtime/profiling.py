"""What a `jax.profiler` trace shows of a call. None of it runs in a call unless it is asked for."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch
from jax.extend.mlir import ir

from jaxtorch_prim._compat.torch_modes import Observer, call_from_mode
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir.trees import leaves
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.runtime.handler import native

Run = Callable[..., Tensors]

_lock = threading.RLock()
_all_runs: "weakref.WeakValueDictionary[int, Runs]" = weakref.WeakValueDictionary()
_open_scopes = 0


def named_after(program: Program) -> ir.Location:
    """Custom calls made in this scope are called `torch_mlp_vjp` for the program `vjp(mlp)`.

    XLA names an instruction after its location, and already records each one that it runs.
    """
    return ir.Location.name("torch_" + "_".join(reversed(program.label.rstrip(")").split("("))))


@contextlib.contextmanager
def profile_operators() -> Iterator[None]:
    """Makes a `jax.profiler` trace show the ATen operators inside each call, on every thread.

    ```python
    with jax.profiler.trace("trace"), profile_operators():
        make_primitive(torch.sin)(jnp.ones(3)).block_until_ready()
    ```

    Wait for results inside the block, since calls are asynchronous. It compiles nothing again, but
    slows each operator a little. It cannot see inside code that Inductor or XLA has compiled. On a
    GPU an event covers only the launch.
    """
    _count_scope(+1)
    try:
        yield
    finally:
        _count_scope(-1)


def _count_scope(change: int) -> None:
    global _open_scopes
    with _lock:
        _open_scopes += change
        # A trace nests events only within one thread.
        native.pause_workers(_open_scopes > 0)
        for runs in list(_all_runs.values()):
            runs.follow_switch()


class Runs(dict[int, Run]):
    """A program's runnable form for each device index, built on first use.

    The switch replaces the entries, so that a call has no flag to read.
    """

    def __init__(self, build: Callable[[int], Run]) -> None:
        self._build = build
        self._plain: dict[int, Run] = {}
        with _lock:
            _all_runs[id(self)] = self

    def __missing__(self, index: int) -> Run:
        run = self._build(index)
        with _lock:
            self._plain.setdefault(index, run)
            self.follow_switch()
            return self[index]

    def follow_switch(self) -> None:
        for index, run in self._plain.items():
            self[index] = annotated(run)


def annotated(run: Run) -> Run:
    """Returns a function that shows its operators, if `profile_operators` is on now."""

    def annotating(*arguments: Any) -> Tensors:
        with _Annotator():
            return run(*arguments)

    return annotating if _open_scopes else run


class _Annotator(Observer):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A comma would end the value, in the profiler's encoding.
        shapes = " ".join(
            f"[{'x'.join(map(str, tensor.shape))}]"
            for tensor in leaves((args, kwargs), torch.Tensor)
            if not tensor.is_nested
        )
        with jax.profiler.TraceAnnotation(str(op), shapes=shapes):
            return call_from_mode(op, args, kwargs)
