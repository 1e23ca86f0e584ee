"""Takes arguments and results apart, and makes their classes JAX pytrees.

JAX's own pytrees sort dictionaries, whose order torch code may rely on, and know none of torch's
containers. Beyond containers there is one rule: an object that holds tensors is taken apart too.
Its tensors are leaves, and the rest of it is static.
"""

import collections
import contextlib
import dataclasses
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jaxtorch_prim._compat.torch_modules import buffer_table, parameter_table
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError
from jaxtorch_prim.objects import instances
from jaxtorch_prim.objects.walk import holds
from jaxtorch_prim.pytrees import containers, stand_ins
from jaxtorch_prim.pytrees.containers import REGISTERED, Packed, Parts
from jaxtorch_prim.pytrees.skeleton import (
    Alias,
    Branch,
    Path,
    Skeleton,
    StaticPart,
    StaticValue,
    show,
    unflatten,
)
from jaxtorch_prim.pytrees.statics import Statics
from jaxtorch_prim.pytrees.wrapped_tensors import is_wrapper

MAX_DEPTH = 100
_MOST_KEPT_ALIVE = 256

IsLeaf = Callable[[Any], bool]

_registering = threading.Lock()
# The classes that torch code has returned with tensors in them. An empty one is a cache to fill.
_fillable: set[type] = {instances.Bundle}


class _Memory(NamedTuple):
    """JAX puts anything in a leaf's place: a number, a sharding, None. This says where."""

    keeper: Any
    leaf_paths: frozenset[Path]
    # What a blank object stands for, if its class refused those things.
    packed: Packed | None


_memories: dict[int, _Memory] = {}
# Where the objects of each class have held NumPy arrays as leaves. A copy of one has no memory.
_host_paths: dict[type, frozenset[Path]] = {}
_kept_alive: collections.deque[int] = collections.deque()


def is_jax_array(value: Any) -> bool:
    return isinstance(value, (jax.Array, jax.ShapeDtypeStruct))


def is_tensor_or_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_jax_array(value)


class Rules(NamedTuple):
    """What counts as a leaf."""

    # In containers and dataclasses.
    is_leaf: IsLeaf
    # In any other object, whose numbers and NumPy arrays are its settings.
    is_held: IsLeaf = is_tensor_or_array
    # A module in an object is taken apart if its weights are such. Otherwise it is static.
    is_weight: IsLeaf = is_jax_array
    # Where JAX has put something in a leaf's place, if not `is_leaf`.
    is_placeholder: IsLeaf | None = None
    opens_empty_objects: bool = True


_FOR_JAX = Rules(
    is_leaf=lambda value: is_tensor_or_array(value) or isinstance(value, np.ndarray),
    is_placeholder=lambda value: True,
)


def flatten(tree: Any, rules: Rules, path: Path, leaves: dict[Path, Any]) -> Skeleton:
    """Returns a hashable skeleton, and adds the leaves to `leaves`."""
    return _Flattener(rules, leaves).flatten(tree, path, rules.is_leaf)


def outermost_objects(tree: Any, path: Path) -> dict[Path, Any]:
    """Returns the objects in a tree of tensors that `flatten` would take apart."""
    flattener = _Flattener(_FOR_JAX, {})
    flattener.flatten(tree, path, _FOR_JAX.is_leaf)
    return flattener.outermost


