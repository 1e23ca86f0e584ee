"""The one walk over what the user's code can reach.

It follows *data* first: attributes, items, closures, and the globals of the functions found that
way. A copy can be pointed elsewhere along each of those routes. Then it follows *code*: classes,
their methods, imported modules and the globals of all those. No copy can change where such a route
leads, so whatever lies on one is *shared* by the user and every copy.

Code leads to whole libraries, so on those routes the walk takes only the members whose names occur
in the functions that it has met.
"""

import collections
import dis
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from jaxtorch_prim._compat.torch_modules import MODULE_TABLES
from jaxtorch_prim.objects import kinds
from jaxtorch_prim.objects.kinds import is_opaque, kind_of
from jaxtorch_prim.objects.mutable import Global, Instance
from jaxtorch_prim.objects.parts import ATOMS, CLASS_OF, DICT, VALUE, Children, Field, Kind, Role

# What the walk meets may be a whole data set. Modules and their own attributes are not counted.
MOST_OBJECTS = 10_000
# Every direct call compares the bytes of these NumPy arrays.
MOST_ARRAY_BYTES = 2 << 20

# No object has a lower address.
_LEAST_ID = 1 << 16

# Python and torch call these, so the user's code need not name them.
_ENTRY_POINTS = "forward", "backward", "setup_context", "jvp", "train"
_CONSTRUCTORS = "__init__", "__new__", "__post_init__"
_NOT_FOR_A_CALL = (
    *("__init_subclass__", "__repr__", "__reduce__", "__getstate__", "__setstate__"),
    *("__annotate__", "__annotate_func__"),
)
_SUPER = Field("__class__", Role.VARIABLE)


class Node:
    """An object, and what it held when the walk met it."""

    __slots__ = (
        "children",
        "ids",
        "key",
        "kind",
        "names",
        "parent",
        "referrers",
        "shared_by",
        "value",
    )

    def __init__(self, value: Any, kind: Kind, parent: "Node | None", key: Any) -> None:
        self.value, self.kind = value, kind
        # The first route to it.
        self.parent, self.key = parent, key
        self.children: Children = {}
        self.referrers: list[Node] = []
        # The objects whose `id()` it holds.
        self.ids: tuple[Node, ...] = ()
        # The last step of a route to it that no copy can change, if there is such a route.
        self.shared_by: tuple[Node, Any] | None = None
        # If it is set, only the children with these names concern the code.
        self.names: set[str] | None = None

    def read_again(self, value: Any) -> "Node":
        """Returns a node at the same path, with what this object, or its copy, holds now."""
        node = Node(value, self.kind, self.parent, self.key)
        node.children, node.names = self.kind.children(value), self.names
        return node

    @property
    def path(self) -> str:
        if self.kind is kinds.CLASS:
            return str(self.value.__name__)
        return self.parent.path_to(self.key) if self.parent else ""

    def path_to(self, key: Any) -> str:
        """Returns the path of a child, as the user would write it."""
        if type(key) is Field:
            if key.role is Role.ATTRIBUTE:
                return f"{self.path}.{key.name}"
            return key.name if key.role is Role.VARIABLE else self.path
        if self.parent is None:
            return str(key)
        if self.key is DICT and key in MODULE_TABLES:
            return self.path
        is_table = self.parent.key is DICT and self.key in MODULE_TABLES
        if self.key is DICT or self.kind is kinds.CLASS or is_table:
            return f"{self.path}.{key}"
        return f"{self.path}[{key!r}]" if type(key) in (int, str) else f"{self.path}[...]"


