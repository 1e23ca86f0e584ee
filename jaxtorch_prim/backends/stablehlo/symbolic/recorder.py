"""Records code on tensors with symbolic sizes. Its Values have JAX's dimensions, and no strides."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import OpOverload, schema
from jaxtorch_prim._compat.torch_symbolic import expression
from jaxtorch_prim._compat.torch_tensors import DATA_DEPENDENT_ERRORS, FakeTensor
from jaxtorch_prim.backends.stablehlo.arrays import torch_dtype
from jaxtorch_prim.backends.stablehlo.symbolic.sizes import Sizes
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.kinds import Function, Require
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import leaves, map_leaves
from jaxtorch_prim.tracing import sites
from jaxtorch_prim.tracing.guard import OperatorGuard, Tensors
from jaxtorch_prim.tracing.recording import leaving_no_mark
from jaxtorch_prim.tracing.trace import Facts, with_discoveries

_CPU = torch.device("cpu")
_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}

Run = Callable[[OperatorGuard, Tensors], Tensors]


def record_symbolically(run: Run, inputs: Sequence[Any], sizes: Sizes, facts: Facts) -> Graph:
    """`inputs` have JAX's shapes and dtypes."""

    def attempt(facts: Facts) -> Graph:
        recorder = _Recorder(sizes, facts)
        with leaving_no_mark(recorder, []), sizes.fakes.dispatching():
            tensors = [*map(recorder.placeholder, inputs)]
            values = [*map(recorder.value, tensors)]
            with recorder.watching(mark_draws=facts.steers_generator):
                outputs = [*map(recorder.value, run(recorder, tensors))]
        return Graph(values, recorder.constants, recorder.nodes, outputs)

    return with_discoveries(attempt, facts)


class _Recorder(OperatorGuard):
    def __init__(self, sizes: Sizes, facts: Facts) -> None:
        super().__init__(_CPU, facts)
        self._sizes = sizes
        self.nodes: list[Node] = []
        self.constants: dict[Value, torch.Tensor] = {}
        # It holds on to the tensors, so that no id is used twice.
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}

    def placeholder(self, like: Any) -> torch.Tensor:
        shape = [*map(self._sizes.to_torch, like.shape)]
        with self._sizes.fakes.computing():
            tensor = torch.empty(shape, dtype=torch_dtype(like.dtype), device=_CPU)
        self.adopt([tensor])
        self._define(tensor)
        return tensor

    def value(self, tensor: torch.Tensor) -> Value:
        if id(tensor) not in self._values:
            if isinstance(tensor, FakeTensor):
                raise self.stop(TracingError("it assigns to .data, or uses a tensor from before"))
            with no_dispatch_modes():
                self.constants[self._define(tensor)] = tensor.detach()
        return self._values[id(tensor)][1]

    def require(self, holds: torch.Tensor, message: str) -> None:
        self.nodes.append(Node(Require(message), (self.value(holds),), {}, None))

    def draw_from_own_seed(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        raise self.stop(TracingError("it draws from a generator of its own"))

    def execute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        base, skipped = (op.op, 1) if isinstance(op, Draw) else (op, 0)
        if not isinstance(base, OpOverload):
            raise self.stop(TracingError(f"it calls the higher-order operator {op}"))
        info, declared = operator(base), schema(base).arguments
        types = [None] * skipped + [argument.type for argument in declared]
        node_args = tuple(map(self._argument, args, types))
        node_kwargs = {
            n: self._argument(x, declared[info.positions[n]].type) for n, x in kwargs.items()
        }
        written = info.written(args[skipped:], kwargs)
        try:
            with self._sizes.fakes.computing():
                result = base(*args[skipped:], **kwargs)
        except DATA_DEPENDENT_ERRORS:
            raise self.stop(TracingError(f"it reads a value, at {sites.place()}")) from None
        made = leaves(result, torch.Tensor)
        if base.namespace == "profiler" or (result is not None and not made):
            return result
        if base in table.RESIZES or any(argument.is_out for argument in declared):
            raise self.stop(TracingError(f"{base} may resize a tensor"))
        storages = {id(tensor): self.value(tensor).storage for tensor in written}
        if not all(isinstance(tensor, FakeTensor) for tensor in written):
            raise self.stop(TracingError(f"{base} writes to a constant"))
        writes = frozenset(storages.values())
        if base.is_view or info.changes_only_layout:
            storages = dict.fromkeys(map(id, made), node_args[0].storage)
        values = map_leaves(lambda t: self._define(t, storages.get(id(t))), result, torch.Tensor)
        self.nodes.append(Node(op, node_args, node_kwargs, values, writes))
        return result

    def _argument(self, item: Any, declared: Any) -> Any:
        """A size that stands for a number becomes an array. One that stands for a size stays so."""
        if type(item) in _NUMBERS and "int" not in str(declared).lower():
            number = Value((), (), 0, _NUMBERS[type(item)], _CPU, object())
            compute = functools.partial(self._sizes.array, expression(item))
            self.nodes.append(Node(Function(compute), (), {}, number))
            return number
        return map_leaves(
            self._sizes.to_jax, map_leaves(self.value, item, torch.Tensor), torch.SymInt
        )

    def _define(self, tensor: torch.Tensor, storage: object = None) -> Value:
        if tensor.is_conj() or tensor.is_neg() or tensor.layout != torch.strided:
            raise self.stop(TracingError("it uses a sparse tensor, or a lazy conjugate"))
        shape = tuple(map(self._sizes.to_jax, tensor.shape))
        value = Value(shape, (), 0, tensor.dtype, _CPU, storage or object())
        self._values[id(tensor)] = tensor, value
        return value
