"""Turns a JAX function into a torch function."""

import functools
import re
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jaxtorch_prim._compat.exchange import hidden_from_dynamo
from jaxtorch_prim.errors import InvalidTypeError, UnsupportedCodeError
from jaxtorch_prim.exchange.arrays import check_layout, replaced, to_jax
from jaxtorch_prim.exchange.dtypes import shared_dtype_name
from jaxtorch_prim.exchange.narrowing import copy_numpy, jax_dtype_name
from jaxtorch_prim.jax_in_torch.autograd import JaxCall, apply
from jaxtorch_prim.jax_in_torch.flat_function import Arrays, FlatFunction
from jaxtorch_prim.jax_in_torch.nesting import jax_allowed
from jaxtorch_prim.pytrees.structure import as_pytree, is_tensor_or_array

# Compiled code is kept for this many signatures of each function.
_MAX_SIGNATURES = 256


class _Operand(NamedTuple):
    is_tensor: bool
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool = False


class _Static(NamedTuple):
    value: Any
    # Equal values can behave differently: 1, 1.0 and True, or 0.0 and -0.0.
    kind: type
    spelling: str


class _Traced(NamedTuple):
    function: FlatFunction
    result_structure: Any
    # The results that are typed random keys, and their kinds. Torch has no such dtype.
    keys: dict[int, Any]


# By the id of each function that is alive.
_traces: dict[int, Callable[..., _Traced]] = {}


