"""Copies objects as one graph, so that each has one counterpart, whatever the route to it."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jaxtorch_prim.objects import kinds
from jaxtorch_prim.objects.kinds import is_opaque
from jaxtorch_prim.objects.mutable import Global
from jaxtorch_prim.objects.parts import ATOMS, DICT, Field
from jaxtorch_prim.objects.walk import Node, Walk


def private_state(walk: Walk) -> list[Node]:
    """Returns the mutable objects that only data leads to. A copy keeps those as they were."""
    return [node for node in walk.nodes.values() if node.kind.is_mutable and not _is_plumbing(node)]


def _is_plumbing(node: Node) -> bool:
    """Whether it is a cell of one of torch's functions, which code may recognise by identity."""
    owner = node.parent
    if owner is None or owner.kind is not kinds.FUNCTION:
        return False
    return is_opaque(owner.value.__globals__.get("__name__"))


def with_referrers(walk: Walk, nodes: Iterable[Node]) -> list[Node]:
    """Returns those of these nodes that can be copied, with everything that leads to them."""
    found: set[Node] = set()
    pending = [walk.root, *nodes]
    while pending:
        node = pending.pop()
        if node not in found and node.shared_by is None and node.kind.can_copy(node.value):
            found.add(node)
            pending += node.referrers
    return [node for node in walk.nodes.values() if node in found]


class Copy:
    """Counterparts of some objects, as they were when the walk met them. The rest are shared."""

    def __init__(self, nodes: Collection[Node], given: Mapping[int, Any] | None = None) -> None:
        """`given` has counterparts that the caller has made, by the ids of the originals."""
        self._made: dict[int, Any] = dict(given or {})
        self._immutable = {id(node.value): node for node in nodes if not node.kind.is_mutable}
        self._mutable = [node for node in nodes if node.kind.is_mutable]
        self._namespaces: dict[int, _Globals] = {}
        # The originals whose `id()` is held somewhere. A copy holds their counterparts' instead.
        self._by_id = {id(held.value): held.value for node in nodes for held in node.ids}
        for node in self._mutable:
            if id(node.value) not in self._made:
                self._make_blank(node)
        # To insert an object into a dict or a set, its attributes must be there for its hash.
        for node in sorted(self._mutable, key=lambda node: node.key is not DICT):
            if node.children:
                self._fill(node)

    def of(self, value: Any) -> Any:
        """Returns the counterpart of any object, which is the object itself if that is shared."""
        if type(value) is int and value in self._by_id:
            return id(self.of(self._by_id[value]))
        made = self._made.get(id(value), value)
        if made is value and (node := self._immutable.get(id(value))):
            children = {key: self.of(child) for key, child in node.children.items()}
            made = self._made[id(value)] = node.kind.rebuilt(value, children)
        return made

    def nodes(self) -> list[Node]:
        """Returns nodes for the mutable copies, with what those hold now."""
        return [node.read_again(self._made[id(node.value)]) for node in self._mutable]

    def originals(self) -> dict[int, Any]:
        """Returns the original of each copy, by the copy's id."""
        rebuilt = {id(self.of(node.value)): node.value for node in self._immutable.values()}
        return self._mutable_originals | rebuilt

    @functools.cached_property
    def _mutable_originals(self) -> dict[int, Any]:
        return {id(self.of(node.value)): node.value for node in self._mutable}

    def holders(self, places: "Places") -> set[int]:
        """Returns the ids of the copies that `replace` changes."""
        nodes = [*(node for node, _ in places.entries), *places.keyed]
        return {id(self._made[id(node.value)]) for node in nodes}

    def replace(self, places: "Places", values: Mapping[int, Any]) -> None:
        """Puts other objects in the places of some originals. `values` has them by their ids."""
        self._made.update(values)
        for node in places.immutable:
            self._made.pop(id(node.value), None)
        for node, key in places.entries:
            node.kind.assign(self._made[id(node.value)], key, self.of(node.children[key]))
        for node in places.keyed:
            node.kind.base.clear(self._made[id(node.value)])  # type: ignore[attr-defined]
            self._fill(node)

    def _make_blank(self, node: Node) -> None:
        value = node.value
        if type(value) is Global:
            if id(value.namespace) not in self._namespaces:
                self._namespaces[id(value.namespace)] = _Globals(value.namespace)
            self._made[id(value)] = Global(self._namespaces[id(value.namespace)], value.name)
            return
        made = self._made[id(value)] = node.kind.blank(value)
        attributes = node.children.get(DICT)
        if attributes is not None:
            # Some classes do not let their `__dict__` be replaced.
            self._made.setdefault(id(attributes), object.__getattribute__(made, "__dict__"))

    def _fill(self, node: Node) -> None:
        made, assign, of = self._made[id(node.value)], node.kind.assign, self.of
        if type(made) is dict and not node.ids:  # The usual case, without a call for each entry.
            for key, child in node.children.items():
                own_key = key if type(key) in ATOMS else of(key)
                made[own_key] = child if type(child) in ATOMS else of(child)
            return
        for key, child in node.children.items():
            assign(made, of(key), of(child))


class Places:
    """Where the copied objects hold some originals, so that `Copy.replace` need not search."""

    def __init__(self, copied: Collection[Node], originals: Iterable[Node]) -> None:
        # The entries of mutable objects that hold one, maybe inside a tuple or a function.
        self.entries: list[tuple[Node, Any]] = []
        # Those tuples and functions, and the dicts that have one as a key.
        self.immutable: set[Node] = set()
        self.keyed: list[Node] = []
        copied, pending = set(copied), list(originals)
        held = {id(node.value) for node in pending}
        holders: dict[Node, None] = {}
        while pending:
            for referrer in copied.intersection(pending.pop().referrers):
                if referrer.kind.is_mutable:
                    holders[referrer] = None
                elif referrer not in self.immutable:
                    self.immutable.add(referrer)
                    held.add(id(referrer.value))
                    pending.append(referrer)

        def is_held(value: Any) -> bool:
            return (value if type(value) is int else id(value)) in held

        for node in holders:
            if any(is_held(key) for key in node.children if type(key) is not Field):
                self.keyed.append(node)
            else:
                self.entries += ((node, key) for key, x in node.children.items() if is_held(x))


class _Globals(dict[str, Any]):
    """The globals of a copied function. For a name that was not copied, it asks the real ones."""

    def __init__(self, real: dict[str, Any]) -> None:
        # The interpreter reads these without asking `__missing__`.
        special = "__name__", "__builtins__", "__package__", "__spec__", "__file__"
        super().__init__((name, real[name]) for name in special if name in real)
        self._real = real

    def __missing__(self, name: str) -> Any:
        return self._real[name]