class Walk:
    """Finds the objects within reach of the roots. Their keys start the paths."""

    def __init__(
        self, roots: Mapping[str, Any], *, follows_code: bool = True, names: Iterable[str] = ()
    ) -> None:
        """`names` are those of methods that the caller will call."""
        self._follows_code = follows_code
        # By the id of the object, and in the order that they were met.
        self.nodes: dict[int, Node] = {}
        # The attributes, globals and strings that occur in the functions met so far.
        self.names: set[str] = {*_ENTRY_POINTS, *names}
        self._data: collections.deque[Node] = collections.deque()
        self._code: collections.deque[Node] = collections.deque()
        self._globals: dict[tuple[int, str], Global] = {}
        # The members that are followed as soon as their name occurs.
        self._waiting: dict[str, list[Node]] = collections.defaultdict(list)
        self._counts = {False: 0, True: 0}
        self._array_bytes = 0
        # The integers that may be an object's id, with what holds each and under which key.
        self._large_ints: list[tuple[Node, Any, int]] = []
        self._classes: set[type] = set()
        self._constructed: set[int] = set()
        table = dict(roots)
        kind = kind_of(table)
        assert kind is not None
        self.root = self.nodes[id(table)] = Node(table, kind, None, None)
        self._data.append(self.root)
        while self._data or self._code:
            self._expand((self._data or self._code).popleft())
        self._link_ids()

    def values(self, cls: type) -> Iterator[Any]:
        """Yields the objects of this class that were found."""
        return (node.value for node in self.nodes.values() if issubclass(type(node.value), cls))

    def _expand(self, node: Node) -> None:
        value, kind = node.value, node.kind
        node.children = kind.children(value)
        is_shared = node.shared_by is not None
        if kind is kinds.PYTHON_MODULE:
            self._follow_by_name(node, vars(value))
        elif kind is kinds.CLASS:
            self._expand_class(node)
        elif is_shared and _is_read_by_name(node):
            node.names = self.names
            self._follow_by_name(node, node.children)
        else:
            is_shared = is_shared or (node.parent is not None and not kind.can_copy(value))
            for key, child in node.children.items():
                if type(child) not in ATOMS and key is not CLASS_OF:
                    self._meet(node, key, child, is_shared or _is_imported(node, child))
                if type(key) not in ATOMS and type(key) is not Field:
                    self._meet(node, key, key, is_shared)
                if type(key) is int or type(child) is int:
                    self._note_ints(node, key, child)
            self._share_keys(node)
        if type(value) is np.ndarray:
            self._meet(node, VALUE, value.base, True)
        elif self._follows_code and kind is kinds.FUNCTION:
            self._expand_function(node)
        elif self._follows_code and type(value) not in self._classes:
            self._classes.add(type(value))
            self._meet_classes(node, type(value))

    def _note_ints(self, node: Node, key: Any, child: Any) -> None:
        large = (x for x in (key, child) if type(x) is int and x > _LEAST_ID)
        self._large_ints += ((node, key, number) for number in large)

    def _link_ids(self) -> None:
        """Treats the `id()` of an object as one more route to it, as a weak reference is."""
        links = []
        for holder, key, number in self._large_ints:
            node = self.nodes.get(number)
            if node is not None and (node.kind.is_mutable or node.kind is kinds.TENSOR):
                holder.ids += (node,)
                node.referrers.append(holder)
                links.append((holder, key, node))
        # Sharing one object may share the holder of another's id.
        while shared := [x for x in links if x[0].shared_by and not x[2].shared_by]:
            for link in shared:
                self._share(*link)

    def _share_keys(self, node: Node) -> None:
        """A key whose hash is of its contents is a value. A half-made copy of it has no hash."""
        if getattr(node.kind, "is_mapping", False):
            keys = [
                key for key in node.children if type(key) not in ATOMS and type(key) is not Field
            ]
        else:
            keys = [*node.value] if type(node.value) in (set, frozenset) else []
        for key in keys:
            if type(key) is tuple:
                keys += key
            elif type(kind_of(key)) is Instance and type(key).__hash__ is not object.__hash__:
                self._meet(node, key, key, not isinstance(key, nn.Module))

    def _meet(self, parent: Node, key: Any, value: Any, is_shared: bool) -> None:
        node = self.nodes.get(id(value))
        if node is None:
            kind = kind_of(value)
            if kind is None or not self._has_room(parent, value, kind, is_shared):
                return
            node = self.nodes[id(value)] = Node(value, kind, parent, key)
            is_shared = is_shared or kind is kinds.CLASS or kind is kinds.PYTHON_MODULE
            (self._code if is_shared else self._data).append(node)
        node.referrers.append(parent)
        if is_shared and node.shared_by is None:
            self._share(parent, key, node)
        if node.kind is kinds.CLASS and key is not CLASS_OF:
            self._follow_constructors(node)

    def _has_room(self, parent: Node, value: Any, kind: Kind, is_shared: bool) -> bool:
        if kind is kinds.CLASS or kind is kinds.PYTHON_MODULE:
            name = value.__module__ if kind is kinds.CLASS else vars(value).get("__name__")
            return self._follows_code and not is_opaque(name)
        if kind is kinds.ARRAY:
            if self._array_bytes + value.nbytes > MOST_ARRAY_BYTES:
                return False
            self._array_bytes += value.nbytes
        is_module = issubclass(type(value), nn.Module)
        if is_module or issubclass(type(parent.value), nn.Module) or owning_module(parent):
            return True
        self._counts[is_shared] += 1
        return self._counts[is_shared] <= MOST_OBJECTS

    def _share(self, parent: Node, key: Any, node: Node) -> None:
        """Marks the node, and all that it has been found to hold."""
        pending = [(parent, key, node)]
        while pending:
            parent, key, node = pending.pop()
            if node.shared_by is None:
                node.shared_by = parent, key
                for key, child in node.children.items():
                    found = (self.nodes.get(id(child)), self.nodes.get(id(key)))
                    pending += ((node, key, held) for held in found if held is not None)

    def _expand_function(self, node: Node) -> None:
        namespace = node.value.__globals__
        if is_opaque(namespace.get("__name__")):
            return
        used = _names_in(node.value.__code__)
        # A function that assigns a global must keep the real ones.
        is_shared = node.shared_by is not None or bool(used.stored)
        for name in used.globals:
            if name in namespace or name in used.stored:
                key = Field(name, Role.VARIABLE)
                variable = node.children.setdefault(key, self._global(namespace, name))
                self._meet(node, key, variable, is_shared)
        for name in used.names:
            if name not in self.names:
                self.names.add(name)
                for owner in self._waiting.pop(name, ()):
                    self._follow_member(owner, name)

    def _global(self, namespace: dict[str, Any], name: str) -> Global:
        return self._globals.setdefault((id(namespace), name), Global(namespace, name))

    def _expand_class(self, node: Node) -> None:
        node.names = self.names
        self._follow_by_name(node, node.children)
        for name, member in node.children.items():
            is_special = name.startswith("__") and type(member) is types.FunctionType
            if is_special and name not in _CONSTRUCTORS and name not in _NOT_FOR_A_CALL:
                self._follow_member(node, name)
        self._meet_classes(node, node.value)

    def _meet_classes(self, node: Node, cls: type) -> None:
        for base in cls.__mro__:
            self._meet(node, CLASS_OF, base, True)

    def _follow_constructors(self, node: Node) -> None:
        """For a class that the code holds or names, and so may make objects of."""
        # A method's `super()` holds its class, and makes no object.
        if id(node) in self._constructed or node.referrers[-1].key == _SUPER:
            return
        self._constructed.add(id(node))
        for base in node.value.__mro__:
            for name in _CONSTRUCTORS if not is_opaque(base.__module__) else ():
                self._meet(node, name, vars(base).get(name), True)

    def _follow_by_name(self, node: Node, members: Mapping[Any, Any]) -> None:
        for name in list(members):
            if type(name) is not str or name.startswith("__"):
                continue
            if name in self.names:
                self._follow_member(node, name)
            else:
                self._waiting[name].append(node)

    def _follow_member(self, owner: Node, name: str) -> None:
        if owner.kind is kinds.PYTHON_MODULE:
            self._meet(
                owner, Field(name, Role.ATTRIBUTE), self._global(vars(owner.value), name), True
            )
        else:
            self._meet(owner, name, owner.children[name], True)


