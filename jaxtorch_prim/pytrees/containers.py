"""Takes one container apart, by the way that its class or a registry gives."""

import collections
import dataclasses
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import torch

from jaxtorch_prim._compat.exchange import torch_pytree_node
from jaxtorch_prim.objects import instances
from jaxtorch_prim.objects.instances import Attribute
from jaxtorch_prim.objects.walk import holds
from jaxtorch_prim.pytrees import wrapped_tensors
from jaxtorch_prim.pytrees.skeleton import Build, StaticValue


class Parts(NamedTuple):
    """`build(kind, keys, items)` makes the container again. An object has no `build`."""

    build: Build | None
    kind: Any
    keys: Sequence[Any]
    items: Sequence[Any]


class Packed:
    """Stands in JAX for a tensor subclass, or another class that refuses to hold arrays.

    It becomes the real thing again in torch code, and through `to_torch`.
    """

    def __init__(self, parts: Parts) -> None:
        self.parts = parts

    def __getattr__(self, name: str) -> Any:
        parts = vars(self).get("parts")
        if parts is None or name not in parts.keys:
            raise AttributeError(name)
        return parts.items[parts.keys.index(name)]

    def __repr__(self) -> str:
        return f"Packed({dict(zip(self.parts.keys, self.parts.items, strict=True))})"


# The classes that this package has registered with JAX.
REGISTERED: set[type] = set()


def split(tree: Any) -> Parts | None:
    """Returns None for a value that is no container, and may yet be an object."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return Parts(build_sequence, kind, range(len(tree)), tree)
    if kind is dict or kind is collections.OrderedDict:
        return Parts(build_mapping, kind, list(tree), list(tree.values()))
    if tree is None or isinstance(tree, (type, torch.nn.Module, torch.Size)):
        return None
    if kind is Packed:
        return tree.parts
    if isinstance(tree, torch.Tensor):
        return _split_subclass(tree)
    is_namedtuple = _is_namedtuple(tree)
    if kind not in REGISTERED and jax.tree_util.is_tree_node(kind):
        if kind is collections.defaultdict:
            return Parts(_build_defaultdict, tree.default_factory, list(tree), list(tree.values()))
        items, treedef = jax.tree.flatten(tree, is_leaf=lambda item: item is not tree)
        if not (is_namedtuple and [*map(id, tree)] == [*map(id, items)]):
            return Parts(_build_pytree, treedef, range(len(items)), items)
    if is_namedtuple:
        return Parts(build_namedtuple, kind, range(len(tree)), tree)
    if isinstance(tree, dict) and dataclasses.is_dataclass(tree):
        return Parts(build_model_output, kind, list(tree), list(tree.values()))
    if not isinstance(tree, (tuple, collections.deque)) and (node := torch_pytree_node(kind)):
        items, context = node.flatten_fn(tree)
        static = StaticValue(context, (kind.__name__,))
        return Parts(build_registered, (kind, static), range(len(items)), items)
    if instances.base_of(kind) in (dict, collections.OrderedDict, list) and _has_attributes(tree):
        return None
    if isinstance(tree, (tuple, list)):
        return Parts(build_sequence, kind, range(len(tree)), tree)
    if isinstance(tree, (dict, collections.UserDict)):
        return Parts(build_mapping, kind, list(tree), list(tree.values()))
    return None


def split_in_object(tree: Any, is_known: Any) -> Parts | None:
    """Takes apart what may refer to an object that is being rebuilt, and what code may change."""
    kind = type(tree)
    if kind is collections.deque:
        return Parts(_build_deque, tree.maxlen, range(len(tree)), list(tree))
    if kind is set:
        return Parts(build_sequence, kind, range(len(tree)), sorted(tree, key=repr))
    if kind is weakref.ref and is_known(tree()):
        return Parts(_build_reference, kind, [Attribute("referent")], [tree()])
    if kind is types.MethodType and is_known(tree.__self__):
        return Parts(_build_method, tree.__func__, [Attribute("__self__")], [tree.__self__])
    return None


def has_own_constructor(namedtuple: type) -> bool:
    return any("__new__" in vars(c) and "_fields" not in vars(c) for c in namedtuple.__mro__[:-2])


def is_unregistered_namedtuple(tree: Any) -> bool:
    return _is_namedtuple(tree) and type(tree) not in REGISTERED and has_own_constructor(type(tree))


def _is_namedtuple(tree: Any) -> bool:
    return isinstance(tree, tuple) and hasattr(type(tree), "_fields")


def _has_attributes(tree: Any) -> bool:
    return any(type(key) is Attribute for key, _ in instances.contents(tree))


def _split_subclass(tensor: Any) -> Parts | None:
    if not wrapped_tensors.is_wrapper(tensor):
        return None
    names, context = tensor.__tensor_flatten__()
    layout = StaticValue(context, (type(tensor).__name__,)), tuple(tensor.shape), tensor.stride()
    items = wrapped_tensors.inner_tensors(tensor, names)
    return Parts(build_subclass, (type(tensor), *layout), [*map(Attribute, names)], items)


def build_sequence(kind: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    return kind(items)


def build_namedtuple(kind: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    # Past its own __new__, which may expect tensors.
    return tuple.__new__(kind, items)


def build_mapping(kind: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    return kind(dict(zip(keys, items, strict=True)))


def build_model_output(kind: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    """A dataclass that is also a dict of its fields, as Hugging Face's results are."""
    names = (Attribute(key) for key in keys)
    return instances.filled(instances.blank(kind), [*keys, *names], [*items, *items])


def build_registered(kind: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    try:
        return torch_pytree_node(kind[0]).unflatten_fn(list(items), kind[1].value)
    except Exception:
        if holds(list(items), lambda item: isinstance(item, torch.Tensor)):
            raise
        return Packed(Parts(build_registered, kind, keys, items))


def build_subclass(kind: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    if not all(isinstance(item, torch.Tensor) for item in items):
        return Packed(Parts(build_subclass, kind, keys, items))
    subclass, context, shape, strides = kind
    inner = dict(zip(map(str, keys), items, strict=True))
    return wrapped_tensors.wrapper(subclass, inner, context.value, shape, strides)


def _build_defaultdict(factory: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    return collections.defaultdict(factory, zip(keys, items, strict=True))


def _build_deque(longest: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    return collections.deque(items, longest)


def _build_reference(kind: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    return weakref.ref(items[0])


def _build_method(function: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    return types.MethodType(function, items[0])


def _build_pytree(treedef: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    made = treedef.unflatten(items)
    # It is slow to import, and nobody has its arrays until it has been.
    sparse = sys.modules.get("jax.experimental.sparse")
    if sparse and items and isinstance(items[0], torch.Tensor):
        if isinstance(made, sparse.BCOO):
            return wrapped_tensors.sparse_from_bcoo(made.data, made.indices, made.shape)
        if isinstance(made, sparse.BCSR):
            parts = made.data, made.indices, made.indptr
            return wrapped_tensors.sparse_from_bcsr(*parts, made.shape)
    return made


# JAX sees each item of the first kind. The second kind is like an object, with static parts.
CONTAINER_BUILDS = build_sequence, build_namedtuple, build_mapping, build_model_output
OBJECT_BUILDS = build_registered, build_subclass
