"""What a layer computes beside its result, such as a router's logits or its loss.

A model gets at these through a forward hook on a part of the layer, or through an attribute that
the layer sets. The scan returns them only once the model is seen to use one.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modules import forward_hooks, hooks_with_keywords
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.modules.absent import Absent, outside_layers
from jaxtorch_prim.objects.walk import reachable
from jaxtorch_prim.scan_layers.handovers import version

# One call of a part: its path in the layer, its arguments, its keywords and its result.
Seen = tuple[str, Any, Any, Any]

# Torch's own keys for hooks count up from 0.
_KEY = -1


class NeedsInnerValues(UnsupportedCodeError):
    """The model uses an inner value, so the scan must return them."""


class Hooked(NamedTuple):
    path: str
    takes_keywords: bool


def hooked_parts(layer: nn.Module) -> tuple[Hooked, ...]:
    """Leaves out the layer itself, whose hooks run with the model's code."""
    parts = [(path, part) for path, part in layer.named_modules() if path and forward_hooks(part)]
    return tuple(Hooked(path, bool(hooks_with_keywords(part))) for path, part in parts)


def unknown(what: str) -> Absent:
    """Stands for an inner value that the scan has not returned."""
    error = functools.partial(NeedsInnerValues, outside_layers(what))
    return Absent.like(torch.empty(0), torch.device("cpu"), error)


@contextlib.contextmanager
def noting_calls(layer: nn.Module, hooked: Sequence[Hooked]) -> Iterator[list[Seen]]:
    """Yields a list that gets what the first hook of each of these parts would see."""
    seen: list[Seen] = []
    writes: list[list[tuple[int, ...]]] = []

    def note(where: Hooked, part: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        seen.append((where.path, args, kwargs if where.takes_keywords else {}, result))
        writes.append(_writes(seen[-1]))

    with contextlib.ExitStack() as stack:
        for where in hooked:
            part = layer.get_submodule(where.path)
            hooks, with_keywords = forward_hooks(part), hooks_with_keywords(part)
            hooks[_KEY], with_keywords[_KEY] = functools.partial(note, where), True
            hooks.move_to_end(_KEY, last=False)
            stack.callback(hooks.pop, _KEY)
            stack.callback(with_keywords.pop, _KEY)
        yield seen
    for call, before in zip(seen, writes, strict=True):
        # A hook that keeps the tensor would see the write, and one that computes would not.
        if _writes(call) != before:
            what = f"uses what a hook on '{call[0]}' sees, which the layer then writes to,"
            raise UnsupportedCodeError(outside_layers(what))


def run_hooks(layer: nn.Module, seen: Sequence[Seen] | None, in_scan: Collection[int]) -> list[Any]:
    """Shows the calls of a layer's parts to their hooks. None stands for calls that are unknown.

    `in_scan` has the keys of the hooks that the scan ran too. The model has just added the others.
    Returns the hooks that have changed a value.
    """
    acting = []
    if seen is None:
        paths = [where.path for where in hooked_parts(layer)]
        values = [unknown(f"uses what a hook on '{path}' sees") for path in paths]
        seen = [(path, (x,), {"": x}, x) for path, x in zip(paths, values, strict=True)]
    for path, args, kwargs, result in seen:
        part = layer.get_submodule(path)
        for key, hook in list(forward_hooks(part).items()):
            keywords = [kwargs] if key in hooks_with_keywords(part) else []
            before = _writes((args, kwargs, result))
            new = _call_hook(hook, part, args, *keywords, result)
            is_replaced = new is not None and new is not result
            acts = is_replaced or _writes((args, kwargs, result)) != before
            acting += [hook] if acts else []
            if acts and key not in in_scan:
                raise UnsupportedCodeError(
                    f"The model adds a hook that changes the result of '{path}' in each layer, "
                    "which a scan would not see. Add the hook before the call."
                )
            result = new if is_replaced else result
    return acting


def _call_hook(hook: Any, *arguments: Any) -> Any:
    try:
        return hook(*arguments)
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
        # It may have expected a tuple, say, where it got one unknown value.
        if isinstance(arguments[-1], Absent):
            raise arguments[-1].error() from error
        raise


def _writes(tree: Any) -> list[tuple[int, ...]]:
    return [version(x) for x in reachable(tree) if isinstance(x, torch.Tensor)]
