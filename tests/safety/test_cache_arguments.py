"""An argument that holds no tensor is static, even if the code stores tensors on it."""

import pytest
import torch

from jaxtorch_prim import make_primitive
from support import assert_close, lasting_log, normal


class Cache:
    def __init__(self):
        self.layers = [{"keys": []}]


def test_reading_what_an_earlier_call_stored_is_an_error_and_not_a_stale_result():
    def running_sum(x, cache):
        cache.layers[0]["keys"].append(x)
        return torch.stack(cache.layers[0]["keys"]).sum(0)

    f, cache, x = make_primitive(running_sum), Cache(), normal(3)
    with pytest.raises(RuntimeError, match=r"changes 'args\[1\].layers\[0\]\['keys'\]'"):
        f(x, cache)
    assert cache.layers == [{"keys": []}]


@pytest.mark.filterwarnings("error::UserWarning")
def test_scratch_space_works_and_is_not_traced_for_every_call():
    runs, note = lasting_log()

    def square(x, scratch):
        note(None)
        scratch.last = x
        return scratch.last**2

    f, scratch = make_primitive(square), Cache()
    f(normal(3), scratch)
    traces = len(runs)
    for seed in range(4):
        assert_close(f(normal(3, seed=seed), scratch), normal(3, seed=seed) ** 2)
    assert len(runs) == traces + 4