class _Flattener:
    def __init__(
        self, rules: Rules, leaves: dict[Path, Any], placeholders: frozenset[Path] = frozenset()
    ) -> None:
        self._rules, self._leaves = rules, leaves
        self.outermost: dict[Path, Any] = {}
        # Of the outermost object: the length of its path, its parts by id, and its placeholders.
        self._start = 0
        self._seen: dict[int, Path] = {}
        self._placeholders = placeholders

    def flatten(self, tree: Any, path: Path, is_leaf: IsLeaf) -> Skeleton:
        if self._placeholders and path[self._start :] in self._placeholders:
            is_leaf = self._rules.is_placeholder or self._rules.is_leaf
        if is_leaf(tree) and not is_wrapper(tree):
            self._leaves[path] = tree
            return None
        seen = self._seen
        if id(tree) in seen:
            return Alias(seen[id(tree)])
        parts = containers.split(tree)
        if parts is None and seen:
            parts = containers.split_in_object(tree, lambda item: id(item) in seen)
        if parts is not None or self._is_opened(tree, path, is_leaf):
            return self.open(tree, parts, path, is_leaf)
        if isinstance(tree, jax.Ref):
            raise InvalidTypeError(
                f"{show(path)} is a jax.Ref, and torch code takes only values. Pass ref[...], and "
                "write the result back."
            )
        is_part = seen and instances.base_of(type(tree)) and not isinstance(tree, torch.nn.Module)
        return StaticPart(tree) if is_part else StaticValue(tree, path)

    def open(self, tree: Any, parts: Parts | None, path: Path, is_leaf: IsLeaf) -> Branch:
        """Takes apart a container that has these parts, or else an object."""
        if len(path) > MAX_DEPTH:
            raise InvalidValueError(
                f"{show(path[:4])}... is nested more than {MAX_DEPTH} deep, or contains itself. "
                "Flatten it, or close over it."
            )
        is_object = parts is None or parts.build in containers.OBJECT_BUILDS
        is_outermost = is_object and not self._seen
        if is_outermost:
            self.outermost[path], self._start = tree, len(path)
            # Never empty inside an object.
            self._seen[0] = ()
            if memory := _memories.get(id(tree)):
                self._placeholders = memory.leaf_paths
        if parts is None:
            self._seen[id(tree)] = path[self._start :]
            pairs = instances.contents(tree)
            parts = Parts(None, type(tree), [key for key, _ in pairs], [x for _, x in pairs])
        if is_object and not dataclasses.is_dataclass(tree):
            is_leaf = self._rules.is_held
        build, kind, keys, items = parts
        children = [self.flatten(x, (*path, k), is_leaf) for k, x in zip(keys, items, strict=True)]
        if is_outermost:
            self._seen, self._placeholders = {}, frozenset()
        key_types = () if type(keys) is range else tuple(map(type, keys))
        return Branch(build, kind, tuple(keys), key_types, tuple(children))

    def _is_opened(self, tree: Any, path: Path, is_leaf: IsLeaf) -> bool:
        kind, rules = type(tree), self._rules
        if not instances.base_of(kind):
            return False
        rest = path[self._start :]
        if id(tree) in _memories or any(p[: len(rest)] == rest for p in self._placeholders):
            return True
        if isinstance(tree, torch.nn.Module):
            return bool(self._seen) and rules.is_weight(_first_weight(tree))
        if isinstance(tree, (dict, list)) or (kind in _fillable and rules.opens_empty_objects):
            return True
        if dataclasses.is_dataclass(tree):
            # A settings object keeps its identity, and whatever it holds beside its fields.
            return kind.__hash__ is not object.__hash__ or holds(tree, is_leaf)
        return holds(tree, rules.is_held)


def _first_weight(module: torch.nn.Module) -> Any:
    tables = (table(part) for part in module.modules() for table in (parameter_table, buffer_table))
    return next((x for table in tables for _, x in table.items() if x is not None), None)


def register_result(skeleton: Skeleton) -> Skeleton:
    """Lets the containers and objects in a result pass through JAX's transformations.

    Returns the skeleton to build the result from.
    """
    skeleton = _with_stand_ins(skeleton)
    for branch in _branches(skeleton):
        if branch.build is None and not dataclasses.is_dataclass(branch.kind):
            _fillable.add(branch.kind)
        _register(branch)
    return skeleton


def as_pytree(tree: Any, is_wanted: IsLeaf) -> Any:
    """Makes pytrees of whatever JAX takes for a leaf and holds such a thing.

    Returns the tree itself, unless it has objects that need a stand-in.
    """
    # JAX would rebuild a named tuple with its own __new__.
    found, structure = jax.tree.flatten(tree, is_leaf=containers.is_unregistered_namedtuple)
    has_stand_ins = False
    for i, leaf in enumerate(found):
        if not is_tensor_or_array(leaf) and holds(leaf, is_wanted):
            leaves: dict[Path, Any] = {}
            original = flatten(leaf, _FOR_JAX, ("tree",), leaves)
            skeleton = _with_stand_ins(original)
            for branch in _branches(skeleton):
                _register(branch)
            if skeleton is not original:
                found[i], has_stand_ins = unflatten(skeleton, iter(leaves.values())), True
    return jax.tree.unflatten(structure, found) if has_stand_ins else tree


