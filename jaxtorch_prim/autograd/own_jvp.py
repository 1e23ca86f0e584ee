"""Forward mode for code with a Function that has its own `jvp`, and an opaque `backward`.

Torch drops what a Function has saved for its `jvp` as soon as `apply` returns. So the code runs in
torch's forward mode, once for each direction. That mode ignores hooks, `no_grad` and other custom
backwards, so its result is checked against reverse mode.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from jaxtorch_prim._compat.torch_tensors import function_of
from jaxtorch_prim.autograd.linear_maps import or_zeros, pulled_probes
from jaxtorch_prim.autograd.linearity import require_adjoint
from jaxtorch_prim.autograd.pullback import Pullback, autograd_nodes, tracked
from jaxtorch_prim.errors import DerivativeError, TracingError
from jaxtorch_prim.guard.facts import Discovery
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.tracing.recorder import Recorder

# Torch has one level of forward mode for all threads.
_LEVEL = threading.RLock()
_DISAGREES = (
    "A Function's backward cannot be differentiated, and torch's forward mode, which uses its jvp, "
    "disagrees with reverse mode. Make its jvp the transpose of its backward. Forward mode also "
    "ignores hooks and no_grad, so use detach in their place. jax.grad and jax.vjp work."
)


@contextlib.contextmanager
def falling_back_to_own_jvp(guard: OperatorGuard, outputs: Tensors) -> Iterator[None]:
    """Starts the run again if transposing reverse mode fails, and a Function has a `jvp`."""
    try:
        if guard.facts.uses_own_jvp:
            raise guard.stop(_cannot_record())
        yield
    except Discovery:
        raise
    except Exception:
        if guard.facts.uses_own_jvp or not any(map(_has_own_jvp, autograd_nodes(outputs))):
            raise
        raise guard.discover_instead(uses_own_jvp=True) from None


def in_forward_mode(
    guard: OperatorGuard,
    run: Callable[[Tensors], Tensors],
    inputs: Tensors,
    wrt: Sequence[int],
    tangents: Tensors,
) -> Tensors:
    """Returns the tangents of `run(inputs)`, given those of the inputs at `wrt`."""
    if isinstance(guard, Recorder):
        raise guard.stop(_cannot_record())
    duals = tracked(guard, inputs, wrt)
    leaves = [duals[i] for i in wrt]
    with _LEVEL, forward_ad.dual_level():
        for i, tangent in zip(wrt, tangents, strict=True):
            # Copies, so that the code may write to them.
            duals[i] = forward_ad.make_dual(duals[i].clone(), tangent.clone())
        try:
            outputs = run(duals)
        except NotImplementedError as error:
            raise DerivativeError(
                "A Function's backward cannot be differentiated, so its jvp is used, in torch's "
                f"forward mode. But other code here lacks that ({error}). jax.grad and jax.vjp "
                "work."
            ) from error
        results = or_zeros([forward_ad.unpack_dual(y).tangent for y in outputs], outputs)
    cotangents, gradients = pulled_probes(Pullback(guard, outputs, leaves))
    require_adjoint(guard, (results, cotangents), (tangents, gradients), _DISAGREES)
    return results


def _cannot_record() -> TracingError:
    return TracingError("it needs a Function's own jvp, as its backward cannot be differentiated")


def _has_own_jvp(node: Any) -> bool:
    function = function_of(node)
    return function is not None and function.jvp is not torch.autograd.Function.jvp
