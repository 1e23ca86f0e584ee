"""Runs one contender of a case in a process of its own.

Contenders that share a process also share its heap, and each adds an OpenMP team. With more teams
than one, torch's threads sleep between operators, which slows plain PyTorch too.
"""

import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch

from bench import allocator, memory
from bench.case import Case, Check, Run, Unavailable

# A larger process gives back its free pages while it waits, or a case's might not all fit.
_LARGE_BYTES = 2 << 30

# The contender of this process, if it is such a one.
_run: list[Run] = []


def seeded(cases: Iterator[Case | Check]) -> Iterator[Any]:
    """Makes each case from a seed of its own, so that it is the same whatever ran before it."""
    for seed in itertools.count():
        torch.manual_seed(seed)
        if (case := next(cases, None)) is None:
            return
        yield case


class FailedApart(Exception):
    """The type and the text of an error in a contender's process. Not every error unpickles."""


class Apart:
    """Makes the case again in the new process, from the same seed."""

    def __init__(
        self,
        cases: Callable[[bool], Iterator[Case | Check]],
        position: int,
        contender: str,
        environment: Mapping[str, str],
    ) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        # The process starts with its first job.
        with mock.patch.dict(os.environ, environment):
            started = self._pool.submit(_reporting, _set_up, cases, position, contender)
        started.result()

    def __call__(self) -> Any:
        return self.apply(_result)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """Returns `function(run, *args)`, as computed over there."""
        return self._pool.submit(_reporting, _apply, function, *args).result()


def _reporting(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Unavailable:
        raise
    except Exception as error:
        raise FailedApart(f"{type(error).__name__}: {error}") from None


def _set_up(cases: Callable[[bool], Iterator[Any]], position: int, contender: str) -> None:
    case = next(itertools.islice(seeded(cases(False)), position, None))
    _run.append(case.contenders[contender]())


def _apply(function: Callable[..., Any], *args: Any) -> Any:
    result = function(_run[0], *args)
    # The untimed run that starts each sample gets them back.
    if memory.resident() > _LARGE_BYTES:
        allocator.release_free_pages()
    return result


def _result(run: Run) -> Any:
    return jax.tree.map(
        lambda x: x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x), run()
    )
