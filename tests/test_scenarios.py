"""The first scenarios of `make fuzz`, and proof that it finds and shrinks a fault."""

import pytest

from conformance.judge import RIGHT
from conformance.scenarios.playing import has_fault, play
from conformance.scenarios.scripts import Call, Change, Scenario, generate, shrink
from jaxtorch_prim.modules.snapshot import Snapshot
from support import DEVICE

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the modules are on the CPU")


@pytest.mark.parametrize("seed", range(20))
def test_a_generated_scenario_agrees_with_pytorch(seed):
    verdicts = play(generate(seed))
    assert not has_fault(verdicts), verdicts
    assert verdicts[0].outcome == RIGHT


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setattr(Snapshot, "change", lambda snapshot: None)
    call, change = Call("direct", "value", False, 0), Change("attribute", 2.0)
    scenario = Scenario(("buffer", "attribute"), "project", "auto", (call, call, change, call))
    small = shrink(scenario, lambda scenario: has_fault(play(scenario)))
    assert (small.features, small.steps) == (("attribute",), (call, change, call))
