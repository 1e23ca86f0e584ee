"""Each check as a pair: PyTorch's answer, and the same question put to JAX."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.subjects import Subject

Tensors = Sequence[torch.Tensor]


class Question(NamedTuple):
    """`ask(f)(*inputs)` should equal `expected`, where `f` is the wrapped subject."""

    ask: Callable[[Callable[..., Any]], Callable[..., Any]]
    inputs: Tensors
    # None where PyTorch raises.
    expected: Tensors | None
    # What `ask` does, for joint.py to do it to many subjects at once: the arguments that it
    # differentiates in, and those that each of its maps is over.
    wrt: Sequence[int] = ()
    patterns: Sequence[Sequence[int]] = ()


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _random_like(tensors: Tensors) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(t.shape, dtype=t.dtype, generator=generator).to(t.device) for t in tensors]


def _run(subject: Subject, tensors: Tensors) -> list[torch.Tensor]:
    return subject.reference(*(tensor.clone() for tensor in tensors))


def _grad(outputs: Tensors, leaves: Tensors, vectors: Tensors, **options: bool) -> Tensors:
    pairs = [(y, u) for y, u in zip(outputs, vectors, strict=True) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(leaf) for leaf in leaves]
    ys, us = zip(*pairs, strict=True)
    found = torch.autograd.grad(ys, leaves, us, materialize_grads=True, **options)
    return [gradient.to_dense() for gradient in found]


class _Differentiable:
    """The subject as a function of the arguments that PyTorch can differentiate it in."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        floats = [i for i, tensor in enumerate(subject.tensors) if _is_inexact(tensor)]
        self.wrt = floats if self._works(floats) else [i for i in floats if self._works([i])]
        if not self.wrt:
            raise NotImplementedError("PyTorch has no derivative")
        self.leaves, self.outputs = self.forward(self.wrt)
        self.cotangents = _random_like(self.outputs)

    def forward(self, wrt: Sequence[int], at: Tensors = ()) -> tuple[Tensors, Tensors]:
        at = at or self.subject.tensors
        tensors = [t.clone().requires_grad_(i in wrt) for i, t in enumerate(at)]
        results = _run(self.subject, tensors)
        return [tensors[i] for i in wrt], [*filter(_is_inexact, results)]

    def _works(self, wrt: Sequence[int]) -> bool:
        with contextlib.suppress(Exception):
            leaves, outputs = self.forward(wrt)
            _grad(outputs, leaves, _random_like(outputs))
            return any(output.requires_grad for output in outputs)
        return False

    def partial(self, f: Callable[..., Any], arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
        def of_leaves(leaves: Sequence[Any]) -> list[Any]:
            given = dict(zip(self.wrt, leaves, strict=True))
            results = f(*(given.get(i, array) for i, array in enumerate(arrays)))
            return [y for y in results if jax.numpy.issubdtype(y.dtype, np.inexact)]

        return of_leaves, [arrays[i] for i in self.wrt]

    def question(self, body: Callable[..., Any], vectors: Tensors, expected: Tensors) -> Question:
        count = len(self.subject.tensors)

        def ask(f: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *arrays: body(*self.partial(f, arrays[:count]), list(arrays[count:]))

        return Question(ask, [*self.subject.tensors, *vectors], expected, wrt=self.wrt)


def _conj(tensors: Tensors) -> list[torch.Tensor]:
    """JAX's cotangents are the conjugates of torch's."""
    return [tensor.conj() for tensor in tensors]


def value(subject: Subject) -> Question:
    return Question(lambda f: f, subject.tensors, _run(subject, subject.tensors))


def grad(subject: Subject) -> Question:
    d = _Differentiable(subject)
    expected = _conj(_grad(d.outputs, d.leaves, _conj(d.cotangents)))
    return d.question(lambda f, x, u: jax.vjp(f, x)[1](u)[0], d.cotangents, expected)


def _jacobian_times(d: _Differentiable, tangents: Tensors) -> Tensors:
    parts = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in d.outputs]
    seeds = [torch.zeros(part.shape, dtype=part.dtype, device=part.device) for part in parts]
    products = [seed.clone() for seed in seeds]
    for seed, product in zip(seeds, products, strict=True):
        for row in range(seed.numel()):
            seed.view(-1)[row] = 1
            pairs = zip(_grad(parts, d.leaves, seeds, retain_graph=True), tangents, strict=True)
            product.view(-1)[row] = sum((g.conj() * v).real.sum() for g, v in pairs)
            seed.zero_()
    pairs = zip(products, d.outputs, strict=True)
    return [torch.view_as_complex(p) if y.is_complex() else p for p, y in pairs]


def jvp(subject: Subject) -> Question:
    """The reference is the Jacobian, row by row from PyTorch's first-order backward alone."""
    d = _Differentiable(subject)
    tangents = _random_like(d.leaves)
    expected = _jacobian_times(d, tangents)
    if not all(tensor.isfinite().all() for tensor in expected):
        # Zero times one infinite slope spoils every row, so ask torch's forward mode.
        def of_leaves(*leaves: torch.Tensor) -> list[torch.Tensor]:
            given = dict(zip(d.wrt, leaves, strict=True))
            tensors = [given.get(i, tensor) for i, tensor in enumerate(subject.tensors)]
            return [*filter(_is_inexact, _run(subject, tensors))]

        expected = torch.func.jvp(of_leaves, tuple(d.leaves), tuple(tangents))[1]
    return d.question(lambda f, x, v: jax.jvp(f, (x,), (v,))[1], tangents, expected)


def second(subject: Subject) -> Question:
    with sdpa_kernel(SDPBackend.MATH):
        d = _Differentiable(subject)
    directions = _random_like(d.leaves)
    first = _conj(_grad(d.outputs, d.leaves, _conj(d.cotangents), create_graph=True))
    expected = _conj(_grad(first, d.leaves, _conj(directions)))

    def body(f: Any, x: Any, vectors: list[Any]) -> Any:
        u, v = vectors[: len(d.cotangents)], vectors[len(d.cotangents) :]
        return jax.vjp(lambda x: jax.vjp(f, x)[1](u)[0], x)[1](v)[0]

    return d.question(body, [*d.cotangents, *directions], expected)


def vmap(subject: Subject) -> Question:
    """Over all the arguments, over the first alone, and over the others alone."""
    count = len(subject.tensors)
    if not count:
        raise NotImplementedError("there is nothing to map over")
    patterns = _patterns(count)

    def question(scale: float) -> Question:
        stacks = _three_rows(subject, scale)
        expected: list[torch.Tensor] = []
        for mapped in patterns:
            rows = [
                [s[row if i in mapped else 0] for i, s in enumerate(stacks)] for row in range(3)
            ]
            expected += map(torch.stack, zip(*(_run(subject, row) for row in rows), strict=True))
        return _mapped_question(patterns, stacks, expected)

    try:
        return question(0.75)
    except Exception:  # The scaled values are outside the domain, or change a shape.
        return question(1)


def _patterns(count: int) -> list[range]:
    return [range(count), *([range(1), range(1, count)] if count > 1 else [])]


def _three_rows(subject: Subject, scale: float) -> list[torch.Tensor]:
    return [torch.stack([t, t * scale if _is_inexact(t) else t, t]) for t in subject.tensors]


def _mapped_question(
    patterns: Sequence[Sequence[int]], stacks: Tensors, expected: Tensors
) -> Question:
    return Question(
        lambda f: functools.partial(_mapped, f, patterns), stacks, expected, patterns=patterns
    )


def _mapped(f: Callable[..., Any], patterns: Sequence[Sequence[int]], *stacks: Any) -> list[Any]:
    results = []
    for mapped in patterns:
        axes = tuple(0 if i in mapped else None for i in range(len(stacks)))
        results += jax.vmap(f, axes)(*(s if i in mapped else s[0] for i, s in enumerate(stacks)))
    return results


def indices(subject: Subject) -> Question:
    """A map whose rows have other indices: reversed, and negative where PyTorch takes those."""
    rows = [_with_indices(subject, change) for change in (torch.clone, _reversed, _negative)]
    rows = [row for row in rows if _accepts(subject, row)]
    return _mapped_indices(subject, rows, raises=False)


def stray_index(subject: Subject) -> Question:
    """A map whose middle row has an index just past the end. It must not reach another row."""
    for shift in range(1, 30):
        row = _with_indices(subject, functools.partial(torch.add, other=shift))
        if not _accepts(subject, row):
            return _mapped_indices(subject, [subject.tensors, row, subject.tensors], raises=True)
    raise NotImplementedError("no integer is an index")


def negative_index(subject: Subject) -> Question:
    """The same with a negative index, for the operators that reject one."""
    row = _with_indices(subject, lambda index: index - index.min() - 1)
    if _accepts(subject, row):
        raise NotImplementedError("PyTorch takes negative indices")
    return _mapped_indices(subject, [subject.tensors, row, subject.tensors], raises=True)


def _reversed(index: torch.Tensor) -> torch.Tensor:
    return index.flatten().flip(0).view_as(index)


def _negative(index: torch.Tensor) -> torch.Tensor:
    return index - index.max() - 1


def _with_indices(subject: Subject, change: Callable[[torch.Tensor], torch.Tensor]) -> Tensors:
    if all(tensor.dtype != torch.int64 for tensor in subject.tensors):
        raise NotImplementedError("it takes no indices")
    return [change(t) if t.dtype == torch.int64 else t for t in subject.tensors]


def _accepts(subject: Subject, row: Tensors) -> bool:
    with contextlib.suppress(RuntimeError, IndexError, ValueError):
        _run(subject, row)
        return True
    return False


def _mapped_indices(subject: Subject, rows: Sequence[Tensors], *, raises: bool) -> Question:
    """Maps over everything. Unless PyTorch raises, it maps over the indices alone too."""
    stacks = [torch.stack(column) for column in zip(*rows, strict=True)]
    everything = range(len(stacks))
    if raises:
        return Question(lambda f: lambda *a: [y[1] for y in jax.vmap(f)(*a)], stacks, None)
    patterns = everything, [i for i in everything if stacks[i].dtype == torch.int64]
    expected = [torch.stack(c) for c in zip(*(_run(subject, row) for row in rows), strict=True)]
    return _mapped_question(patterns, stacks, expected * 2)


def jacobian(subject: Subject) -> Question:
    """A pullback mapped over cotangents: alone, and inside a map over some or all arguments."""
    d, count = _Differentiable(subject), len(subject.tensors)
    patterns = _patterns(count)
    seeds = _random_like([torch.stack([u, u]) for u in d.cotangents])
    stacks = _three_rows(subject, 0.75)
    # Copies, since some backward formulas ignore a cotangent's offset in its storage.
    cotangents = [_conj([seed[row].clone() for seed in seeds]) for row in range(2)]

    def in_torch(mapped: range, row: int) -> list[torch.Tensor]:
        tensors = [stack[row if i in mapped else 0] for i, stack in enumerate(stacks)]
        leaves, outputs = d.forward(d.wrt, tensors)
        found = (_grad(outputs, leaves, u, retain_graph=True) for u in cotangents)
        return [torch.stack(_conj(gradients)) for gradients in zip(*found, strict=True)]

    expected = in_torch(range(0), 0)
    for mapped in patterns:
        expected += map(torch.stack, zip(*(in_torch(mapped, row) for row in range(3)), strict=True))

    def ask(f: Callable[..., Any], *arrays: Any) -> list[Any]:
        def pulled(*primals: Any) -> Any:
            return jax.vmap(jax.vjp(*d.partial(f, primals))[1])(list(arrays[count:]))[0]

        alone = pulled(*(stack[0] for stack in arrays[:count]))
        return [*alone, *_mapped(pulled, patterns, *arrays[:count])]

    return Question(lambda f: functools.partial(ask, f), [*stacks, *seeds], expected)


CHECKS = {
    check.__name__: check
    for check in (value, grad, vmap, jvp, second, jacobian, indices, stray_index, negative_index)
}
