"""The tested range of JAX and torch. Older versions are refused, and newer ones get a warning."""

import re
import warnings

import jax
import torch

FOUND = {"jax": jax.__version__, "torch": str(torch.__version__)}
OLDEST = {"jax": "0.10.2", "torch": "2.11"}
# Their patch releases count as tested too.
NEWEST = {"jax": "0.12", "torch": "2.16"}


def release(version: str) -> tuple[int, ...]:
    """Returns the leading numbers of a version: (2, 13, 0) for "2.13.0+cpu"."""
    match = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, match.group().split("."))) if match else ()


def versions_that_work() -> str:
    """Returns a sentence with the tested range, and the command that installs it."""
    tested = " and ".join(f"{name} {OLDEST[name]} to {NEWEST[name]}" for name in FOUND)
    ranges = []
    for name in FOUND:
        major, minor = release(NEWEST[name])
        ranges.append(f"'{name}>={OLDEST[name]},<{major}.{minor + 1}'")
    return f"It works with {tested}: pip install {' '.join(ranges)}"


def _check() -> None:
    if old := [name for name in FOUND if release(FOUND[name]) < release(OLDEST[name])]:
        needs = " and ".join(f"{name} >= {OLDEST[name]} (found {FOUND[name]})" for name in old)
        command = " ".join(f"'{name}>={OLDEST[name]}'" for name in old)
        raise ImportError(f"jaxtorch_prim needs {needs}. Run: pip install --upgrade {command}")
    if new := [name for name in FOUND if release(FOUND[name])[:2] > release(NEWEST[name])]:
        untested = " and ".join(f"{name} {FOUND[name]}" for name in new)
        warnings.warn(
            f"jaxtorch_prim has not been tested with {untested}. Check it with `python -m "
            f"jaxtorch_prim`. {versions_that_work()}",
            stacklevel=1,
        )


_check()
