"""Runs one contender of a case in a process of its own.

Contenders that share a process also share its heap, and each adds an OpenMP team. With more teams
than one, torch's threads sleep between operators, which slows plain PyTorch too.
"""

import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import torch

from bench.case import Case, Check, Run

# The contender of this process, if it is such a one.
_run: list[Run] = []


class Apart:
    """Makes the case again in the new process, from the same seed."""

    def __init__(
        self, cases: Callable[[bool], Iterator[Case | Check]], position: int, contender: str
    ) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pool.submit(_set_up, cases, position, contender).result()

    def __call__(self) -> Any:
        return self.apply(_result)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """Returns `function(run, *args)`, as computed over there."""
        return self._pool.submit(_apply, function, *args).result()


def _set_up(cases: Callable[[bool], Iterator[Any]], position: int, contender: str) -> None:
    torch.manual_seed(0)
    case = next(itertools.islice(cases(False), position, None))
    _run.append(case.contenders[contender]())


def _apply(function: Callable[..., Any], *args: Any) -> Any:
    return function(_run[0], *args)


def _result(run: Run) -> Any:
    return jax.tree.map(
        lambda x: x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x), run()
    )
