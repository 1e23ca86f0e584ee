"""Where in the user's code an operator is being called."""

import dis
import functools
import itertools
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from jaxtorch_prim.guard.interrupts import LIBRARIES

_PACKAGE = LIBRARIES[1]
_BROADCASTS = "broadcast_tensors", "_validate_sample"
_BARE_EXCEPT = "PUSH_EXC_INFO", "POP_TOP"


def start(run: Callable[..., Any], *args: Any) -> Any:
    """Calls `run`. Sites count from here, so they do not depend on who asked for the run."""
    return run(*args)


def site() -> Hashable:
    """Returns a value that is the same whenever the code gets here by the same calls."""
    frames = list(_frames())
    lines = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
    # The columns tell two reads on one line apart.
    return lines, _position(frames[0].f_code, frames[0].f_lasti) if frames else None


def place() -> str:
    """Returns the file and line, outside torch if there is one."""
    frames = list(_frames())
    own = [frame for frame in frames if not frame.f_code.co_filename.startswith(LIBRARIES)]
    return next((f"{f.f_code.co_filename}:{f.f_lineno}" for f in own or frames), "the call itself")


def origin_of(error: BaseException) -> Hashable:
    """Returns a value that is equal for errors from one step of the code, on any kind of tensor."""
    steps: list[tuple[str, int, int]] = []
    entry = error.__traceback__
    is_in_operator = False
    while entry is not None:
        code = entry.tb_frame.f_code
        is_in_operator |= code.co_name == "__torch_dispatch__"
        if code is start.__code__:
            steps.clear()
        # Inside an operator, torch's own real and fake kernels go different ways.
        elif not code.co_filename.startswith(LIBRARIES if is_in_operator else _PACKAGE):
            steps.append((code.co_filename, code.co_firstlineno, entry.tb_lasti))
        entry = entry.tb_next
    return tuple(steps)


def is_broadcasting() -> bool:
    """Whether the innermost function is one of torch's that only see if shapes broadcast."""
    code = next((frame.f_code for frame in _frames()), None)
    return (
        code is not None and code.co_name in _BROADCASTS and code.co_filename.startswith(LIBRARIES)
    )


def is_inside_try(depth: int | None = None) -> bool:
    """Whether one of the innermost `depth` functions may catch an error that is raised here."""
    own = (frame for frame in _frames() if not frame.f_code.co_filename.startswith(LIBRARIES))
    near = itertools.islice(own, depth)
    return any(frame.f_lasti in span for frame in near for span in _guarded_spans(frame.f_code))


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not start.__code__:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=1024)
def _position(code: types.CodeType, offset: int) -> Hashable:
    return next(itertools.islice(code.co_positions(), offset // 2, None))


@functools.lru_cache(maxsize=1024)
def _guarded_spans(code: types.CodeType) -> list[range]:
    """The bytecode that has a handler, in a function with an `except` or a `suppress`."""
    bytecode = dis.Bytecode(code)
    pairs = itertools.pairwise(instruction.opname for instruction in bytecode)
    has_except = any(pair[0] == "CHECK_EXC_MATCH" or pair == _BARE_EXCEPT for pair in pairs)
    if not has_except and "suppress" not in code.co_names:
        return []
    return [range(x.start, x.end) for x in bytecode.exception_entries]  # type: ignore[attr-defined]
