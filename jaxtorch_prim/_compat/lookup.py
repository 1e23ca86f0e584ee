"""Finds the private names of JAX and torch, any of which a new release may remove.

A name is `required` or `optional`. A missing required name fails the import of this package with
one line. An optional one only buys speed, and its user has a slower way that gives the same result.
Names are written as "module:attribute.path".
"""

import contextlib
import pkgutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxtorch_prim._compat.versions import FOUND, versions_that_work

# Each name that has been looked up, and whether it is required.
NAMES: dict[str, bool] = {}
# The optional names that are missing, or that no longer behave as this package expects.
UNAVAILABLE: set[str] = set()


def required(name: str) -> Any:
    """Returns the object of this name, or raises ImportError."""
    NAMES[name] = True
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise _missing(name) from None


def require_attributes(example: object, *attributes: str) -> None:
    """Raises ImportError unless objects of this class, or like this one, have these attributes."""
    kind = example if isinstance(example, type) else type(example)
    # A class's constructor shows the attributes that its objects get.
    constructors = (getattr(kind, name) for name in ("__new__", "__init__") if example is kind)
    codes = [function.__code__ for function in constructors if hasattr(function, "__code__")]
    set_by_init = {name for code in codes for name in (*code.co_names, *code.co_varnames)}
    for attribute in attributes:
        name = f"{kind.__module__}:{kind.__name__}.{attribute}"
        NAMES[name] = True
        if attribute not in set_by_init and not hasattr(example, attribute):
            raise _missing(name)


def optional(name: str) -> Any:
    """Returns the object of this name, or None."""
    NAMES.setdefault(name, False)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        UNAVAILABLE.add(name)
        return None


def works(feature: str, *probes: Callable[[], Any]) -> Any:
    """Returns the first true result of these probes, or None. A probe that raises has failed.

    This finds the optional names that still exist, but take other arguments than they did.
    """
    for probe in probes:
        # On a new thread, which has none of the caller's traces, meshes and modes.
        with contextlib.suppress(Exception), ThreadPoolExecutor(1) as pool:
            if result := pool.submit(probe).result():
                return result
    UNAVAILABLE.add(feature)
    return None


def _missing(name: str) -> ImportError:
    library = "jax" if name.startswith("jax") else "torch"
    return ImportError(
        f"jaxtorch_prim needs {name.replace(':', '.')}, which {library} {FOUND[library]} does not "
        f"have. {versions_that_work()}"
    )
