"""The peers that translate torch's operators into JAX's: torchax and tojax.

Importing either changes torch or JAX for the whole process. So the runner gives each a process of
its own, and a quick run leaves them out.
"""

import copy
import functools
import importlib.util
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from bench.case import Run, Unavailable

TORCHAX = "torchax"
TOJAX = "tojax"

# Takes a dictionary of parameters and then the module's arguments, as our `apply` does.
Apply = Callable[..., Any]


def _torchax(module: nn.Module) -> Apply:
    import torchax

    state, function = torchax.extract_jax(module)
    return lambda params, *args: function(state | params, args)


def _tojax(module: nn.Module) -> Apply:
    from tojax import tojax

    # `tojax(module)` would make constants of the weights, and `functional_call` refuses tojax's
    # arrays. So a copy of the module gets them as plain attributes.
    twin = copy.deepcopy(module)
    names = {id(weight): name for name, weight in twin.named_parameters()}
    places = [
        (owner, attribute, names[id(weight)])
        for owner in twin.modules()
        for attribute, weight in owner.named_parameters(recurse=False)
    ]

    def apply(params: dict[str, Any], *args: Any) -> Any:
        for owner, attribute, name in places:
            if name in params:
                delattr(owner, attribute)
                setattr(owner, attribute, params[name])
        return twin(*args)

    return tojax(apply)


# By the name of the package.
ALL = {TORCHAX: _torchax, TOJAX: _tojax}


def contenders(module: nn.Module, set_up: Callable[[Apply], Run]) -> dict[str, Callable[[], Run]]:
    """One for each translator. `set_up` makes the run from its translation of the module."""

    def build(name: str) -> Run:
        return set_up(ALL[name](module))

    return {name: functools.partial(build, name) for name in ALL}


def require(name: str) -> None:
    """Raises Unavailable unless this translator imports. It is not imported into this process."""
    if importlib.util.find_spec(name) is None:
        raise Unavailable(f"it is not installed (`pip install {name}`)")
    if error := _import_error(name):
        raise Unavailable(f"it does not import with these versions ({error})")


@functools.cache
def _import_error(name: str) -> str | None:
    done = subprocess.run([sys.executable, "-c", f"import {name}"], capture_output=True, text=True)
    if done.returncode == 0:
        return None
    return done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
