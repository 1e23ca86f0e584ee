"""Takes arguments and results apart, and puts them together again.

JAX's own pytrees sort dictionaries, whose order torch code may rely on, and know neither plain
dataclasses, `torch.return_types` nor Hugging Face's `ModelOutput`.
"""

import collections
import dataclasses
import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import torch

from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError

MAX_DEPTH = 100

Path = tuple[Hashable, ...]

_registered_here: set[type] = set()


class Branch(NamedTuple):
    """A container without its contents. A leaf is None, and anything else is a StaticValue."""

    build: Callable[[Any, Sequence[Any], Sequence[Any]], Any]
    kind: Any
    keys: tuple[Any, ...]
    # The keys 1 and True are equal, but torch code can tell them apart.
    key_types: tuple[type, ...]
    children: tuple[Any, ...]


class StaticValue:
    """A value that is equal only to one of the same type: 1, 1.0 and True all differ."""

    def __init__(self, value: Any, path: Path) -> None:
        self.value = value
        # By their text, since 0.0 equals -0.0 and NaN equals nothing.
        self._key = type(value), repr(value) if isinstance(value, (float, complex)) else value
        self._is_pickled = False
        try:
            self._hash = hash(self._key)
        except TypeError:
            self._is_pickled = True
            self._key = type(value), _pickled(value, path)
            self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StaticValue) or self._key != other._key:
            return False
        # A trace holds on to its own object, which the user may have changed since.
        is_other_object = self._is_pickled and self.value is not other.value
        return not is_other_object or pickle.dumps(self.value) == pickle.dumps(other.value)


def _pickled(value: Any, path: Path) -> bytes:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidTypeError(
            f"{show(path)} is a {type(value).__name__}: no array, so it is static, but it can be "
            "neither hashed nor pickled. Make it hashable, or close over it."
        ) from error


def show(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def flatten(
    tree: Any, is_leaf: Callable[[Any], bool], path: Path, leaves: dict[Path, Any]
) -> Branch | StaticValue | None:
    """Returns a hashable skeleton, and adds the leaves to `leaves`."""
    if is_leaf(tree):
        leaves[path] = tree
        return None
    if (parts := _split(tree)) is None:
        if type(tree).__module__ == "transformers.cache_utils":
            # As a static value, it would stay as the first trace saw it.
            raise InvalidTypeError(
                f"{show(path)} is a {type(tree).__name__}, which the model updates in place, where "
                "JAX cannot follow. Pass its keys and values as arrays, and build the cache from "
                "them in method=lambda module, *args: ..."
            )
        if isinstance(tree, jax.Ref):
            raise InvalidTypeError(
                f"{show(path)} is a jax.Ref, and torch code takes only values. Pass ref[...], and "
                "write the result back."
            )
        return StaticValue(tree, path)
    if len(path) > MAX_DEPTH:
        raise InvalidValueError(
            f"{show(path[:4])}... is nested more than {MAX_DEPTH} deep, or contains itself. "
            "Flatten it, or close over it."
        )
    build, kind, keys, items = parts
    count = len(leaves)
    children = [flatten(x, is_leaf, (*path, k), leaves) for k, x in zip(keys, items, strict=True)]
    # A settings object keeps its identity, and whatever it holds beside its fields.
    if len(leaves) == count and build is _build_object and kind.__hash__ is object.__hash__:
        return StaticValue(tree, path)
    key_types = () if type(keys) is range else tuple(map(type, keys))
    return Branch(build, kind, tuple(keys), key_types, tuple(children))


def unflatten(skeleton: Branch | StaticValue | None, leaves: Iterator[Any]) -> Any:
    if skeleton is None:
        return next(leaves)
    if isinstance(skeleton, StaticValue):
        return skeleton.value
    items = [unflatten(child, leaves) for child in skeleton.children]
    return skeleton.build(skeleton.kind, skeleton.keys, items)


def statics(skeleton: Branch | StaticValue | None, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(skeleton, StaticValue) and skeleton.value is not None:
        yield path, skeleton.value
    elif isinstance(skeleton, Branch):
        for key, child in zip(skeleton.keys, skeleton.children, strict=True):
            yield from statics(child, (*path, key))


def register_with_jax(skeleton: Branch | StaticValue | None) -> None:
    """Lets the containers in a result pass through `jax.jit`."""
    if not isinstance(skeleton, Branch):
        return
    kind, build = skeleton.kind, skeleton.build
    needs_it = build in (_build_sequence, _build_mapping, _build_object, _build_model_output)
    if needs_it and not jax.tree_util.is_tree_node(kind):
        _registered_here.add(kind)
        is_sequence = build is _build_sequence
        entry = jax.tree_util.SequenceKey if is_sequence else jax.tree_util.DictKey

        def flatten_with_keys(tree: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            _, _, keys, items = _split(tree) or (None, None, (), ())
            return [(entry(k), x) for k, x in zip(keys, items, strict=True)], tuple(keys)

        jax.tree_util.register_pytree_with_keys(
            kind, flatten_with_keys, lambda keys, items: build(kind, keys, list(items))
        )
    for child in skeleton.children:
        register_with_jax(child)


def is_container(value: Any) -> bool:
    return _split(value) is not None


def _split(tree: Any) -> tuple[Any, Any, Sequence[Any], Sequence[Any]] | None:
    """How to rebuild a container, its keys and its items. None for anything else."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return _build_sequence, kind, range(len(tree)), tree
    if kind is dict or kind is collections.OrderedDict:
        return _build_mapping, kind, list(tree), list(tree.values())
    if tree is None or isinstance(tree, (type, torch.nn.Module, torch.Size)):
        return None
    if kind not in _registered_here and jax.tree_util.is_tree_node(kind):
        if kind is collections.defaultdict:
            return _build_defaultdict, tree.default_factory, list(tree), list(tree.values())
        items, treedef = jax.tree.flatten(tree, is_leaf=lambda item: item is not tree)
        # JAX would rebuild a named tuple with its own `__new__`, which may expect tensors.
        if hasattr(kind, "_fields") and isinstance(tree, tuple) and _same_items(tree, items):
            return _build_namedtuple, kind, range(len(tree)), tree
        return _build_pytree, treedef, range(len(items)), items
    if isinstance(tree, (tuple, list)):
        return _build_sequence, kind, range(len(tree)), tree
    if isinstance(tree, (dict, collections.UserDict)):
        build = _build_model_output if dataclasses.is_dataclass(tree) else _build_mapping
        return build, kind, list(tree), list(tree.values())
    if dataclasses.is_dataclass(tree):
        fields = (field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name))
        names = list(dict.fromkeys([*fields, *getattr(tree, "__dict__", ())]))
        return _build_object, kind, names, [getattr(tree, name) for name in names]
    return None


def _same_items(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return [*map(id, a)] == [*map(id, b)]


def _build_sequence(kind: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    return kind(items)


def _build_namedtuple(kind: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    return kind._make(items)


def _build_mapping(kind: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    return kind(dict(zip(keys, items, strict=True)))


def _build_defaultdict(factory: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    return collections.defaultdict(factory, zip(keys, items, strict=True))


def _build_pytree(treedef: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    return treedef.unflatten(items)


def _build_object(kind: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    # Past __init__ and __post_init__, which expect tensors.
    made = kind.__new__(kind)
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(made, name, item)
    return made


def _build_model_output(kind: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    made = _build_object(kind, keys, items)
    base: Any = collections.OrderedDict if isinstance(made, collections.OrderedDict) else dict
    for name, item in zip(keys, items, strict=True):
        base.__setitem__(made, name, item)
    return made
