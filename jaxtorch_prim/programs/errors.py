"""The ways in which running or tracing a program stops short."""


class Refusal(RuntimeError):
    """The code asks for something that has no right answer here, on any backend."""


class Untraceable(RuntimeError):
    """The code cannot be recorded as a graph. It may well run eagerly."""


class Unbatchable(Exception):
    """A graph cannot be vectorised, so it has to run once for each row."""


class Retry(Exception):
    """The run learnt something that changes how it must be set up, and has to start again."""
