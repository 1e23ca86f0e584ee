"""That a thread waits for its GPU's earlier work before it takes the generators' lock.

That work may be a collective, which needs another thread that is waiting for the same lock.
"""

import threading

import jax
import numpy as np
import pytest
import torch

import journal
from jaxtorch_prim import make_primitive
from jaxtorch_prim.ir.draws import GLOBAL_GENERATORS
from steps import key, recorded, zeros


def rewinds_the_generator(x):
    with torch.random.fork_rng(devices=[]):
        noise = torch.rand_like(x)
    return (noise + torch.rand_like(x)).sin() * x.sum().item()


def draws_from_numpy(x):
    return x.sin() * (np.random.rand() + x.sum().item())


def streams_waited_for_without_the_lock(call):
    """Holds the lock until `call`, on another thread, has waited for a stream, or for a minute."""
    thread, streams = threading.Thread(target=call), set()
    with GLOBAL_GENERATORS:
        for attempt in range(60):
            with journal.recording() as entries:
                if not attempt:
                    thread.start()
                thread.join(1)
            assert not entries.launches("sin_kernel")
            if streams := {entry.stream for entry in entries.of("synchronise")}:
                break
    thread.join()
    return streams


@pytest.mark.parametrize("code", [rewinds_the_generator, draws_from_numpy])
def test_an_eager_call_that_borrows_the_generators_waits_first(code):
    f = make_primitive(code, backend="eager")
    step = jax.jit(lambda x, key: f(x, rng=key))
    arguments = jax.block_until_ready((zeros(4), key()))
    launches = recorded(step, *arguments, flags=False).of("launch", "sin_kernel")
    with journal.flags_read_as(False):
        streams = streams_waited_for_without_the_lock(lambda: step(*arguments))
    assert streams == {entry.stream for entry in launches}


def test_a_run_ahead_of_time_waits_first():
    f, x = make_primitive(lambda x: x.sin() * x.sum().item()), zeros(4).block_until_ready()
    assert streams_waited_for_without_the_lock(lambda: jax.eval_shape(f, x)) == {0}
