"""Where in the user's code a node comes from. It serves only errors, and no comparison sees it."""

import linecache
from typing import NamedTuple

# Indented, so that the last line at the margin of a traceback is still the error itself.
_OPENING = "  This happened in"


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        """As a traceback shows it, so that an editor can follow it."""
        text = f'  File "{self.file}", line {self.number}, in {self.function}'
        source = linecache.getline(self.file, self.number).strip()
        return f"{text}\n    {source}" if source else text


class Location(NamedTuple):
    """Where an operator was called. For one of a backward pass, where its forward operator was."""

    # The nearest line outside torch. If that is in an installed library, the user's own is first.
    lines: tuple[Line, ...]
    # The innermost module that was running, as in "'blocks.0.embed' (Embedding)". May be empty.
    layer: str
    is_backward: bool = False

    def __str__(self) -> str:
        part = f"the layer {self.layer}" if self.layer else "the torch code"
        if self.is_backward:
            part = f"the backward pass of {part}"
        if not self.lines:
            return f"{_OPENING} {part}."
        return "\n".join([f"{_OPENING} {part}, which was traced at:", *map(str, self.lines)])


def note_location(error: Exception, location: Location | None) -> None:
    """A graph runs none of the user's Python, so its traceback alone would not lead there."""
    has_one = any(note.startswith(_OPENING) for note in getattr(error, "__notes__", ()))
    if location is not None and not has_one:
        error.add_note(str(location))