def _with_stand_ins(node: Skeleton) -> Skeleton:
    """Replaces the standard classes that JAX would meet. It never looks inside an object."""
    if not isinstance(node, Branch):
        return node
    if node.build is not None and node.build not in containers.OBJECT_BUILDS:
        children = tuple(map(_with_stand_ins, node.children))
        if any(map(operator.is_not, children, node.children)):
            node = node._replace(children=children)
    if stand_ins.is_standard(node.kind) and _is_unknown_to_jax(node.build, node.kind):
        return node._replace(kind=stand_ins.subclass_of(node.kind))
    return node


def _branches(skeleton: Skeleton) -> Iterator[Branch]:
    if isinstance(skeleton, Branch):
        yield skeleton
        for child in skeleton.children:
            yield from _branches(child)


def _is_unknown_to_jax(build: Any, kind: Any) -> bool:
    if build not in (None, *containers.CONTAINER_BUILDS) or kind in (set, tuple, list, dict):
        return False
    if build is containers.build_namedtuple:
        return kind not in REGISTERED and containers.has_own_constructor(kind)
    return not (jax.tree_util.is_tree_node(kind) or issubclass(kind, torch.nn.Module))


def _register(branch: Branch) -> None:
    build, kind = branch.build, branch.kind
    if build is containers.build_registered:
        build, kind = None, kind[0]
    if not _is_unknown_to_jax(build, kind) or stand_ins.is_standard(kind):
        return
    with _registering, contextlib.suppress(ValueError):  # Someone else has just registered it.
        if build is None:
            _register_object(kind)
        else:
            _register_container(kind, build)
        REGISTERED.add(kind)


def _register_container(kind: type, build: Any) -> None:
    def flatten_with_keys(tree: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        is_mapping = hasattr(tree, "keys") and not isinstance(tree, (tuple, list))
        pairs = list(tree.items() if is_mapping else enumerate(tree))
        entry = jax.tree_util.DictKey if is_mapping else jax.tree_util.SequenceKey
        return [(entry(key), item) for key, item in pairs], tuple(key for key, _ in pairs)

    jax.tree_util.register_pytree_with_keys(
        kind, flatten_with_keys, lambda keys, items: build(kind, keys, list(items))
    )


def _register_object(kind: type) -> None:
    """To JAX it is one node, whose children are all the leaves inside it."""

    def flatten_with_keys(tree: Any) -> tuple[list[tuple[Any, Any]], Statics]:
        leaves: dict[Path, Any] = {}
        memory = _memories.get(id(tree))
        parts = memory.packed.parts if memory and memory.packed else containers.split(tree)
        flattener = _Flattener(_FOR_JAX, leaves)
        if memory is None and kind in _host_paths and not holds(tree, is_tensor_or_array):
            flattener = _Flattener(
                _FOR_JAX._replace(is_placeholder=None), leaves, _host_paths[kind]
            )
        skeleton = flattener.open(tree, parts, ("",), _FOR_JAX.is_leaf)
        keys = (jax.tree_util.GetAttrKey(show(path).removeprefix(".")) for path in leaves)
        paths = frozenset(path[1:] for path in leaves)
        return list(zip(keys, leaves.values(), strict=True)), Statics(skeleton, paths)

    def rebuild(static: Statics, items: Iterable[Any]) -> Any:
        (skeleton, paths), items = static, list(items)
        made, packed = unflatten(skeleton, iter(items)), None
        if not all(isinstance(item, (jax.Array, torch.Tensor)) for item in items):
            if type(made) is Packed and kind is not Packed and instances.base_of(kind):
                made, packed = instances.blank(kind), made
            _remember(made, paths, packed)
            if all(isinstance(item, np.ndarray) for item in items):
                _host_paths[kind] = paths.union(_host_paths.get(kind, ()))
        return made

    jax.tree_util.register_pytree_with_keys(kind, flatten_with_keys, rebuild)


def _remember(made: Any, leaf_paths: frozenset[Path], packed: Packed | None) -> None:
    key, memories = id(made), _memories
    try:
        keeper = weakref.ref(made, lambda _: memories.pop(key, None))
    except TypeError:
        keeper = made
        _kept_alive.append(key)
        if len(_kept_alive) > _MOST_KEPT_ALIVE:
            memories.pop(_kept_alive.popleft(), None)
    memories[key] = _Memory(keeper, leaf_paths, packed)


_register_object(Packed)
