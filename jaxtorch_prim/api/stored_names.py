"""Answers to the names that pickles from released versions hold, and that have moved since."""

import functools
import sys
import types
from typing import Any

from jaxtorch_prim.api import make_primitive
from jaxtorch_prim.backends.registry import BACKENDS
from jaxtorch_prim.calls.wrapped_code import WrappedCode
from jaxtorch_prim.jax_in_torch import jax_models, torch_module
from jaxtorch_prim.programs.origin import Options


class _Options(Options):
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, backend=BACKENDS[state["backend"]])


class _Code(WrappedCode):
    def __setstate__(self, state: dict[str, Any]) -> None:
        function = state["function"]
        is_named = isinstance(function, functools.partial) and function.func is _call_method
        vars(self).update(state, function=function.args[0] if is_named else function)


def _call_method() -> None:
    """A partial of this stood for a method's name."""


# Format 1.
vars(make_primitive)["_call_method"] = _call_method
for _name, _members in (("api.body", {"Code": _Code}), ("programs.source", {"Options": _Options})):
    _module = sys.modules[f"jaxtorch_prim.{_name}"] = types.ModuleType(f"jaxtorch_prim.{_name}")
    vars(_module).update(_members)

# Format 2.
sys.modules["jaxtorch_prim.api.torch_module"] = torch_module
sys.modules["jaxtorch_prim.interop.jax_models"] = jax_models
