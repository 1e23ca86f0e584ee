"""OpenMP teams that outlive a call would slow every later torch operator in the process."""

import os
import sys

import pytest

from support import run_python

AMONG_JAX_CODE = """
    import os, time, jax, torch
    from jaxtorch_prim import make_primitive

    torch.set_num_threads(2)
    x = jax.numpy.ones((512, 512))

    def run(function):
        # The product makes XLA run the program on threads of its own.
        step = jax.jit(lambda x: function(x @ x))
        for _ in range(100):
            step(x).block_until_ready()

    def threads():
        return len(os.listdir("/proc/self/task"))

    run(jax.numpy.negative)
    f = make_primitive(torch.neg)
    jax.jit(f)(x).block_until_ready()
    run(jax.numpy.abs)
    before = threads()
    run(f)
    deadline = time.monotonic() + 20
    # One worker stays.
    while threads() > before + 1 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert threads() <= before + 1, (before, threads())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_calls_on_xlas_threads_leave_no_team_behind():
    run_python(AMONG_JAX_CODE, env=os.environ | {"JAX_PLATFORMS": "cpu"})
