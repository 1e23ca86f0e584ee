"""Finds the modules that code reaches without being given them by `make_primitive`."""

import contextlib
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

_DEPTH = 3


def captured_modules(roots: Iterable[Any], depth: int = _DEPTH) -> Iterator[nn.Module]:
    """Those among `roots`, and in the closures, globals and bound arguments of its functions."""
    for root in roots:
        if isinstance(root, nn.Module):
            yield root
        elif depth:
            yield from captured_modules(_held_by(root), depth - 1)


def _held_by(value: Any) -> Iterator[Any]:
    if type(value) is functools.partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif type(value) is types.MethodType:
        yield from (value.__func__, value.__self__)
    elif type(value) is types.FunctionType:
        yield from map(value.__globals__.get, value.__code__.co_names)
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # Not assigned yet.
                yield cell.cell_contents
    elif type(value) in (list, tuple, dict):
        items = value.values() if type(value) is dict else value
        # It may be a whole data set.
        yield from items if len(items) <= 1000 else ()
