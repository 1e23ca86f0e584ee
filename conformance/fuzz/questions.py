"""Asks for a program's value, `grad`, `jvp`, `vmap` and `vmap(grad)`, and judges the answers."""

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
    return questions


def _joined(questions: Sequence[Question]) -> Question:
    def ask(f: Callable[..., Any]) -> Callable[..., Any]:
        def answers(*arrays: Any) -> list[Any]:
            remaining = iter(arrays)
            return [y for q in questions for y in q.ask(f)(*(next(remaining) for _ in q.inputs))]

        return answers

    inputs = [tensor for question in questions for tensor in question.inputs]
    return Question(ask, inputs, [y for question in questions for y in question.expected or ()])
