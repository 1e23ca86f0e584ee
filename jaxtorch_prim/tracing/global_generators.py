"""Notices that the code draws from NumPy's or Python's global generator, and puts those back.

Another thread may be drawing too. Its draws are not the code's, and must not be undone.
"""

import contextlib
import pickle
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxtorch_prim.ir.draws import GLOBAL_GENERATORS
from jaxtorch_prim.tracing.trace import Discovery, Facts

IMPURITY = "it draws from NumPy's or Python's global generator"
_PYTHON_GENERATOR = random.random.__self__  # type: ignore[attr-defined]


@contextlib.contextmanager
def global_generators_kept(facts: Facts, impurities: list[str]) -> Iterator[None]:
    """Adds to `impurities` if the code draws. May raise Discovery, to find out who did."""
    before, is_alone = facts.generator_states or states(), threading.active_count() == 1
    own_draws: list[object] = []
    try:
        with _noting_draws(own_draws) if facts.generator_states else contextlib.nullcontext():
            yield
    finally:
        if not facts.generator_states and states() != before:
            if not is_alone and isinstance(sys.exception(), Exception | None):
                raise Discovery(Facts(generator_states=before))
            own_draws += [None] if is_alone else []
        if own_draws:
            impurities.append(IMPURITY)
            restore(before)


def states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def restore(saved: bytes) -> None:
    python_state, numpy_state = pickle.loads(saved)
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def seed(key_words: list[int]) -> None:
    random.seed(repr(key_words))
    np.random.seed(random.getrandbits(32))


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Puts both generators back afterwards."""
    with GLOBAL_GENERATORS:
        saved = states()
        try:
            yield
        finally:
            restore(saved)


@contextlib.contextmanager
def _noting_draws(draws: list[object]) -> Iterator[None]:
    """Adds an item for each draw on this thread. It slows all of the thread's Python."""

    def note_call(frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and getattr(function, "__self__", None) is _PYTHON_GENERATOR:
            draws.append(function)

    profiler, generator = sys.getprofile(), np.random.get_bit_generator()
    np.random.set_bit_generator(_NotingBitGenerator(generator, draws))  # type: ignore[arg-type]
    draws.clear()  # NumPy may have taken the lock to install it.
    sys.setprofile(note_call)
    try:
        yield
    finally:
        sys.setprofile(profiler)
        count = len(draws)
        np.random.set_bit_generator(generator)
        del draws[count:]


class _NotingBitGenerator:
    """The same stream of numbers. NumPy takes its `lock` for each draw, which shows the thread."""

    def __init__(self, real: Any, draws: list[object]) -> None:
        vars(self).update(real=real, draws=draws, thread=threading.get_ident())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)

    def __getattr__(self, name: str) -> Any:
        return self if name == "lock" else getattr(self.real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.real, name, value)

    def __enter__(self) -> None:
        if threading.get_ident() == self.thread:
            self.draws.append(self.real)
        self.real.lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self.real.lock.release()
