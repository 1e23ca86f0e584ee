"""Takes the clock out of a test of `backend="fastest"`."""

from jaxtorch_prim.backends.fastest import backend, timing
from jaxtorch_prim.backends.fastest.tuning import Choice


def choose(monkeypatch, winner):
    """Every program that can be tuned gets this candidate, with no measurement and no check."""
    monkeypatch.setattr(backend, "remembered", lambda *_: Choice(winner, {winner: 0.0}))


def set_times(monkeypatch, seconds):
    """Candidates are compiled and checked, and get these times. Returns the names it has timed."""
    timed = []

    def side_by_side(runs, rounds, deadline):
        timed.extend(runs)
        return {name: seconds[name] for name in runs}

    monkeypatch.setattr(timing, "side_by_side", side_by_side)
    return timed
