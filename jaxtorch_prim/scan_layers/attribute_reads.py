"""Notices a layer that depends on an attribute whose value is not the same in all the layers."""

import contextlib
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NoReturn

from torch import nn

from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.objects.kinds import is_opaque
from jaxtorch_prim.scan_layers.layer_lists import Difference


class ReadsDifference(UnsupportedCodeError):
    """The code reads an attribute, so only layers that agree in it can run the same trace."""

    difference: Difference


class SealedNumber:
    """Stands for a number. Code may pass it on, as layers do with their index, but not use it."""

    def __init__(self, refuse: Callable[[], NoReturn]) -> None:
        self.refuse = refuse

    def __getattribute__(self, name: str) -> Any:
        """`isinstance` comes here too, for `__class__`."""
        return _use(self)


def _use(number: SealedNumber, *_: Any) -> NoReturn:
    raise object.__getattribute__(number, "refuse")()


_BINARY = "add sub mul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHERS = "eq ne lt le gt ge hash bool int index float complex neg pos abs invert round"
_OTHERS += " trunc floor ceil repr str format"
for _name in (*_BINARY.split(), *(f"r{x}" for x in _BINARY.split()), *_OTHERS.split()):
    setattr(SealedNumber, f"__{_name}__", _use)


@contextlib.contextmanager
def refusing_reads(layer: nn.Module, differences: Sequence[Difference]) -> Iterator[None]:
    """Raises `ReadsDifference` for the first of these attributes that the code depends on."""
    read: list[Difference] = []
    sealed: list[Difference] = []
    classes = {}
    for path in {difference.part for difference in differences}:
        part = layer.get_submodule(path)
        classes[part] = type(part)
        part.__class__ = _watching(part, [x for x in differences if x.part == path], read, sealed)
    try:
        yield
    except (TypeError, ValueError) as error:
        # C code may have turned a sealed number down without asking it anything.
        if not (read or sealed):
            raise
        raise _error([*read, *sealed][0]) from error
    finally:
        for part, kind in classes.items():
            part.__class__ = kind
    if read:  # The code has caught the error.
        raise _error(read[0])


def _watching(
    part: nn.Module,
    differences: Sequence[Difference],
    read: list[Difference],
    sealed: list[Difference],
) -> type:
    kind, state = type(part), vars(part)
    watched = {x.attribute: (x, state.get(x.attribute)) for x in differences}

    def is_watched(name: str) -> bool:
        return name in watched and state.get(name) is watched[name][1]

    def get(self: nn.Module, name: str) -> Any:
        # Torch keeps its tables there, and needs the dict itself.
        if name == "__dict__" and not is_opaque(sys._getframe(1).f_globals.get("__name__")):
            return _WatchedDict(state, lambda key: seal(key) if is_watched(key) else state[key])
        return seal(name) if is_watched(name) else kind.__getattribute__(self, name)

    def seal(name: str) -> SealedNumber:
        difference = watched[name][0]

        def refuse() -> NoReturn:
            read.append(difference)
            raise _error(difference)

        if not difference.is_number:
            refuse()
        sealed.append(difference)
        return SealedNumber(refuse)

    return type(kind.__name__, (kind,), {"__getattribute__": get, "__module__": kind.__module__})


class _WatchedDict(MutableMapping[str, Any]):
    """A part's `__dict__`, whose values are read through a function."""

    def __init__(self, state: dict[str, Any], read: Callable[[str], Any]) -> None:
        self._state, self._read = state, read

    def __getitem__(self, name: str) -> Any:
        return self._read(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._state[name] = value

    def __delitem__(self, name: str) -> None:
        del self._state[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def copy(self) -> dict[str, Any]:
        return dict(self)


def _error(difference: Difference) -> ReadsDifference:
    error = ReadsDifference(f"{difference.message}, and that code reads it.")
    error.difference = difference
    return error
