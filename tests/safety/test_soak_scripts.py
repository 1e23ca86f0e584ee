"""The long-running scripts, at a small size."""

import tracemalloc

import pytest
import scaling
import stress
from isolation import isolated


@isolated
def test_a_short_stress_run_is_right_and_flat():
    stress.main(["--scale", "0.01"])


@isolated
def test_a_stress_phase_notices_memory_that_is_kept():
    kept = []

    def leaks():
        return lambda count: kept.append(b"x" * 1_000_000 * count)

    assert stress.measure(leaks, 30, 1) > stress.GROWTH_LIMIT_MB


def peak_bytes(model, size):
    job = model(size, "graph")
    tracemalloc.start()
    try:
        scaling.lower(*job, True)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("model", "size"), [(scaling.leaves, 15), (scaling.layers, 1)])
def test_the_memory_of_a_trace_grows_linearly(model, size):
    scaling.lower(*model(1, "graph"), True)
    small, large = (peak_bytes(model, n) for n in (size, 4 * size))
    assert large < 6 * small
