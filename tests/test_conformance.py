"""A seeded slice of `make conformance`, and the entries that once found a fault."""

import random

import jax.numpy as jnp
import pytest
import torch

from conformance import judge, report
from conformance.checks import Question
from conformance.subjects import LEFT_OUT, entries

SLICE = random.Random(0).sample(sorted(entries()), 30)
CASES = [(name, judge.DTYPES[number % 3]) for number, name in enumerate(SLICE)]
ONCE_FAULTY = [
    ("pinverse", "complex64"),
    ("cov", "complex64"),
    ("logcumsumexp", "float32"),
    ("as_strided_copy", "float32"),
    ("as_strided_scatter", "float32"),
    ("quantile", "float32"),
    ("stft", "float32"),
    ("cdist", "float32"),
    ("geqrf", "float32"),
    ("svd_lowrank", "float64"),
    ("nn.functional.hardsigmoid", "float32"),
    ("nn.functional.multi_margin_loss", "float32"),
    ("nn.functional.rrelu", "float32"),
    ("module.LSTM", "float32"),
    ("linalg.det", "float32"),
    ("trace", "float32"),
    ("linalg.solve", "float32"),
    ("polygamma.polygamma_n_2", "float32"),
    ("logcumsumexp", "complex64"),
]


def not_right(verdicts):
    return [verdict for verdict in verdicts if verdict.outcome != judge.RIGHT]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_no_answer_is_wrong_and_every_value_is_right(name, dtype):
    verdicts = list(judge.judge(name, dtype)) or list(judge.judge(name, "float32"))
    assert [v for v in verdicts if v.outcome == judge.WRONG] == []
    auto = [v for v in report.with_auto(verdicts) if v.backend == "auto" and v.check == "value"]
    assert not_right(auto) == []


@pytest.mark.parametrize(("name", "dtype"), ONCE_FAULTY)
def test_every_answer_is_right(name, dtype):
    verdicts = report.with_auto(list(judge.judge(name, dtype)))
    assert verdicts
    assert not_right(v for v in verdicts if v.backend != "graph") == []


def test_seeds_take_other_samples_that_are_judged_too():
    samples = [entries()["index_add"](torch.int64, "cpu", seed).tensors for seed in range(4)]
    assert len({tuple(tensor.shape for tensor in sample) for sample in samples}) > 1
    verdicts = list(judge.judge("index_add", "int64", seed=3))
    assert {v.check for v in verdicts} == {"value", "vmap"}
    assert not_right(verdicts) == []


def test_the_custom_calls_left_on_xla_are_counted():
    names = "diagonal", "linalg.svdvals", "argmax", "uniform.inplace"
    verdicts = [v for name in names for v in judge.judge(name, "float32", ["xla"])]
    left = {(v.name, v.check): v.left for v in verdicts if v.left}
    assert left == {("linalg.svdvals", "grad"): ("aten._linalg_svd.default",)}
    assert "| value | float32 | 4 | 4 (100.0%) |" in report.table(verdicts)


def test_the_judge_tells_right_from_wrong_and_refused():
    question = Question(lambda f: f, [torch.ones(3)], [torch.ones(3)])

    def refuse(x):
        raise ValueError("no")

    assert judge.outcome(lambda x: [x], question, "float32")[0] == judge.RIGHT
    assert judge.outcome(lambda x: [x * 1.01], question, "float32")[0] == judge.WRONG
    assert judge.outcome(lambda x: [x * jnp.nan], question, "float32")[0] == judge.WRONG
    assert judge.outcome(lambda x: [x[:1]], question, "float32")[0] == judge.WRONG
    assert judge.outcome(refuse, question, "float32") == (judge.REFUSED, "no")


def test_what_is_left_out_is_not_run():
    assert LEFT_OUT.keys().isdisjoint(entries())
