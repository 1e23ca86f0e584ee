"""Finds the line and the layer that an operator, or an error, comes from."""

import contextlib
import contextvars
import functools
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim._compat.torch_tensors import (
    backward_id,
    next_autograd_number,
    running_autograd_number,
)
from jaxtorch_prim.guard.interrupts import LIBRARIES
from jaxtorch_prim.ir.graph import Value
from jaxtorch_prim.ir.locations import Line, Location, note_location
from jaxtorch_prim.tracing import sites

_MODULE_CALL = nn.Module.__call__.__code__
_START = sites.start.__code__
_STANDARD = sysconfig.get_path("stdlib")
# Whose a file is: torch's, ours or Python's; another installed library's; or the user's.
_HIDDEN, _INSTALLED, _USERS = range(3)


class _Owners(dict[str, int]):
    """Each file's owner. A plain lookup, since every frame of every operator needs one."""

    def __missing__(self, file: str) -> int:
        if file.startswith(LIBRARIES):
            self[file] = _HIDDEN
        elif "site-packages" in file or "dist-packages" in file:
            self[file] = _INSTALLED
        else:
            self[file] = _HIDDEN if file.startswith((_STANDARD, "<frozen")) else _USERS
        return self[file]


_OWNERS = _Owners()
# The path of the layer that is being run in place of all that a scan has.
_scanned_layer = contextvars.ContextVar("scanned_layer", default="")


class Locator:
    """Serves one recording."""

    def __init__(self) -> None:
        # The wrapped module, as the code sees it. Paths start from there.
        self.root: nn.Module | None = None
        # By id. Each entry holds its module, so that no other can get that id.
        self._paths: dict[int, tuple[nn.Module, str]] = {}
        # By autograd's number for a step on its tape: where that step was added.
        self._steps: dict[int, Location] = {}
        self._outer_backward = backward_id()

    def here(self) -> Location:
        """Returns the location of the operator that is being recorded."""
        lines, module_call = _look_around(sys._getframe(1))
        layer = self._layer(module_call) if module_call else ""
        is_backward = backward_id() != self._outer_backward
        forward = self._steps.get(running_autograd_number()) if is_backward else None
        if forward is not None:
            # A custom backward has lines of its own.
            location = Location(lines or forward.lines, layer or forward.layer, True)
        elif lines and _OWNERS[lines[0].file] == _USERS:
            location = Location(lines, layer, is_backward)
        else:
            location = Location(self._caller + lines, layer, is_backward)
        # Autograd adds a step just before its operator runs.
        self._steps.setdefault(next_autograd_number() - 1, location)
        return location

    @functools.cached_property
    def _caller(self) -> tuple[Line, ...]:
        """The user's line that has led to this recording, for code that is all a library's."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if _OWNERS[frame.f_code.co_filename] == _USERS:
                return (_line(frame),)
        return ()

    def _layer(self, module_call: types.FrameType) -> str:
        module = module_call.f_locals["self"]
        if id(module) not in self._paths:
            if self.root is not None:
                self._add_paths(self.root, "")
                self.root = None
            if id(module) not in self._paths:
                # A module in a closure. The outermost one that is running may hold it.
                for outer in reversed(_running_modules(module_call)):
                    self._add_paths(outer, type(outer).__name__)
        return _described(module, self._paths[id(module)][1])

    def _add_paths(self, module: nn.Module, prefix: str) -> None:
        if id(module) not in self._paths:
            for path, part in module.named_modules(prefix=prefix):
                self._paths.setdefault(id(part), (part, path))


def may_fail(op: Any, args: tuple[Any, ...]) -> bool:
    """Views, and arithmetic on floats, cannot. They are most of a graph, and need no location."""
    if not isinstance(op, OpOverload):
        return True
    if op.is_view:
        return False
    is_on_floats = bool(args) and type(args[0]) is Value and args[0].dtype.is_floating_point
    return not (is_on_floats and _is_arithmetic(op))


@functools.cache
def _is_arithmetic(op: OpOverload) -> bool:
    return op.namespace == "aten" and torch.Tag.pointwise in op.tags


def note_layer(error: Exception, root: nn.Module | None) -> None:
    """Adds the layer's path to an error of the user's Python. Its traceback has only classes."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    calls = [frame for frame in frames if frame.f_code is _MODULE_CALL]
    # The frames of an error that is raised a second time may have been cleared.
    modules = [frame.f_locals["self"] for frame in calls if "self" in frame.f_locals]
    if not modules or modules[-1] is root:
        return
    holders = [(outer, type(outer).__name__) for outer in modules]
    for holder, prefix in holders if root is None else [(root, ""), *holders]:
        for path, part in holder.named_modules(prefix=prefix):
            if part is modules[-1]:
                return note_location(error, Location((), _described(part, path)))


@contextlib.contextmanager
def for_any_layer(root: nn.Module, layer: nn.Module) -> Iterator[None]:
    """Shows a path in this layer as `layers.*.mlp`, since a scan runs its code for others too."""
    path = next((path for path, part in root.named_modules() if part is layer), "")
    token = _scanned_layer.set(path)
    try:
        yield
    except Exception as error:
        note_layer(error, root)
        raise
    finally:
        _scanned_layer.reset(token)


def _look_around(frame: types.FrameType | None) -> tuple[tuple[Line, ...], types.FrameType | None]:
    """Returns a location's lines, and the frame of the innermost call of a module."""
    lines: tuple[Line, ...] = ()
    module_call = None
    wanted = _INSTALLED
    while frame is not None and (code := frame.f_code) is not _START:
        if code is _MODULE_CALL:
            module_call = module_call or frame
        elif (owner := _OWNERS[code.co_filename]) >= wanted:
            lines, wanted = (_line(frame), *lines), owner + 1
        if wanted > _USERS and module_call:
            break
        frame = frame.f_back
    return lines, module_call


def _running_modules(frame: types.FrameType | None) -> list[nn.Module]:
    """From the innermost."""
    modules = []
    while frame is not None and frame.f_code is not _START:
        if frame.f_code is _MODULE_CALL:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    return modules


def _line(frame: types.FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def _described(module: nn.Module, path: str) -> str:
    kind = type(module).__name__
    if (layer := _scanned_layer.get()) and path.startswith(f"{layer}."):
        path = f"{layer.rpartition('.')[0]}.*{path.removeprefix(layer)}".removeprefix(".")
    return kind if path in ("", kind) else f"'{path}' ({kind})"
