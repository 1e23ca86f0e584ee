"""Records operators on fake tensors as an FX graph, with nothing patched outside this thread."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from jaxtorch_prim._compat.torch_modes import DispatchMode, no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import UNSAFE_VIEW, OpOverload
from jaxtorch_prim._compat.torch_tensors import FakeTensor, new_fake_mode
from jaxtorch_prim.programs.graphs.graph import Value
from jaxtorch_prim.programs.operators import leaves, map_leaves

aten = torch.ops.aten

Decompositions = Mapping[Any, Callable[..., Any]]


@dataclasses.dataclass
class _Known:
    # Held so that its id is not used twice.
    tensor: torch.Tensor
    node: fx.Node


class Tracer(DispatchMode):
    """Every node gets its fake result as `meta["val"]`."""

    def __init__(self, device: torch.device, decompositions: Decompositions) -> None:
        super().__init__()
        self.device = device
        self.graph = fx.Graph()
        self._decompositions = decompositions
        self._fake_mode = new_fake_mode()
        self._known: dict[int, _Known] = {}
        self._constants: dict[str, torch.Tensor] = {}

    def local(self, device: torch.device) -> torch.device:
        """A graph is traced for a type of device, and runs on any one of them."""
        return self.device if device.type == self.device.type else device

    def blank(self, like: Value) -> torch.Tensor:
        with no_dispatch_modes(), self._fake_mode:
            device = self.local(like.device)
            return aten.empty_strided(like.shape, like.strides, dtype=like.dtype, device=device)

    def placeholder(self, like: Value) -> torch.Tensor:
        return self._define(self.blank(like), self.graph.placeholder(f"input{len(self._known)}"))

    def constant(self, tensor: torch.Tensor) -> torch.Tensor:
        name = f"constant{len(self._constants)}"
        with no_dispatch_modes():
            real = tensor.detach().resolve_conj().resolve_neg()
        self._constants[name] = real
        like = Value(tuple(real.shape), real.stride(), 0, real.dtype, real.device, None)
        return self._define(self.blank(like), self.graph.get_attr(name))

    def emit(self, target: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        node_args, node_kwargs = map_leaves(self._node, (tuple(args), kwargs), torch.Tensor)
        return self._define(result, self.graph.call_function(target, node_args, node_kwargs))

    def finish(self, outputs: Sequence[torch.Tensor]) -> fx.GraphModule:
        """Keeps what the outputs need, and the checks, which are calls without a result."""
        self.graph.output(tuple(map(self._node, outputs)))
        for node in reversed(self.graph.nodes):
            has_result = any(True for _ in leaves(node.meta.get("val"), torch.Tensor))
            if has_result and not node.users and node.op != "placeholder":
                self.graph.erase_node(node)
        return fx.GraphModule(self._constants, self.graph)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return op(*args)
        args, kwargs = map_leaves(self._fake, (args, kwargs), torch.Tensor)
        if op in (aten.detach.default, aten.alias.default, aten.lift_fresh.default):
            with self._fake_mode:
                alias = aten.alias(args[0])
            self._known[id(alias)] = _Known(alias, self._node(args[0]))
            return alias
        if (decomposition := self._decompositions.get(op)) is not None:
            with self:
                if (result := decomposition(*args, **kwargs)) is not NotImplemented:
                    return result
        return self._record(op, args, kwargs)

    def _record(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._fake_mode:
            result = op(*args, **kwargs)
        if result is not None and not any(True for _ in leaves(result, torch.Tensor)):
            return result  # A fact about shapes.
        # Whoever runs the graph may choose other layouts, for which a view would fail.
        is_view = op in (aten.view.default, UNSAFE_VIEW)
        return self.emit(aten.reshape.default if is_view else op, args, kwargs, result)

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self.constant(tensor)

    def _node(self, tensor: torch.Tensor) -> fx.Node:
        return self._known[id(tensor)].node

    def _define(self, result: Any, node: fx.Node) -> Any:
        node.meta["val"] = result
        if isinstance(result, torch.Tensor):
            self._known[id(result)] = _Known(result, node)
        elif isinstance(result, (list, tuple)):
            for position, item in enumerate(result):
                if any(True for _ in leaves(item, torch.Tensor)):
                    self._define(item, self.graph.call_function(operator.getitem, (node, position)))
        return result
