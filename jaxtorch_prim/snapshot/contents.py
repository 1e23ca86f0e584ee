"""Compares what dicts, lists and sets hold with what they held, running no Python for each item."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any


class Contents:
    def __init__(self, containers: Sequence[Any]) -> None:
        self._empty = [container for container in containers if not container]
        self._filled = [container for container in containers if container]
        self._sizes = [*map(len, self._filled)]
        self._views = [x.values() if isinstance(x, dict) else x for x in self._filled]
        self._copies = [container.copy() for container in self._filled]
        self.accept_values()

    def accept_values(self) -> None:
        """Takes the present values as the ones to compare with. `restore` still gives the first."""
        self._values = [*itertools.chain.from_iterable(self._views)]

    def have_changed(self) -> bool:
        return (
            any(self._empty)
            or [*map(len, self._filled)] != self._sizes
            or any(map(operator.is_not, itertools.chain.from_iterable(self._views), self._values))
        )

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, first in zip(self._filled, self._copies, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(first)
