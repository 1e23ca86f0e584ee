"""Torch's symbolic sizes. Their modules take a second to import, so each is looked up late."""

from typing import Any

import torch

from jaxtorch_prim._compat.lookup import required

_SHAPES = "torch.fx.experimental.symbolic_shapes"


class Symbols:
    """The symbols of one recording, and the conditions that it has put on them."""

    def __init__(self) -> None:
        self._environment = required(f"{_SHAPES}:ShapeEnv")(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
        )
        self._dynamic = required(f"{_SHAPES}:DimDynamic.DYNAMIC")
        self._count = 0

    def new_size(self, example: int) -> torch.SymInt:
        """Returns a symbol that is at least 2. A branch on it goes the way that `example` does."""
        self._count += 1
        source = required("torch._dynamo.source:ConstantSource")(f"size{self._count}")
        symbol = self._environment.create_symbol(example, source, self._dynamic)
        return self._environment.create_symintnode(symbol, hint=example, source=source)

    def conditions(self) -> list[Any]:
        """Returns what the run has taken for granted of the sizes, as SymPy expressions."""
        return [guard.expr for guard in self._environment.guards]


def symbolic_dispatch() -> Any:
    """Returns the context for code that sees symbols. Some operators take them only in Python."""
    return required("torch._dispatch.python:enable_python_dispatcher")()


def is_always_true(condition: bool | torch.SymBool) -> bool:
    """Whether it holds for every value of its symbols. Unlike `bool`, it records no condition."""
    if isinstance(condition, bool):
        return condition
    return required(f"{_SHAPES}:statically_known_true")(condition)


def expression(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    return size.node.expr
