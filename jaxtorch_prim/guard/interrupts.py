"""Holds back Ctrl-C and timers while torch's thread state is half changed.

An exception in the middle of entering or leaving a fake mode would leave that mode on for good.
"""

import contextlib
import functools
import signal
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

# The folders of code that is not the user's.
LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_STANDARD = sysconfig.get_path("stdlib")
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)

_pending: list[Callable[[], object]] = []


def deliver_interrupts() -> None:
    """Runs the signal handlers that have been held back. They may raise."""
    while _pending and threading.current_thread() is threading.main_thread():
        _pending.pop(0)()


@contextlib.contextmanager
def held_interrupts() -> Iterator[None]:
    """Holds a signal until the next operator or the end, unless the user's own code is running."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {
        n: h for n in _SIGNALS if is_main and callable(h := signal.getsignal(n))
    }
    is_holding = False

    def hold(number: int, frame: Any) -> None:
        # A second signal is never held, so that a loop inside torch can still be stopped.
        if is_holding and not _pending and not _is_in_users_code(frame):
            _pending.append(functools.partial(handlers[number], number, None))
        else:
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        is_holding = True
        yield
    finally:
        is_holding = False
        for number, handler in handlers.items():
            if signal.getsignal(number) is hold:
                signal.signal(number, handler)
        deliver_interrupts()


def _is_in_users_code(frame: Any) -> bool:
    codes = [caller.f_code for caller, _ in traceback.walk_stack(frame)]
    if any(code.co_name == "__torch_dispatch__" for code in codes):
        return False
    # The standard library works for whoever called it.
    files = (code.co_filename for code in codes)
    file = next(
        (f for f in files if not f.startswith((_STANDARD, "<")) or "site-packages" in f), ""
    )
    return not file.startswith(LIBRARIES)
