"""The kinds of object whose parts are fixed, so that a copy has to be built from its parts."""

import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from jaxtorch_prim.objects.mutable import Global
from jaxtorch_prim.objects.parts import DICT, VALUE, Children, Field, Kind, Role

_FUNCTION = Field("function", Role.INTERNAL)
_ARGUMENTS = Field("args", Role.ATTRIBUTE)
_SELF = Field("self", Role.VARIABLE)
_BUILTIN_MEMBERS = types.MethodDescriptorType, types.WrapperDescriptorType


class _Immutable(Kind):
    def can_copy(self, value: Any) -> bool:
        return True


class Tuple(_Immutable):
    def __init__(self, base: Any) -> None:
        self._base = base

    def children(self, value: Any) -> Children:
        return dict(enumerate(self._base.__iter__(value)))

    def rebuilt(self, value: Any, children: Children) -> Any:
        return self._base.__new__(type(value), children.values())


class Function(_Immutable):
    """Its parts are its cells, defaults and attributes. A walk adds the globals that it names."""

    def children(self, value: types.FunctionType) -> Children:
        code = value.__code__
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        defaults = [*self._positional_defaults(value), *(value.__kwdefaults__ or {}).items()]
        found = {Field(name, Role.VARIABLE): part for name, part in (*cells, *defaults)}
        if vars(value):
            found[DICT] = vars(value)
        return found

    def _positional_defaults(self, value: types.FunctionType) -> Iterable[tuple[str, Any]]:
        code, defaults = value.__code__, value.__defaults__ or ()
        names = code.co_varnames[: code.co_argcount]
        return zip(names[len(names) - len(defaults) :], defaults, strict=False)

    def rebuilt(self, value: types.FunctionType, children: Children) -> Any:
        def part(name: str) -> Any:
            return children[Field(name, Role.VARIABLE)]

        namespace = value.__globals__
        for child in children.values():
            if type(child) is Global and child.namespace is not value.__globals__:
                namespace = child.namespace
        defaults = tuple(part(name) for name, _ in self._positional_defaults(value))
        closure = tuple(map(part, value.__code__.co_freevars))
        made = types.FunctionType(value.__code__, namespace, None, defaults or None, closure)
        functools.update_wrapper(made, value)
        made.__kwdefaults__ = {name: part(name) for name in value.__kwdefaults__ or ()} or None
        made.__dict__ = children.get(DICT, {})
        return made


class Method(_Immutable):
    def children(self, value: types.MethodType) -> Children:
        return {_FUNCTION: value.__func__, _SELF: value.__self__}

    def rebuilt(self, value: Any, children: Children) -> Any:
        return types.MethodType(children[_FUNCTION], children[_SELF])


class BuiltinMethod(_Immutable):
    """Such as `items.append`."""

    def children(self, value: Any) -> Children:
        return {_SELF: value.__self__}

    def rebuilt(self, value: Any, children: Children) -> Any:
        owner = children[_SELF]
        members = (vars(base).get(value.__name__) for base in type(owner).__mro__)
        return next(x for x in members if isinstance(x, _BUILTIN_MEMBERS)).__get__(owner)


class DictView(_Immutable):
    """A mapping proxy, or a dict's keys, values or items. `make` takes one of a dict."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make

    def children(self, value: Any) -> Children:
        # Python offers no other way from a view to its dict.
        return {VALUE: gc.get_referents(value)[0]}

    def rebuilt(self, value: Any, children: Children) -> Any:
        return self._make(children[VALUE])


class ObjectArray(Kind):
    """It is never copied, and so neither is what it holds."""

    def children(self, value: Any) -> Children:
        return dict(enumerate(value.flat))


class Partial(_Immutable):
    def children(self, value: functools.partial[Any]) -> Children:
        keywords = {Field(name, Role.VARIABLE): item for name, item in value.keywords.items()}
        return {_FUNCTION: value.func, _ARGUMENTS: value.args, **keywords}

    def rebuilt(self, value: Any, children: Children) -> Any:
        keywords = {name: children[Field(name, Role.VARIABLE)] for name in value.keywords}
        made = functools.partial(children[_FUNCTION], *children[_ARGUMENTS], **keywords)
        vars(made).update(vars(value))
        return made


class WeakReference(_Immutable):
    def children(self, value: weakref.ref[Any]) -> Children:
        return {VALUE: weakref.ref.__call__(value)}

    def can_copy(self, value: Any) -> bool:
        return not isinstance(value, weakref.WeakMethod)

    def rebuilt(self, value: Any, children: Children) -> Any:
        return weakref.ref(children[VALUE])


class WeakProxy(_Immutable):
    def children(self, value: Any) -> Children:
        try:
            # A proxy hands out the bound methods of the object that it stands for.
            return {VALUE: value.__repr__.__self__}
        except (ReferenceError, AttributeError):
            return {}

    def rebuilt(self, value: Any, children: Children) -> Any:
        return weakref.proxy(children[VALUE])


class Wrapper(Kind):
    """A decorator's object, which holds functions in these attributes."""

    def __init__(self, *names: str) -> None:
        self._names = names

    def children(self, value: Any) -> Children:
        return {Field(name, Role.INTERNAL): getattr(value, name) for name in self._names}
