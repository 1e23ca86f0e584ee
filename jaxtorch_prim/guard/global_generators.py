"""Notices that the code draws from NumPy's or Python's global generator, and puts those back."""

import contextlib
import pickle
import random
import threading
import types
from collections.abc import Iterator, Sequence

import numpy as np

from jaxtorch_prim.ir.draws import GLOBAL_GENERATORS
from jaxtorch_prim.objects.kinds import GLOBAL_GENERATOR_OBJECTS
from jaxtorch_prim.objects.walk import Walk

IMPURITY = "it draws from NumPy's or Python's global generator"


@contextlib.contextmanager
def kept(impurities: list[str], walks: Sequence[Walk], *, is_ahead: bool = True) -> Iterator[None]:
    """Adds to `impurities` if the code draws. `walks` show, by the end, what it can reach.

    Another thread may be drawing too, and its draws must not be undone. So while there are other
    threads, the code is taken to have drawn only if a generator is within its reach. A run
    that is not ahead of time is beside the user's own thread, and so undoes nothing.
    """
    before = states()
    try:
        yield
    finally:
        is_alone = is_ahead and threading.active_count() == 1
        if states() != before and (is_alone or any(map(_leads_to_a_generator, walks))):
            impurities.append(IMPURITY)
            if is_ahead:
                restore(before)


def _leads_to_a_generator(walk: Walk) -> bool:
    """Whether the code holds one, a method of one or its Python module, or imports that module."""
    targets = {id(target) for target in (*GLOBAL_GENERATOR_OBJECTS, random, np.random)}
    for node in walk.nodes.values():
        for child in node.children.values():
            owner = child.__self__ if type(child) is types.BuiltinMethodType else child
            if id(owner) in targets:
                return True
    return "random" in walk.names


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
