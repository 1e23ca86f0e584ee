"""What the CUDA stand-in was asked to do. Import it in a process that `run.py` has started."""

import contextlib
import ctypes
import os
import re
from typing import NamedTuple

_library = ctypes.CDLL("libstand_in.so", mode=os.RTLD_NOLOAD)
_library.stand_in_stop_journal.restype = ctypes.c_char_p


class Entry(NamedTuple):
    # launch, copy, fill, synchronise, record, wait, begin capture or captured.
    kind: str
    # A kernel's name, an entry point's, or a copy's direction.
    name: str
    device: int
    stream: int
    # The bytes of a copy or fill, the handle of an event, or the size of a CUDA graph.
    amount: int


class Journal(list):
    """The entries of all threads, in order."""

    def of(self, kind, name=""):
        """Returns the entries of this kind whose names have the regular expression in them."""
        return Journal(
            entry for entry in self if entry.kind == kind and re.search(name, entry.name)
        )

    def launches(self, name=""):
        return len(self.of("launch", name))

    @property
    def synchronisations(self):
        return len(self.of("synchronise"))

    @property
    def bytes_copied(self):
        """By memcpy. A copy that a kernel makes is a launch."""
        return sum(entry.amount for entry in self.of("copy"))


@contextlib.contextmanager
def recording():
    """Yields a journal, which is filled in when the block ends."""
    journal = Journal()
    _library.stand_in_start_journal()
    try:
        yield journal
    finally:
        for line in _library.stand_in_stop_journal().decode().splitlines():
            kind, name, *numbers = line.split("\t")
            journal.append(Entry(kind, name, *map(int, numbers)))


@contextlib.contextmanager
def flags_read_as(answer):
    """Fixes what `bool(tensor)` gives, since no kernel has computed it. Other reads give zeros."""
    _library.stand_in_answer_flags(int(answer))
    try:
        yield
    finally:
        _library.stand_in_answer_flags(-1)


@contextlib.contextmanager
def captures_failing():
    """Makes each capture fail, as one does when a library makes a call that CUDA forbids in it."""
    _library.stand_in_refuse_capture(True)
    try:
        yield
    finally:
        _library.stand_in_refuse_capture(False)
