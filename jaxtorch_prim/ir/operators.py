"""What an ATen operator does with its arguments, read from its schema and tags."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload, schema
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.trees import leaves

_RUNNING_STATISTICS = ("running_mean", "running_var")


class Operator:
    """Get one from `operator(op)`. Facts that no schema tells are in `operator_table`."""

    def __init__(self, op: OpOverload) -> None:
        arguments = schema(op).arguments
        self.op = op
        self.name = schema(op).name.partition("::")[2]
        self.positions = {argument.name: i for i, argument in enumerate(arguments)}
        self._defaults = {argument.name: argument.default_value for argument in arguments}
        self.changes_only_layout = torch.Tag.inplace_view in op.tags
        self._keeps_memory = self.changes_only_layout and op not in table.RESIZES
        self._written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self._is_seeded = (
            torch.Tag.nondeterministic_seeded in op.tags and op not in table.ATTENTION_BACKWARD
        )
        self._hides_writes = op in table.HIDDEN_WRITES
        self._written += ["reserve"] if op in table.WRITES_WORKSPACE else []

    def argument(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The value passed for `name`, or its default. None if there is no such argument."""
        position = self.positions.get(name, len(args))
        return (
            args[position] if position < len(args) else kwargs.get(name, self._defaults.get(name))
        )

    def written(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], kind: type = torch.Tensor
    ) -> list[Any]:
        """The arguments whose memory this call changes."""
        names: Sequence[str] = self._written
        if self._hides_writes and self.argument("training", args, kwargs) is not False:
            names = _RUNNING_STATISTICS
        if not names or self._keeps_memory:
            return []
        return leaves([self.argument(name, args, kwargs) for name in names], kind)

    def draws(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether this call draws random numbers. Attention without dropout does not."""
        if not self._is_seeded:
            return False
        switches = ("dropout_p", "dropout", "train", "training")
        return all(self.argument(name, args, kwargs) != 0 for name in switches)

    @functools.cached_property
    def with_generator(self) -> OpOverload | None:
        return self.overload_of(self.name, generator="Optional[Generator]")

    def overload_of(self, name: str, **more: str) -> OpOverload | None:
        """The overload of `name` that takes this operator's arguments and `more`, if any."""

        def described(op: OpOverload) -> dict[str, str]:
            return {argument.name: str(argument.type) for argument in schema(op).arguments}

        packet = getattr(getattr(torch.ops, self.op.namespace), name, None)
        overloads = (getattr(packet, n) for n in packet.overloads()) if packet else ()
        wanted = described(self.op) | more
        return next((op for op in overloads if described(op) == wanted), None)


# By an operator's id, since its own hash runs Python.
_OPERATORS: dict[int, Operator] = {}


def operator(op: Any) -> Operator:
    return _OPERATORS.get(id(op)) or _OPERATORS.setdefault(id(op), Operator(op))
