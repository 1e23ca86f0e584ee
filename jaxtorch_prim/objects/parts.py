"""An object as a set of parts, and what it takes to list, change and copy those.

Nothing in this folder runs the user's own code, such as a property or a `__setattr__`.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

# Stands for the value of an entry that does not exist.
MISSING: Any = object()

# The classes of values that have no parts, and that are the same if they are equal.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})


class Role(enum.Enum):
    """How a field appears in the path of what it holds."""

    ATTRIBUTE = "after a dot"
    VARIABLE = "as the start of a new path"
    INTERNAL = "not at all"


class Field(NamedTuple):
    """The key of a part that is no item of a dict or a tuple."""

    name: str
    role: Role


CLASS_OF = Field("__class__", Role.INTERNAL)
DICT = Field("__dict__", Role.INTERNAL)
# The items of a list, set or deque count as one part, which is a tuple.
ITEMS = Field("items", Role.INTERNAL)
VALUE = Field("value", Role.INTERNAL)

Children = dict[Any, Any]


class Kind:
    """The base class is for an object whose parts can be listed, and nothing more."""

    # A mutable object is copied with `blank` and `assign`, and any other with `rebuilt`.
    is_mutable = False

    def children(self, value: Any) -> Children:
        """Returns what the object holds now, by key."""
        return {}

    def view(self, value: Any) -> Any:
        """Returns a live view of its children, which can be iterated in C, or None."""
        return None

    def reader(self, value: Any) -> Callable[[], Any] | None:
        """For an object with one part and no view, returns a C function that reads the part."""
        return None

    def assign(self, value: Any, key: Any, child: Any) -> None:
        """Sets one part, or removes it if the child is `MISSING`."""
        raise NotImplementedError

    def can_copy(self, value: Any) -> bool:
        return False

    def blank(self, value: Any) -> Any:
        """Returns an object of the same class, with no parts yet."""
        raise NotImplementedError

    def rebuilt(self, value: Any, children: Children) -> Any:
        """Returns an object like this one, with other parts."""
        raise NotImplementedError
