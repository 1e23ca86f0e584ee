"""That torch's kernels do the work where Triton cannot compile."""

import os

import pytest

from support import run_python

PROGRAM = """
    import os, sys, warnings
    import jax, torch
    from jaxtorch_prim import make_primitive
    from steps import key, recorded, zeros

    def launches(code, backend="graph", dtype="float32"):
        call = jax.jit(make_primitive(code, backend=backend))
        entries = recorded(call, zeros(64, 64, dtype=dtype), rng=key())
        return [entry.name for entry in entries.of("launch")]

    def drop(x):
        return torch.dropout(x, 0.5, True)

    warnings.simplefilter("always")
    works_at_first = sys.argv[2] == "later"
    if works_at_first:
        assert launches(drop) == ["draw_noise"]
    os.environ["TRITON_CACHE_DIR"] = sys.argv[1]

    (copy,) = launches(torch.t)
    assert "direct_copy" in copy
    for backend in ("graph", "eager"):
        assert any("fused_dropout" in name for name in launches(drop, backend, "float16"))
        # A backward pass may draw again, so a kernel that has been used is used for good.
        assert ("draw_noise" in launches(drop, backend)) == works_at_first
"""


@pytest.mark.parametrize("when", ["at once", "later"])
def test_a_cache_that_cannot_be_written_costs_one_warning(when, tmp_path):
    (tmp_path / "file").touch()
    done = run_python(PROGRAM, tmp_path / "file" / "cache", when, env=os.environ)
    assert done.stderr.count("Triton could not build a kernel") == 1
