"""Asks for a program's value, `grad`, `jvp`, `vmap` and `vmap(grad)`, and judges the answers.

A program whose sizes depend on values is asked for second derivatives too.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from conformance import checks
from conformance.checks import Question, Tensors
from conformance.fuzz.programs import Program
from conformance.judge import RIGHT, Verdict, following_advice, outcome
from conformance.subjects import Subject
from jaxtorch_prim import make_primitive
from jaxtorch_prim.programs.program import pick


def judge(program: Program, backends: Sequence[str]) -> list[Verdict]:
    # Only in x64 mode does a result's dtype show a promotion to float64.
    with warnings.catch_warnings(action="ignore"), jax.enable_x64(program.seed % 2 == 0):
        questions, verdicts = _questions(program), []
        for backend in backends:
            wrap = functools.partial(make_primitive, program.function(), backend=backend)
            f = following_advice(wrap, questions["value"], jax.eval_shape)
            # One compilation for all the questions, unless there is a fault to place.
            is_right = outcome(f, _joined([*questions.values()]), "float32")[0] == RIGHT
            for check, question in questions.items():
                found = (RIGHT, "") if is_right else outcome(f, question, "float32")
                verdicts.append(Verdict(str(program.seed), "float32", check, backend, *found))
    return verdicts


def _questions(program: Program) -> dict[str, Question]:
    function, rows, mapped = program.function(), program.rows(), program.mapped()
    subject = Subject(function, rows[0])
    questions = {"value": checks.value(subject)}
    with contextlib.suppress(NotImplementedError):  # No result depends on `x` or `w`.
        questions |= {"grad": checks.grad(subject), "jvp": checks.jvp(subject)}
    stacks = [torch.stack(c) if maps else c[0] for *c, maps in zip(*rows, mapped, strict=True)]
    axes = tuple(0 if maps else None for maps in mapped)

    def by_rows(answer: Callable[[Tensors], Tensors]) -> Tensors:
        return [torch.stack(column) for column in zip(*map(answer, rows), strict=True)]

    def values(row: Tensors) -> Tensors:
        return function(*(tensor.clone() for tensor in row))

    first = values(rows[0])
    floats = [n for n, y in enumerate(first) if y.is_floating_point()]
    generator = torch.Generator().manual_seed(program.seed)
    weights = [
        torch.randn(y.shape, dtype=y.dtype, generator=generator) for y in pick(first, floats)
    ]

    def gradients(row: Tensors) -> Tensors:
        leaves = [tensor.clone().requires_grad_() for tensor in row[:2]]
        results = values([*leaves, *row[2:]])
        loss = sum((results[n] * u).sum() for n, u in zip(floats, weights, strict=True))
        return torch.autograd.grad(loss + 0 * leaves[0].sum(), leaves, materialize_grads=True)

    def mapped_gradient(f: Callable[..., Any]) -> Callable[..., Any]:
        def gradient(x: Any, w: Any, i: Any, k: Any, *cotangents: Any) -> Any:
            _, pull_back = jax.vjp(lambda x, w: [*pick(f(x, w, i, k), floats)], x, w)
            return pull_back([*cotangents])

        return jax.vmap(gradient, (*axes, *(None for _ in weights)))

    questions["vmap"] = Question(lambda f: jax.vmap(f, axes), stacks, by_rows(values))
    questions["vmap(grad)"] = Question(mapped_gradient, [*stacks, *weights], by_rows(gradients))
    if not program.selects:
        return questions

    def loss(row: Tensors) -> Any:
        return sum(values(row)) + row[0].square().sum() + row[1].square().sum()

    def second_derivatives(row: Tensors) -> Tensors:
        """The gradients of the squared length of the gradient."""
        leaves = [tensor.clone().requires_grad_() for tensor in row[:2]]
        (gradient,) = torch.autograd.grad(loss([*leaves, *row[2:]]), leaves[0], create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), leaves, materialize_grads=True)

    def jax_loss(f: Callable[..., Any], x: Any, w: Any, i: Any, k: Any) -> Any:
        return sum(f(x, w, i, k)) + (x**2).sum() + (w**2).sum()

    def mapped_second(f: Callable[..., Any]) -> Callable[..., Any]:
        gradient = jax.grad(functools.partial(jax_loss, f))
        return jax.vmap(jax.grad(lambda *row: (gradient(*row) ** 2).sum(), (0, 1)), axes)

    def hessian(f: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *row: [jax.hessian(functools.partial(jax_loss, f))(*row)]

    def total_twice(f: Callable[..., Any]) -> Callable[..., Any]:
        """From its second step on, a backward pass takes over its forward pass's values."""

        def total(x: Any, w: Any, i: Any, k: Any) -> Any:
            return jax.vmap(functools.partial(jax_loss, f), axes)(x, w, i, k).sum()

        def step(arrays: Any, _: None) -> Any:
            return jax.lax.optimization_barrier(arrays), jax.value_and_grad(total, (0, 1))(*arrays)

        return lambda *arrays: [
            y[1] for y in jax.tree.leaves(jax.lax.scan(step, arrays, None, 2)[1])
        ]

    leaves = [tensor.clone().requires_grad_() for tensor in stacks[:2]]
    columns = [
        t.unbind() if maps else [t] * len(rows)
        for t, maps in zip([*leaves, *stacks[2:]], mapped, strict=True)
    ]
    total = torch.stack([*map(loss, zip(*columns, strict=True))]).sum()
    expected = [total.detach(), *torch.autograd.grad(total, leaves)]
    matrix = torch.autograd.functional.hessian(lambda x: loss([x, *rows[0][1:]]), rows[0][0])
    return questions | {
        "vmap(grad(grad))": Question(mapped_second, stacks, by_rows(second_derivatives)),
        "hessian": Question(hessian, rows[0], [matrix]),
        "grad(vmap)": Question(total_twice, stacks, expected),
    }


def _joined(questions: Sequence[Question]) -> Question:
    def ask(f: Callable[..., Any]) -> Callable[..., Any]:
        def answers(*arrays: Any) -> list[Any]:
            remaining = iter(arrays)
            return [y for q in questions for y in q.ask(f)(*(next(remaining) for _ in q.inputs))]

        return answers

    inputs = [tensor for question in questions for tensor in question.inputs]
    return Question(ask, inputs, [y for question in questions for y in question.expected or ()])
