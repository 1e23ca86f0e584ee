"""State that only another wrapper, or only a rare branch, brings to light."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from jaxtorch_prim import errors, make_primitive
from support import AT_ANY_TIME, DEVICE, assert_close, tensor

X = np.float32([1, 2, 3])


class Gate(nn.Module):
    def __init__(self, initial):
        super().__init__()
        self.w, self.loss = nn.Parameter(torch.ones(3, device=DEVICE)), initial

    def forward(self, x):
        self.loss = (self.w * x).sum()
        return self.w * x

    def penalised(self, x):
        return x.sum() + self.loss

    def doubled(self, x):
        return 2 * self(x) + self.loss


@pytest.mark.parametrize("initial", [0.0, torch.zeros((), device=DEVICE)], ids=["float", "tensor"])
@pytest.mark.parametrize("was_called_before", [False, True])
def test_a_value_that_one_wrapper_leaves_for_another_is_refused(
    initial, was_called_before, any_backend, jit
):
    module = Gate(initial)
    f, g = (make_primitive(module, method=m, backend=any_backend) for m in ("forward", "penalised"))
    if was_called_before:
        assert g(X) == 6
    with pytest.raises(errors.UnsupportedCodeError, match=r"leaves in 'loss'.*Return that value"):
        jit(lambda x: (f(x), g(x)))(X)
    assert module.loss is initial


def test_wrappers_that_each_set_what_they_read_are_accepted(any_backend, jit):
    module = Gate(0.0)
    f, g = (make_primitive(module, method=m, backend=any_backend) for m in ("forward", "doubled"))
    assert_close(jit(lambda x: (f(x), g(x), f(x)))(X), (X, 2 * X + 6, X))


class Rare(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.gain, self.count, self.table = step, 1.0, 0, None

    def forward(self, x):
        if x.sum() > 5:
            x = self.step(self, x)
        return x * self.gain


def grows(module, x):
    module.gain *= 2
    return x


def counts_to_three(module, x):
    module.count += 1
    return x * 2 if module.count == 3 else x


def counts(module, x):
    module.count += 1
    return x + 1


def caches(module, x):
    if module.table is None:
        module.table = torch.arange(3, device=x.device)
    return x + module.table


OPTIONS = {
    "auto": {},
    "eager": {"backend": "eager"},
    "out_shapes": {"backend": "eager", "out_shapes": lambda x: x},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("step", [grows, counts_to_three])
def test_state_on_a_branch_that_the_trial_missed_is_refused(step, options):
    module = Rare(step)
    compiled = jax.jit(make_primitive(module, **OPTIONS[options]))
    for _ in range(2):
        assert_close(compiled(-X), -X)
        with pytest.raises(AT_ANY_TIME, match="a later call would return something else"):
            compiled(X).block_until_ready()
    assert (module.gain, module.count) == (1, 0)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("step", [counts, caches])
def test_a_harmless_change_on_such_a_branch_is_accepted(step, options):
    f = make_primitive(Rare(step), **OPTIONS[options])
    step_and_gradient = jax.jit(jax.value_and_grad(lambda x: f(x).sum()))
    for x in -X, X, X:
        assert_close(step_and_gradient(x), (Rare(step)(tensor(x)).sum(), np.ones(3)))


def test_a_direct_call_checks_such_a_branch_after_a_trace_has_passed_the_usual_one():
    class Keeps(Rare):
        def forward(self, x):
            self.latest = x
            return super().forward(x)

    f = make_primitive(Keeps(grows))
    for _ in range(2):
        assert_close(f(-X), -X)
        with pytest.raises(errors.UnsupportedCodeError, match="changes 'gain'"):
            f(X)


class FillsOnARareBranch(nn.Module):
    cache = None

    def forward(self, x):
        if x.sum() > 0:
            return x
        if self.cache is None:
            self.cache = x.detach().clone()
        return x * self.cache


@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_a_cache_of_the_arguments_on_a_rare_branch_is_refused(backend):
    f = jax.jit(make_primitive(FillsOnARareBranch(), backend=backend))
    assert f(jnp.ones(2)).tolist() == [1, 1]
    with pytest.raises(AT_ANY_TIME, match="'cache'"):
        f(-jnp.ones(2)).block_until_ready()