def owning_module(node: Node) -> Node | None:
    """Returns the module that has this as its `__dict__`, or as a table of weights or layers."""
    if node.parent and node.parent.key is DICT and node.key in MODULE_TABLES:
        node = node.parent
    owner = node.parent if node.key is DICT else None
    return owner if owner and issubclass(type(owner.value), nn.Module) else None


def _is_read_by_name(node: Node) -> bool:
    """Whether it is the `__dict__` of an object that only the user's own code looks into."""
    if node.key is not DICT or node.parent is None:
        return False
    bases = type(node.parent.value).__mro__
    return not any(is_opaque(base.__module__) for base in bases[:-1])


def _is_imported(node: Node, child: Any) -> bool:
    """Whether a global holds a function of another Python module, which is code and not data."""
    if node.kind is not kinds.GLOBAL or type(child) is not types.FunctionType:
        return False
    return child.__globals__ is not node.value.namespace


class _Names(NamedTuple):
    # Attributes, globals, and the strings that `getattr` may be given.
    names: tuple[str, ...]
    globals: tuple[str, ...]
    stored: frozenset[str]


@functools.lru_cache(maxsize=MOST_OBJECTS)
def _names_in(code: types.CodeType) -> _Names:
    """Covers the functions that are defined inside it too."""
    names, used, stored = [*code.co_names], [], set()
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith(("_GLOBAL", "_GLOBALS", "LOAD_NAME")):
            used.append(instruction.argval)
        if instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            stored.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = _names_in(constant)
            names += inner.names
            used += inner.globals
            stored |= inner.stored
        elif isinstance(constant, str) and constant.isidentifier():
            names.append(constant)
    if "globals" in used:  # It may read or assign any global that one of its strings names.
        used += names
        stored.add("globals")
    return _Names(tuple(dict.fromkeys(names)), tuple(dict.fromkeys(used)), frozenset(stored))


def holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    return any(map(is_wanted, reachable(value)))


def reachable(value: Any) -> Iterator[Any]:
    """Yields it, and its attributes and items at any depth, outside modules and functions.

    It keeps no record of routes, so it is quick enough for the arguments of every call.
    """
    queue, seen = [value], set()
    for item in queue:
        yield item
        kind = kind_of(item)
        is_container = type(kind) is Instance or isinstance(item, tuple)
        if kind and is_container and id(item) not in seen and not isinstance(item, nn.Module):
            seen.add(id(item))
            parts = [part for part in kind.children(item).values() if type(part) not in ATOMS]
            queue += parts[: MOST_OBJECTS - len(queue)]
