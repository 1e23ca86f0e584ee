"""A Flax NNX or Equinox model as a torch module."""

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import torch
from torch import nn

from jaxtorch_prim.exchange.arrays import to_torch
from jaxtorch_prim.jax_in_torch.jax_models import Modes, Path, taken_apart
from jaxtorch_prim.jax_in_torch.recomputation import RandomState
from jaxtorch_prim.jax_in_torch.torch_function import make_torch_function


def make_torch_module(model: Any) -> nn.Module:
    """Makes a `torch.nn.Module` that holds copies of a JAX model's arrays, and runs it on them.

    ```python
    import equinox as eqx

    module = make_torch_module(eqx.nn.Linear(3, 2, key=jax.random.key(0)))
    assert module(module.weight[0]).requires_grad
    ```

    Args:
        model: An `nnx.Module`, an `eqx.Module`, or the pair that `eqx.nn.make_with_state` returns.
            It is not changed.

    Raises:
        InvalidTypeError: The model is none of those.
    """
    return JaxModule(model)


class JaxModule(nn.Module):
    """Pickles name this class."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        code, leaves, self.training = taken_apart(model)
        self._function = _Function(code, [leaf.array.dtype for leaf in leaves])
        self._label = type(model[0] if isinstance(model, tuple) else model).__name__
        # Until a mode is set, the model's layers keep their own, which may differ.
        self._first_mode: bool | None = self.training
        self._places: list[tuple[str, str]] = []
        owners: dict[tuple[str, ...], tuple[str, nn.Module]] = {(): ("", self)}
        for path, array, is_parameter in leaves:
            for end in range(1, len(path)):
                if path[:end] not in owners:
                    prefix, parent = owners[path[: end - 1]]
                    name, part = _free_name(parent, path[end - 1]), _Part(path[:end])
                    parent.add_module(name, part)
                    owners[path[:end]] = f"{prefix}.{name}".removeprefix("."), part
            prefix, owner = owners[path[:-1]]
            name, tensor = _free_name(owner, path[-1]), to_torch(_stored(array), copy=True)
            if is_parameter:
                owner.register_parameter(name, nn.Parameter(tensor))
            else:
                owner.register_buffer(name, tensor)
            self._places.append((prefix, name))

    def extra_repr(self) -> str:
        return self._label

    def train(self, mode: bool = True) -> Self:
        self._first_mode = None
        return super().train(mode)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = [getattr(self.get_submodule(prefix), name) for prefix, name in self._places]
        mode = None if self.training == self._first_mode else self.training
        modes: list[tuple[Path, bool]] = [] if mode is None else [((), mode)]
        modes += _modes_of_parts(self, mode)
        seed = None
        if self._function.code.takes_key and "key" not in kwargs:
            # `torch.vmap` forbids a draw by default, and most such models never use their key.
            with contextlib.suppress(RuntimeError):
                device = tensors[0].device if tensors else "cpu"
                seed = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)
        result, changed = self._function.random_state.run(
            lambda tensors: self._function.call(tensors, modes, seed, args, kwargs), tensors
        )
        with torch.no_grad():
            for position, value in changed.items():
                tensors[position].copy_(value)
        return result


class _Part(nn.Module):
    """Holds the arrays of one part of the model, and its mode once one is set."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._jax_path, self._has_mode = path, False

    def train(self, mode: bool = True) -> Self:
        self._has_mode = True
        return super().train(mode)


def _modes_of_parts(module: nn.Module, mode: bool | None) -> Iterator[tuple[Path, bool]]:
    """Yields each part that has been given another mode than the part around it."""
    for part in module.children():
        if isinstance(part, _Part):
            own = part.training if part._has_mode else mode
            if own is not None and own != mode:
                yield part._jax_path, own
            yield from _modes_of_parts(part, own)


class _Function:
    """The part that never changes, which copies of a module share."""

    def __init__(self, code: Any, dtypes: Sequence[Any]) -> None:
        self.code, self._dtypes = code, dtypes
        self.call = make_torch_function(self._run)
        is_random = [_is_key(dtype) or dtype == jnp.uint32 for dtype in dtypes]
        has_keys = any(map(_is_key, dtypes))
        self.random_state = RandomState([i for i, x in enumerate(is_random) if x and has_keys])

    def _run(self, stored: Any, modes: Modes, seed: Any, args: Any, kwargs: Any) -> Any:
        arrays = [*map(_restored, stored, self._dtypes)]
        if seed is not None:
            kwargs = kwargs | {"key": jax.random.fold_in(jax.random.key(seed[0]), seed[1])}
        result, after = self.code.run(arrays, modes, args, kwargs)
        return result, {i: _stored(x) for i, x in enumerate(after) if x is not arrays[i]}

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __getstate__(self) -> bytes:
        # Layers hold lambdas, and functions such as `jax.nn.relu`, which pickle cannot name.
        import cloudpickle

        return cloudpickle.dumps((self.code, self._dtypes))

    def __setstate__(self, state: bytes) -> None:
        _Function.__init__(self, *pickle.loads(state))


def _free_name(owner: nn.Module, name: str) -> str:
    """Torch refuses a dot, and the name of a module's own member, such as `type`."""
    name = name.replace(".", "_")
    while not name or hasattr(owner, name):
        name += "_"
    return name


def _is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def _stored(array: Any) -> jax.Array:
    """Torch has no keys, and can do little with uint32, so those become int32."""
    array = jax.random.key_data(array) if _is_key(jnp.result_type(array)) else jnp.asarray(array)
    return array.view(jnp.int32) if array.dtype == jnp.uint32 else array


def _restored(array: jax.Array, dtype: Any) -> jax.Array:
    if _is_key(dtype):
        return jax.random.wrap_key_data(array.view(jnp.uint32), dtype=dtype)
    return array.view(dtype) if dtype == jnp.uint32 else array
