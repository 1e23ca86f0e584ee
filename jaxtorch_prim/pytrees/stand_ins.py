"""Subclasses that JAX gets in place of the standard library's classes.

To register `SimpleNamespace` itself would make a pytree of every one in the process, in code that
has nothing to do with ours. A subclass behaves as its base does, and belongs to this package.
"""

import functools
import sys
from typing import Any

_SUBCLASSES: set[type] = set()


def is_standard(kind: Any) -> bool:
    if not isinstance(kind, type) or kind in _SUBCLASSES:
        return False
    # `make_dataclass` and the like give a user's class the name of their own module.
    module = sys.modules.get(kind.__module__)
    is_exported = getattr(module, kind.__name__, None) is kind
    return is_exported and kind.__module__.partition(".")[0] in sys.stdlib_module_names


@functools.cache
def subclass_of(base: Any) -> Any:
    """It has its base's name and module, so it prints and is searched in the same way."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        """Pickle could not find the subclass by that name."""
        make, args, *rest = super(made, self).__reduce_ex__(max(protocol, 2))
        if make is made:
            return _call, (base, *args), *rest
        return _new, (base, *args[1:]), *rest

    members = {"__module__": base.__module__, "__slots__": (), "__reduce_ex__": reduce}
    made: Any = type(base)(base.__name__, (base,), members)
    _SUBCLASSES.add(made)
    return made


# Pickles name these two.


def _new(base: type, *args: Any) -> Any:
    kind = subclass_of(base)
    return kind.__new__(kind, *args)


def _call(base: type, *args: Any) -> Any:
    return subclass_of(base)(*args)
