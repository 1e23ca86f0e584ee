"""What a backend hands to the handler: how to run one program on one type of device."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch

from jaxtorch_prim.guard.facts import Facts
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir.graph import Graph, is_literal
from jaxtorch_prim.passes.workload import is_small


class Placement(NamedTuple):
    """The results that a program writes into XLA's buffers itself."""

    # Their positions. The program takes these buffers after its operands.
    results: tuple[int, ...] = ()
    # The axes of those that are not row-major, from the slowest to the fastest.
    layouts: Mapping[int, tuple[int, ...]] = MappingProxyType({})
    # Operands that are updated in place, and the results that they become.
    aliases: Mapping[int, int] = MappingProxyType({})
    # As `layouts`, for the operands that it wants in another order.
    operand_layouts: Mapping[int, tuple[int, ...]] = MappingProxyType({})


Build = Callable[[torch.device], Callable[..., Tensors]]


class Plan(NamedTuple):
    """`build(device)` returns a function from the operands to the results."""

    # For `explain`: the backend that will really run, and why.
    backend: str
    reason: str
    graph: Graph | None
    build: Build
    facts: Facts
    placement: Placement = Placement()
    # Compiled code that the handler can run in place of `build`'s function, with no GIL.
    native: object | None = None
    # Whether `build`'s function only launches `graph`'s kernels, so that CUDA can capture those.
    can_be_captured: bool = False
    # A call that the graph fails on takes another path, and may run the user's Python.
    has_fallback: bool = False
    # Whether `graph` is for one row of a `vmap`, and runs in a loop.
    loops_over_rows: bool = False

    @property
    def runs_only_aten(self) -> bool:
        """Whether none of the user's code runs, which might keep a tensor or read its own."""
        if self.graph is None or self.has_fallback:
            return False
        return not any(node.is_foreign for node in self.graph.nodes)

    @property
    def hides_operands(self) -> bool:
        """Whether the user's code never sees an operand. The eager backend hands it copies."""
        return self.graph is None or not any(node.is_foreign for node in self.graph.nodes)

    @property
    def is_small(self) -> bool:
        return self.graph is not None and is_small(self.graph)

    @property
    def is_large(self) -> bool:
        """Code with no graph, or with sizes that depend on values, is neither small nor large."""
        return self.graph is not None and not self.graph.is_varying and not is_small(self.graph)

    @property
    def may_read_torch_memory(self) -> bool:
        """Whether it can read tensors that torch may still be writing to. A literal is finished."""
        constants = self.graph.constants.values() if self.graph else ()
        return not self.runs_only_aten or not all(map(is_literal, constants))
