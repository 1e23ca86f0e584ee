"""Tells the user about work that takes long."""

import contextlib
import contextvars
import logging
import threading
from collections.abc import Iterator

NOTICE_SECONDS = 3
LOG = logging.getLogger("jaxtorch_prim")
_is_announced = contextvars.ContextVar("is_announced", default=False)


@contextlib.contextmanager
def announced(message: str) -> Iterator[None]:
    """Logs the message if the block is still running after a few seconds.

    Inside another such block, only the outer one speaks.
    """
    timer = threading.Timer(NOTICE_SECONDS, LOG.warning, ("jaxtorch_prim: %s", message))
    timer.daemon = True
    if not _is_announced.get():
        timer.start()
    token = _is_announced.set(True)
    try:
        yield
    finally:
        _is_announced.reset(token)
        timer.cancel()
