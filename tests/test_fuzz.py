"""The start of `make fuzz`, and proof that it finds and shrinks a fault."""

import pytest
import torch

from conformance.fuzz import questions
from conformance.fuzz.programs import FIRST_SELECTING_SEED, generate, shrink
from conformance.judge import REFUSED, RIGHT, WRONG
from jaxtorch_prim import make_primitive
from support import DEVICE

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the programs make CPU tensors")


ONCE_FAULTY = [1690, 2616, 3229, 5398]


@pytest.mark.parametrize("seed", [*range(20), *ONCE_FAULTY])
def test_a_generated_program_agrees_with_pytorch(seed):
    program = generate(seed)
    print(program.text)
    verdicts = questions.judge(program, ["auto", "eager", "xla"])
    assert len(verdicts) >= 9
    assert [v for v in verdicts if v.outcome != RIGHT and v[3:5] != ("xla", REFUSED)] == []


@pytest.mark.parametrize("seed", range(FIRST_SELECTING_SEED, FIRST_SELECTING_SEED + 8))
def test_a_program_whose_sizes_depend_on_values_agrees_with_pytorch(seed):
    program = generate(seed)
    print(program.text)
    verdicts = questions.judge(program, ["auto"])
    assert {"vmap(grad(grad))", "hessian"} <= {verdict.check for verdict in verdicts}
    assert [verdict for verdict in verdicts if verdict.outcome != RIGHT] == []


def test_a_seed_gives_one_program():
    assert generate(7) == generate(7) != generate(8)


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    def forgetful(function, backend):
        def run(*tensors):
            with monkeypatch.context() as patch:
                patch.setattr(torch.Tensor, "zero_", lambda tensor: tensor)
                return function(*tensors)

        return make_primitive(run, backend=backend)

    def fails(program):
        return any(v.outcome == WRONG for v in questions.judge(program, ["auto"]))

    monkeypatch.setattr(questions, "make_primitive", forgetful)
    programs = (program for program in map(generate, range(200)) if "zero_()" in program.text)
    found = next(program for program in programs if len(program.lines) > 4 and fails(program))
    small = shrink(found, fails)
    assert len(small.lines) < len(found.lines) and len(small.results) == 1
    assert "zero_()" in small.text
