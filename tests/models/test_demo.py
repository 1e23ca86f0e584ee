import runpy
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def test_demo_matches_pytorch_learns_and_shows_the_custom_call(capsys):
    runpy.run_path(str(DEMO))["main"]([])
    printed = capsys.readouterr().out
    assert printed.count("equal PyTorch's") == 3
    assert "accuracy on new sequences: 100%" in printed
    assert "stablehlo.custom_call @jaxtorch_prim_call" in printed
