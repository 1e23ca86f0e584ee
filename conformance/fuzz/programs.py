"""Makes a program from a seed. A line is kept only if PyTorch gives it one well-defined answer."""

import contextlib
import dataclasses
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from conformance.fuzz.lines import KINDS, SELECTING_KINDS

# Programs from this seed on have sizes that depend on values.
FIRST_SELECTING_SEED = 1_000_000
_SHAPES = [(3,), (3, 3), (3, 3), (3, 1), (1, 3, 3), (3, 3, 3), (1, 3, 3, 3), (3, 3, 1, 2)]
_MOST_ELEMENTS = 100


class Line(NamedTuple):
    text: str
    # For a write from one tensor to another: their names.
    operands: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Program:
    """A function of `x`, `w`, `i` and `k`. The seed gives their values, and what is mapped."""

    seed: int
    lines: tuple[Line, ...] = ()
    results: tuple[str, ...] = ("x",)

    @property
    def selects(self) -> bool:
        return self.seed >= FIRST_SELECTING_SEED

    @property
    def text(self) -> str:
        results = [f"summary({name})" if self.selects else name for name in self.results]
        body = [*(line.text for line in self.lines), f"return [{', '.join(results)}]"]
        return "\n    ".join(["def function(x, w, i, k):", *body])

    def function(self) -> Callable[..., list[torch.Tensor]]:
        names = _namespace()
        exec(self.text, names)
        return names["function"]

    def mapped(self) -> tuple[bool, ...]:
        """Returns, for each argument, whether `vmap` maps it."""
        bits = random.Random(self.seed).randrange(1, 16)
        return tuple(bool(bits >> position & 1) for position in range(4))

    def rows(self) -> list[list[torch.Tensor]]:
        """Returns the arguments for each row. Those that are not mapped are the same in all."""
        rng = np.random.default_rng(self.seed)
        shape = _SHAPES[rng.integers(len(_SHAPES))]

        def row() -> list[Any]:
            x, w = (rng.standard_normal(s, np.float32) for s in (shape, shape[-2:]))
            return [x, w, rng.permutation(3)[:2] - 3 * rng.integers(2, size=2), rng.integers(-3, 3)]

        rows = [row() for _ in range(4 if self.selects else 2)]
        return [
            [torch.tensor(own[n] if maps else rows[0][n]) for n, maps in enumerate(self.mapped())]
            for own in rows
        ]

    def variables(self) -> dict[str, torch.Tensor] | None:
        """Returns the tensors at its end, or None if PyTorch rejects it or rounding decides it."""
        rejections = RuntimeError, IndexError, ValueError, TypeError, NameError, Warning
        with contextlib.suppress(*rejections), warnings.catch_warnings(action="error"):
            for row in self.rows():
                variables, numbers = self._run(row, 1)
                # Values that are equal only up to rounding would be sorted either way.
                _, nearby = self._run(row, 1 + 2**-20)
                if not all(map(_is_near, numbers, nearby)):
                    return None
            return variables if variables.keys() >= {*self.results} else None
        return None

    def _run(self, row: Sequence[torch.Tensor], scale: float) -> tuple[Any, list[torch.Tensor]]:
        leaves = [(tensor * scale).requires_grad_() for tensor in row[:2]]
        names = _namespace() | dict(
            zip("xwik", (t.clone() for t in [*leaves, *row[2:]]), strict=True)
        )
        for text, operands in self.lines:
            if _overlap(names, operands):
                raise ValueError("the result of a write that overlaps its source is undefined")
            exec(text, names)
        variables = {n: t for n, t in names.items() if torch.is_tensor(t) and n not in "ikm"}
        least = 0 if self.selects else 1
        if any(not least <= tensor.numel() <= _MOST_ELEMENTS for tensor in variables.values()):
            raise ValueError("a tensor is empty or large")
        loss = torch.stack([tensor.sin().sum() for tensor in variables.values()]).sum()
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        return variables, [*variables.values(), *gradients]


def generate(seed: int) -> Program:
    choose, program = random.Random(seed), Program(seed)
    variables, length = program.variables() or {}, choose.randint(3, 10)
    while len(program.lines) < length:
        kinds = SELECTING_KINDS[: None if program.lines else 1] if program.selects else KINDS
        longer = dataclasses.replace(
            program, lines=(*program.lines, _line(choose, kinds, variables))
        )
        if found := longer.variables():
            program, variables = longer, found
    *others, last = variables
    results = last, *choose.sample(others, min(2, len(others)))
    return dataclasses.replace(program, results=results)


def shrink(program: Program, fails: Callable[[Program], bool]) -> Program:
    """Returns a program that still fails, and from which no line or result can be dropped."""
    smaller = next((p for p in _one_step_smaller(program) if p.variables() and fails(p)), None)
    return program if smaller is None else shrink(smaller, fails)


def _one_step_smaller(program: Program) -> Iterator[Program]:
    lines, results = program.lines, program.results
    for n in range(len(results)) if len(results) > 1 else ():
        yield dataclasses.replace(program, results=results[:n] + results[n + 1 :])
    for n in reversed(range(len(lines))):
        yield dataclasses.replace(program, lines=lines[:n] + lines[n + 1 :])


def _line(choose: random.Random, kinds: Sequence[Any], variables: dict[str, torch.Tensor]) -> Line:
    templates, weights = zip(*kinds, strict=True)
    template, names = choose.choice(choose.choices(templates, weights)[0]), list(variables)
    a, b = choose.choice(names[-3:]), choose.choice(names)
    d, e = (choose.randrange(max(variables[a].ndim, 1)) for _ in range(2))
    text = template.format(v=f"v{len(names)}", a=a, b=b, d=d, e=e)
    return Line(text, (a, b) if "{b}" in template and "{v}" not in template else ())


def _namespace() -> dict[str, Any]:
    return {"torch": torch, "F": torch.nn.functional, "summary": _summary}


def _summary(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a result of fixed shape, which shows the order of a matrix's elements."""
    if tensor.ndim < 2:
        return (tensor + 0.5).sin().sum()
    return (tensor.flatten() + torch.arange(tensor.numel()) / 7).sin().sum()


def _overlap(names: dict[str, Any], operands: Sequence[str]) -> bool:
    arrays = [eval(name, names).detach().numpy() for name in operands]
    return len(arrays) == 2 and np.shares_memory(*arrays)


def _is_near(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-4, 1e-4)
