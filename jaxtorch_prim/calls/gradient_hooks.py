"""The hooks on a module's parameters run in a call of their own, which comes before the real one.

In PyTorch a hook sees a parameter's whole gradient. That call has no rows and no shards, so JAX
sums over those before it comes to the hooks. All the calls that are given the same tracer for a
parameter share its result, so JAX sums over them too.
"""

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch
from jax.extend.core import get_opaque_trace_state
from torch import nn

from jaxtorch_prim._compat.jax_internals import is_under_vmap
from jaxtorch_prim._compat.jax_tracers import beside, is_visible, reference
from jaxtorch_prim._compat.torch_tensors import gradient_hooks

Weights = Mapping[str, Any]

# By the ids of a parameter and of a live tracer for it: where its hooks ran, and their result.
_results: dict[tuple[int, int], tuple[Any, Callable[[], Any]]] = {}


@dataclasses.dataclass(frozen=True)
class HookedParameters:
    """The code of that call. It is the only code whose parameters get their hooks."""

    names: tuple[str, ...]

    def __call__(self, module: nn.Module) -> dict[str, torch.Tensor]:
        found = dict(module.named_parameters())
        return {name: found[name] for name in self.names}


def through_hooks(
    module: nn.Module,
    params: Weights,
    buffers: Weights,
    rng: Any,
    run: Callable[[HookedParameters, Weights, Any], Weights],
) -> Weights:
    """Returns `params`, after the hooks. `run(code, params, rng)` makes that call."""
    keys = {
        name: (id(parameter), id(params[name]))
        for name, parameter in module.named_parameters()
        if isinstance(params.get(name), jax.core.Tracer) and gradient_hooks(parameter)
    }
    if not keys:
        return params
    tracer, here = params[next(iter(keys))], get_opaque_trace_state()
    # A key for each row would give this call rows.
    own_rng = None if is_under_vmap() else rng
    # Inside a loop that closes over the parameters, the hooks would see each step's share.
    with beside(tracer, [*params.values(), *buffers.values()]):
        place = get_opaque_trace_state()
        known = {name: _results.get(key, (None, None)) for name, key in keys.items()}
        found = {name: get() for name, (where, get) in known.items() if get and where == place}
        if names := tuple(name for name in keys if found.get(name) is None):
            # A hook may read any weight.
            given = {**jax.lax.stop_gradient(dict(params)), **{n: params[n] for n in names}}
            has_key = place == here or is_visible(rng, tracer)
            found |= run(HookedParameters(names), given, own_rng if has_key else None)
    for name in names:
        _results[keys[name]] = place, reference(found[name])
        weakref.finalize(params[name], _results.pop, keys[name], None)
    return {**params, **found}
