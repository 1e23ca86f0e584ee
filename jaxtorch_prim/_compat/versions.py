"""Refuses versions of JAX and torch that are too old, before anything else can trip on them."""

import re

import jax
import torch

_OLDEST = {"jax": "0.10.2", "torch": "2.11"}


def release(version: str) -> tuple[int, ...]:
    """The leading numbers of a version: (2, 13, 0) for "2.13.0+cpu"."""
    match = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, match.group().split("."))) if match else ()


def require_supported(found: dict[str, str]) -> None:
    old = [name for name, oldest in _OLDEST.items() if release(found[name]) < release(oldest)]
    if old:
        needs = " and ".join(f"{name} >= {_OLDEST[name]} (found {found[name]})" for name in old)
        command = " ".join(f"'{name}>={_OLDEST[name]}'" for name in old)
        raise ImportError(f"jaxtorch_prim needs {needs}. Run: pip install --upgrade {command}")


require_supported({"jax": jax.__version__, "torch": str(torch.__version__)})
