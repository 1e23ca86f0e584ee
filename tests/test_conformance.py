"""A seeded slice of `make conformance`, and the entries that once found a fault."""

import random

import jax.numpy as jnp
import pytest
import torch

from conformance import inductor, judge, report
from conformance.checks import CHECKS, Question
from conformance.joint import Member
from conformance.layouts import LAYOUTS
from conformance.subjects import LEFT_OUT, Subject, entries
from jaxtorch_prim import make_primitive
from jaxtorch_prim.backends.inductor import backend as inductor_backend
from jaxtorch_prim.backends.inductor import executable
from jaxtorch_prim.backends.inductor.compiler import CompilationFailed
from jaxtorch_prim.backends.replay import codegen
from jaxtorch_prim.runtime.plan import Plan

SLICE = 30
SHUFFLED = random.Random(0).sample(sorted(entries()), len(entries()))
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


@pytest.mark.parametrize("number", range(SLICE))
def test_no_answer_is_wrong_or_a_crash_and_every_value_is_right(number):
    # Not every entry has a sample in every dtype and on every device.
    dtype = judge.DTYPES[number % 3]
    attempts = (list(judge.judge(name, dtype)) for name in SHUFFLED[number::SLICE])
    verdicts = next(filter(None, attempts), [])
    assert {v.backend for v in verdicts if v.check == "value"} == set(judge.BACKENDS)
    assert [v for v in verdicts if v.outcome in (judge.WRONG, judge.CRASHED)] == []
    assert not_right(v for v in verdicts if v.backend == "auto" and v.check == "value") == []


@pytest.mark.parametrize(("name", "dtype"), ONCE_FAULTY)
def test_every_answer_is_right(name, dtype):
    verdicts = list(judge.judge(name, dtype))
    assert {v.backend for v in verdicts} == set(judge.BACKENDS)
    assert (
        not_right(v for v in verdicts if (v.backend, v.outcome) != ("graph", judge.REFUSED)) == []
    )


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("name", ["nn.functional.batch_norm", "normal", "roll", "module.GroupNorm"])
def test_other_layouts_give_pytorchs_values_and_strides(name, layout):
    verdicts = list(judge.judge(name, "float32", ["auto"], ["value", "grad"], layout=layout))
    assert verdicts and not_right(verdicts) == []


@pytest.mark.parametrize("name", ["index_fill", "gather", "nn.functional.embedding"])
def test_each_row_of_a_map_has_its_own_indices(name):
    verdicts = list(judge.judge(name, "float32", checks=["indices", "stray_index"]))
    assert len(verdicts) == 2 * len(judge.BACKENDS) and not_right(verdicts) == []


def test_seeds_take_other_samples_that_are_judged_too():
    samples = [entries()["index_add"](torch.int64, "cpu", seed).tensors for seed in range(4)]
    assert len({tuple(tensor.shape for tensor in sample) for sample in samples}) > 1
    verdicts = list(judge.judge("index_add", "int64", seed=3))
    assert {v.check for v in verdicts} > {"value", "vmap"}
    assert not_right(verdicts) == []


def test_the_custom_calls_left_on_xla_are_counted():
    names = "diagonal", "linalg.svdvals", "argmax", "uniform.inplace"
    verdicts = [v for name in names for v in judge.judge(name, "float32", ["xla"])]
    left = {(v.name, v.check): v.left for v in verdicts if v.left}
    assert left == {("linalg.svdvals", "grad"): ("aten._linalg_svd.default",)}
    assert "| value | float32 | 4 | 4 (100.0%) |" in report.table(verdicts)


def test_the_judge_tells_right_from_wrong():
    question = Question(lambda f: f, [torch.ones(3)], [torch.ones(3)])
    assert judge.outcome(lambda x: [x], question, "float32")[0] == judge.RIGHT
    assert judge.outcome(lambda x: [x * 1.01], question, "float32")[0] == judge.WRONG
    assert judge.outcome(lambda x: [x * jnp.nan], question, "float32")[0] == judge.WRONG
    assert judge.outcome(lambda x: [x[:1]], question, "float32")[0] == judge.WRONG


@pytest.mark.parametrize("options", [{}, {"out_shapes": lambda x: [x]}], ids=["traced", "running"])
def test_only_our_own_errors_are_refusals(options):
    def outcome(function):
        f = make_primitive(function, backend="eager", **options)
        return judge.outcome(f, Question(lambda f: f, [torch.ones(3)], [torch.ones(3)]), "float32")

    def crash(x):
        raise RuntimeError("no")

    assert outcome(crash) == (judge.CRASHED, "RuntimeError: no")
    verdict, detail = outcome(lambda x: [x + torch.rand(3, device=x.device)])
    assert verdict == judge.REFUSED and "needs a key" in detail


def test_what_is_left_out_is_not_run():
    assert LEFT_OUT.keys().isdisjoint(entries())


@pytest.fixture
def compilations(monkeypatch):
    """A stand-in for Inductor, which is wrong on `tan`, fails on `exp`, and runs `atan` again."""
    graphs = set()

    def compiled_plan(program, trace, device_type, for_one_row):
        graph = trace.require_graph()
        graphs.add(str(graph))
        names = {node.name for node in graph.nodes}
        if "exp" in names or {"sinh", "cosh"} <= names:
            raise CompilationFailed("no")

        def build(device):
            if "atan" in names:
                executable._warn_of_rerun(program.label)
            run = codegen.build(graph, device)
            tangents = [node.result for node in graph.nodes if node.name == "tan"]
            shifts = [any(value is tangent for tangent in tangents) for value in graph.outputs]
            return lambda *xs: [y + 1 if s else y for y, s in zip(run(*xs), shifts, strict=True)]

        return Plan("inductor", "it is a stand-in", graph, build, trace.facts)

    monkeypatch.setattr(inductor_backend, "compiled_plan", compiled_plan)
    return graphs


def in_a_group(names, check="value"):
    return {v.name: v.outcome for v in inductor.judge(names.split(), "float32", check)}


def test_one_compilation_tells_which_entry_of_a_group_is_wrong(compilations):
    found = in_a_group("sin tan nonzero module.Linear")
    assert found == {"sin": "right", "tan": "wrong", "nonzero": "refused", "module.Linear": "right"}
    assert len(compilations) == 1


def test_an_answer_that_compiled_code_did_not_give_is_not_counted_as_right(compilations):
    found = in_a_group("sin exp cos atan")
    assert found == {"sin": "right", "exp": "replayed", "cos": "right", "atan": "replayed"}
    assert in_a_group("sinh cosh") == {"sinh": "replayed", "cosh": "replayed"}


@pytest.mark.parametrize("check", CHECKS)
def test_every_check_can_be_put_to_a_group(compilations, check):
    assert in_a_group("gather index_select", check) == {"gather": "right", "index_select": "right"}
    assert compilations


def test_one_entrys_error_does_not_hide_that_another_gives_numbers():
    index, rows = torch.tensor([[0], [9], [0]]), torch.ones(3, 2)
    question = Question(lambda f: f, [rows, index], None)
    strict = Subject(lambda x, i: [x.gather(0, i)], [rows[0], index[0]])
    lenient = Subject(lambda x, i: [x.gather(0, i % 2)], [rows[0], index[0]])
    group = [Member("strict", strict, question), Member("lenient", lenient, question)]
    trial = inductor._trial(group, "float32", "stray_index", "graph")
    assert [outcome for outcome, _ in trial.outcomes] == [judge.RIGHT, judge.WRONG]