def make_torch_function(jax_fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a JAX function so that it takes and returns torch tensors, inside torch's autograd.

    ```python
    slope = torch.func.grad(make_torch_function(jnp.sin))
    assert slope(torch.tensor(0.0)) == 1
    ```

    Args:
        jax_fn: A function from pytrees to a pytree. Tensors among its arguments are differentiable.
            JAX and NumPy arrays, such as a random key, are passed on without gradients. Any other
            argument is static: it must be hashable, and each new value compiles again.

    Raises:
        InvalidTypeError: In a call, an argument or result cannot be converted.
        UnsupportedCodeError: The function updates an argument in place. Return the new state.
    """
    if not callable(jax_fn):
        raise InvalidTypeError(
            f"make_torch_function needs a function, and got {type(jax_fn).__name__}."
        )

    trace = _traces_of(jax_fn)

    # A jitted function's attributes, such as `lower`, would not work on tensors.
    @functools.wraps(jax_fn, updated=())
    @hidden_from_dynamo
    def torch_function(*args: Any, **kwargs: Any) -> Any:
        pairs, structure = jax.tree.flatten_with_path((args, kwargs))
        if not all(is_tensor_or_array(leaf) for _, leaf in pairs):
            tree = as_pytree((args, kwargs), is_tensor_or_array)
            pairs, structure = jax.tree.flatten_with_path(tree)
        tensors, names, constants, signature = [], [], [], []
        for path, leaf in pairs:
            where = ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
            if isinstance(leaf, np.ndarray):
                leaf = copy_numpy(leaf, where)
            signature.append(_describe(leaf, where))
            if isinstance(leaf, torch.Tensor):
                tensors.append(leaf)
                names.append(where)
            elif isinstance(leaf, jax.Array | np.ndarray):
                constants.append(leaf)
        x64 = jax.enable_x64.value
        with jax_allowed():
            function, result_structure, keys = trace(structure, tuple(signature), x64)
        results: list[Any] = list(apply(JaxCall(function, constants, x64, jax_fn, names), tensors))
        for i, kind in keys.items():
            results[i] = jax.random.wrap_key_data(to_jax(results[i], copy=True), dtype=kind)
        return result_structure.unflatten(results)

    return torch_function


def _traces_of(jax_fn: Callable[..., Any]) -> Callable[..., _Traced]:
    """All wrappers of one function share its compiled code, as with `jax.jit`."""
    key, traces = id(jax_fn), _traces
    if key in traces:
        return traces[key]
    try:
        target: Any = weakref.proxy(jax_fn, lambda _: traces.pop(key, None))
    except TypeError:  # An object with slots.
        target = jax_fn

    @functools.lru_cache(maxsize=_MAX_SIGNATURES)
    def trace(structure: Any, signature: tuple[_Operand | _Static, ...], x64: bool) -> _Traced:
        return _trace(target, structure, signature)

    return trace if target is jax_fn else traces.setdefault(key, trace)


def _describe(leaf: Any, where: str) -> _Operand | _Static:
    if isinstance(leaf, torch.Tensor):
        check_layout(leaf, where)
        return _Operand(True, tuple(leaf.shape), jax_dtype_name(leaf.dtype, where))
    if isinstance(leaf, jax.core.Tracer):
        raise InvalidTypeError(
            f"{where} is a JAX tracer. Inside jit, grad or vmap, call the JAX function itself."
        )
    if isinstance(leaf, jax.Array | np.ndarray):
        return _Operand(False, leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False))
    try:
        hash(leaf)
    except TypeError:
        raise InvalidTypeError(
            f"{where} is a {type(leaf).__name__}, which is neither an array nor hashable. Make it "
            "hashable, or close over it."
        ) from None
    return _Static(
        leaf, type(leaf), repr(leaf) if isinstance(leaf, float | complex | np.inexact) else ""
    )


def _trace(
    jax_fn: Callable[..., Any], structure: Any, signature: tuple[_Operand | _Static, ...]
) -> _Traced:
    statics = [entry.value if isinstance(entry, _Static) else None for entry in signature]
    operands = {i: entry for i, entry in enumerate(signature) if isinstance(entry, _Operand)}
    constant_positions = [i for i, entry in operands.items() if not entry.is_tensor]
    tensor_positions = [i for i, entry in operands.items() if entry.is_tensor]

    # Every derived function calls this one, so `jax_fn` itself is traced once.
    @jax.jit
    def structured(constants: Arrays, arrays: Arrays) -> Any:
        leaves = replaced(statics, constant_positions + tensor_positions, [*constants, *arrays])
        args, kwargs = structure.unflatten(leaves)
        try:
            result = jax_fn(*args, **kwargs)
        except TypeError as error:
            if re.search(r"Tensor.*Tracer|Tracer.*Tensor", str(error)):
                error.add_note(
                    "make_torch_function runs a JAX function, on JAX's arrays, which torch's "
                    "functions do not take. To call torch code from JAX, use make_primitive."
                )
            raise
        _refuse_updates(structure.unflatten(leaves), (args, kwargs))
        return result

    def flat(constants: Arrays, arrays: Arrays) -> Arrays:
        leaves = jax.tree.leaves(structured(list(constants), list(arrays)))
        return [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in leaves]

    specs = {
        i: jax.ShapeDtypeStruct(entry.shape, entry.dtype, weak_type=entry.weak_type)
        for i, entry in operands.items()
    }
    results = structured.eval_shape(
        [specs[i] for i in constant_positions], [specs[i] for i in tensor_positions]
    )
    pairs, result_structure = jax.tree.flatten_with_path(results)
    for path, result in pairs:
        if not _is_key(result):
            shared_dtype_name(result.dtype, f"result{jax.tree_util.keystr(path)}")
    keys = {i: result.dtype for i, (_, result) in enumerate(pairs) if _is_key(result)}
    return _Traced(FlatFunction(flat), result_structure, keys)


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _refuse_updates(before: Any, after: Any) -> None:
    """The function sees a copy of an object such as an NNX module, so its updates would be lost."""
    now = dict(jax.tree.leaves_with_path(after))
    for path, leaf in jax.tree.leaves_with_path(before):
        is_attribute = any(isinstance(key, jax.tree_util.GetAttrKey) for key in path)
        if is_attribute and now.get(path, leaf) is not leaf:
            raise UnsupportedCodeError(
                f"The JAX function updates {('args', 'kwargs')[path[0].idx]}"
                f"{jax.tree_util.keystr(path[1:])} in place, and that change would be lost. Pass "
                "the state as arrays and return its new value, as nnx.split and nnx.merge allow."
            )
