"""The ways in which running or tracing a program stops short."""


class Unbatchable(Exception):
    """A graph cannot be vectorised, so it has to run once for each row."""


class Retry(Exception):
    """The run learnt something that changes how it must be set up, and has to start again."""
