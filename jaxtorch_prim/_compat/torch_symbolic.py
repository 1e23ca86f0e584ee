"""Fake tensors whose sizes are symbols, which only an export with symbolic shapes needs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from jaxtorch_prim._compat.lookup import required


class SymbolicFakes:
    """Its modules take a second to import, so they are looked up here."""

    def __init__(self) -> None:
        shapes = "torch.fx.experimental.symbolic_shapes"
        self._environment = required(f"{shapes}:ShapeEnv")(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
        )
        self._dynamic = required(f"{shapes}:DimDynamic.DYNAMIC")
        self._mode = required("torch._subclasses.fake_tensor:FakeTensorMode")(
            shape_env=self._environment, allow_non_fake_inputs=True, static_shapes=True
        )
        self._count = 0

    def new_size(self, example: int) -> torch.SymInt:
        """Returns a symbol that is at least 2. A branch on it goes the way that `example` does."""
        self._count += 1
        source = required("torch._dynamo.source:ConstantSource")(f"size{self._count}")
        symbol = self._environment.create_symbol(example, source, self._dynamic)
        return self._environment.create_symintnode(symbol, hint=example, source=source)

    def dispatching(self) -> Any:
        """Returns the context for the whole run. Some operators take symbols only in Python."""
        return required("torch._dispatch.python:enable_python_dispatcher")()

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with self._mode:
            yield

    def conditions(self) -> list[Any]:
        """Returns what the run has taken for granted of the sizes, as SymPy expressions."""
        return [guard.expr for guard in self._environment.guards]


def is_always_true(condition: bool | torch.SymBool) -> bool:
    """Whether it holds for every value of its symbols. Unlike `bool`, it records no condition."""
    if isinstance(condition, bool):
        return condition
    return required("torch.fx.experimental.symbolic_shapes:statically_known_true")(condition)


def expression(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    return size.node.expr
