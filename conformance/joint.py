"""Puts one check to many subjects at once, through one wrapped function that calls them all.

The function takes a list of arguments for each subject, and returns a list of results for each. So
it is compiled once, and every result still belongs to one subject.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from conformance.checks import Question, Tensors
from conformance.subjects import Subject
from jaxtorch_prim import make_primitive

# One list of arrays for each member of a group.
Lists = list[list[Any]]
Joint = Callable[[Lists], Lists]


class Member(NamedTuple):
    name: str
    subject: Subject
    question: Question


def member_for(name: str, subject: Subject, check: str, question: Question) -> Member:
    """Of the maps of `vmap` it keeps the one over all arguments: each is another compilation."""
    if check == "vmap" and question.expected is not None:
        count = len(question.expected) // len(question.patterns)
        question = question._replace(
            expected=question.expected[:count], patterns=question.patterns[:1]
        )
    return Member(name, subject, question)


def kind(member: Member, check: str) -> Hashable:
    """Equal for members that can share a function, which has one `widen_ints` and map size."""
    if check not in CHECKS:
        return member.name
    rows = len(member.question.inputs[0]) if member.question.patterns else None
    return _widens_ints(member), rows


def asked(group: Sequence[Member], check: str, backend: str) -> Joint:
    """The JAX function from the inputs of the members' questions to their answers."""
    references = [member.subject.reference for member in group]

    def together(arguments: Sequence[Tensors]) -> Lists:
        return [call(*own) for call, own in zip(references, arguments, strict=True)]

    f = make_primitive(together, backend=backend, widen_ints=_widens_ints(group[0]))
    return functools.partial(CHECKS.get(check, _alone), f, group)


def _widens_ints(member: Member) -> bool:
    """LAPACK's pivots have to stay int32."""
    return all(tensor.dtype != torch.int32 for tensor in member.subject.tensors)


def _value(f: Joint, group: Sequence[Member], inputs: Lists) -> Lists:
    return f(inputs)


def _grad(f: Joint, group: Sequence[Member], inputs: Lists) -> Lists:
    arguments, cotangents, leaves = [], [], []
    for member, arrays in zip(group, inputs, strict=True):
        count = len(member.subject.tensors)
        arguments.append(arrays[:count])
        cotangents.append(arrays[count:])
        leaves.append({position: arrays[position] for position in member.question.wrt})

    def of_leaves(leaves: Sequence[dict[int, Any]]) -> Lists:
        merged = []
        for arrays, given in zip(arguments, leaves, strict=True):
            merged.append([given.get(position, array) for position, array in enumerate(arrays)])
        return [[*filter(_is_inexact, results)] for results in f(merged)]

    (gradients,) = jax.vjp(of_leaves, leaves)[1](cotangents)
    return [list(found.values()) for found in gradients]


def _is_inexact(array: Any) -> bool:
    return jax.numpy.issubdtype(array.dtype, np.inexact)


def _maps(f: Joint, group: Sequence[Member], inputs: Lists) -> Lists:
    """One map for each pattern. An argument that is not mapped is the first row of its stack."""
    answers: Lists = [[] for _ in group]
    for patterns in zip(*(member.question.patterns for member in group), strict=True):
        axes, arguments = [], []
        for mapped, stacks in zip(patterns, inputs, strict=True):
            axes.append([0 if i in mapped else None for i in range(len(stacks))])
            arguments.append([s if i in mapped else s[0] for i, s in enumerate(stacks)])
        for answer, results in zip(answers, jax.vmap(f, (axes,))(arguments), strict=True):
            answer += results
    return answers


def _whole_map(f: Joint, group: Sequence[Member], inputs: Lists) -> Lists:
    return jax.vmap(f)(inputs)


def _alone(f: Joint, group: Sequence[Member], inputs: Lists) -> Lists:
    """Any check can be put to a group of one."""
    (member,), (arrays,) = group, inputs
    return [member.question.ask(lambda *arguments: f([list(arguments)])[0])(*arrays)]


# The checks that members can share.
CHECKS = {
    "value": _value,
    "grad": _grad,
    "vmap": _maps,
    "indices": _maps,
    "stray_index": _whole_map,
    "negative_index": _whole_map,
}
