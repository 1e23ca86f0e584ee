"""A Flax NNX or Equinox model as a pure function of a flat list of arrays.

Neither library is imported here: whoever has such a model has imported it already.
"""

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtorch_prim.errors import InvalidTypeError, UnsupportedCodeError

Path = tuple[str, ...]
# Whether the part at each path is in training mode, outermost first. Others keep their own mode.
Modes = Sequence[tuple[Path, bool]]


class Leaf(NamedTuple):
    path: Path
    array: jax.Array
    is_parameter: bool


class NnxModel:
    takes_key = False

    def __init__(self, definition: Any, structure: Any) -> None:
        self._definition, self._structure = definition, structure

    def run(
        self, arrays: Sequence[Any], modes: Modes, args: Any, kwargs: Any
    ) -> tuple[Any, list[Any]]:
        """Returns the result and the arrays afterwards."""
        nnx = sys.modules["flax.nnx"]
        model = nnx.merge(self._definition, self._structure.unflatten(arrays))
        for prefix, training in modes:
            for path, part in nnx.iter_modules(model):
                if tuple(map(str, path[: len(prefix)])) == prefix:
                    part.train() if training else part.eval()
        definition, before = nnx.split(model)
        paths = [path for path, _ in jax.tree.leaves_with_path(before)]
        result = model(*args, **kwargs)
        # What `sow` has recorded is no state.
        after = dict(jax.tree.leaves_with_path(nnx.state(model, nnx.Not(nnx.Intermediate))))
        is_same = nnx.graphdef(model) == definition or nnx.state(model, nnx.Intermediate)
        if not is_same or not after.keys() <= set(paths):
            raise UnsupportedCodeError(
                "The model adds a variable or changes a plain attribute when it is called, and a "
                "torch module cannot keep that. Make it an nnx.Variable, in __init__."
            )
        return result, [after.get(path, x) for path, x in zip(paths, arrays, strict=True)]


class EquinoxModel:
    def __init__(self, static: Any, dynamic: Any, parameters: Sequence[str]) -> None:
        # Not as a PyTreeDef, since Equinox's does not survive pickling.
        self._static, self._dynamic = static, jax.tree.map(lambda _: 0, dynamic)
        self.takes_key, self._names_state = "key" in parameters, "state" in parameters

    def run(
        self, arrays: Sequence[Any], modes: Modes, args: Any, kwargs: Any
    ) -> tuple[Any, list[Any]]:
        eqx = sys.modules["equinox"]
        dynamic, state = jax.tree.unflatten(jax.tree.structure(self._dynamic), arrays)
        model = eqx.combine(dynamic, self._static)
        for prefix, training in modes:
            model = jax.tree.map_with_path(functools.partial(_in_mode, prefix, training), model)
        if state is None:
            return model(*args, **kwargs), list(arrays)
        if self._names_state:
            pair = model(*args, **kwargs, state=state)
        else:
            pair = model(*args, state, **kwargs)
        if type(pair) is not tuple or not isinstance(pair[-1], eqx.nn.State):
            raise UnsupportedCodeError("A model that has a state must return (result, state).")
        result = pair[0] if len(pair) == 2 else pair[:-1]
        return result, jax.tree.leaves((dynamic, pair[-1]))


def _in_mode(prefix: Path, training: bool, path: Sequence[Any], leaf: Any) -> Any:
    is_flag = path[-1] == jax.tree_util.GetAttrKey("inference")
    return not training if is_flag and _names(path[: len(prefix)]) == prefix else leaf


def taken_apart(model: Any) -> tuple[NnxModel | EquinoxModel, list[Leaf], bool]:
    """Returns its code, its arrays, and whether it is in training mode."""
    nnx, eqx = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    if nnx and isinstance(model, nnx.Module) and callable(model):
        return _nnx_parts(nnx, model)
    pair = model if type(model) is tuple and len(model) == 2 else (model, None)
    if eqx and isinstance(pair[0], eqx.Module) and callable(pair[0]):
        return _equinox_parts(eqx, *pair)
    if isinstance(model, type):
        raise InvalidTypeError(
            f"make_torch_module needs an instance of {model.__name__}, not the class."
        )
    raise InvalidTypeError(
        "make_torch_module needs an nnx.Module or an eqx.Module that can be called, or the pair "
        f"that eqx.nn.make_with_state returns, and got {type(model).__name__}. For a function, use "
        "make_torch_function."
    )


def _nnx_parts(nnx: Any, model: Any) -> tuple[NnxModel, list[Leaf], bool]:
    definition, state = nnx.split(model)
    trained = {path for path, _ in jax.tree.leaves_with_path(nnx.state(model, nnx.Param))}
    pairs, structure = jax.tree.flatten_with_path(state)
    # A variable's value is its attribute, and every other step is an item of the state.
    leaves = [
        _leaf([k for k in path if not isinstance(k, jax.tree_util.GetAttrKey)], x, path in trained)
        for path, x in pairs
    ]
    flags = [
        getattr(part, name)
        for _, part in nnx.iter_modules(model)
        for name in ("deterministic", "use_running_average")
        if getattr(part, name, None) is not None
    ]
    return NnxModel(definition, structure), leaves, not flags or not all(flags)


def _equinox_parts(eqx: Any, model: Any, state: Any) -> tuple[EquinoxModel, list[Leaf], bool]:
    if state is None:
        try:
            model, state = eqx.nn.make_with_state(lambda: model)()
        except ValueError:
            raise InvalidTypeError(
                "This model came from eqx.nn.make_with_state. Pass (model, state)."
            ) from None
    dynamic, static = eqx.partition(model, eqx.is_array)
    held = jax.tree.leaves(state)
    leaves = [_leaf(path, x, True) for path, x in jax.tree.leaves_with_path(dynamic)]
    leaves += (Leaf(("state", str(i)), jnp.asarray(x), False) for i, x in enumerate(held))
    parameters = list(inspect.signature(model.__call__).parameters)
    code = EquinoxModel(static, (dynamic, state if held else None), parameters)
    paths = jax.tree.leaves_with_path(static)
    flags = [x for path, x in paths if path[-1] == jax.tree_util.GetAttrKey("inference")]
    return code, leaves, not flags or not all(flag is True for flag in flags)


def _leaf(path: Sequence[Any], value: Any, is_trained: bool) -> Leaf:
    array = jnp.asarray(value)
    return Leaf(_names(path), array, is_trained and jnp.issubdtype(array.dtype, jnp.inexact))


def _names(path: Sequence[Any]) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
