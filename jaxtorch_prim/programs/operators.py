"""What an ATen operator does with its arguments, read from its schema and tags."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload, schema

# Their schemas predate mutation annotations, but they update these arguments when training.
_BATCH_NORMS = {
    *(f"{library}_batch_norm" for library in ("native", "cudnn", "miopen")),
    *(f"batch_norm_{job}" for job in ("update_stats", "gather_stats", "gather_stats_with_counts")),
}
_RUNNING_STATISTICS = ("running_mean", "running_var")


def leaves(tree: Any, kind: type) -> Iterator[Any]:
    """The instances of `kind` in nested operator arguments or results."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(item, kind):
                yield item
            elif isinstance(item, (list, tuple, dict)):
                yield from leaves(item, kind)


def map_leaves(function: Callable[[Any], Any], tree: Any, kind: type) -> Any:
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {name: map_leaves(function, item, kind) for name, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(function, item, kind) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return tree


def with_leaves(tree: Any, replacements: Iterable[Any], kind: type) -> Any:
    """The tree with its instances of `kind` replaced, in order."""
    remaining = iter(replacements)
    return map_leaves(lambda _: next(remaining), tree, kind)


class Operator:
    def __init__(self, op: OpOverload) -> None:
        arguments = schema(op).arguments
        self.op = op
        self.name = schema(op).name.partition("::")[2]
        self.positions = {argument.name: i for i, argument in enumerate(arguments)}
        self._defaults = {argument.name: argument.default_value for argument in arguments}
        self.changes_only_layout = torch.Tag.inplace_view in op.tags
        self._written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        # Attention's backward has the tag too, but is given its forward's seed.
        self._is_seeded = (
            torch.Tag.nondeterministic_seeded in op.tags and "backward" not in self.name
        )
        self._is_batch_norm = self.name in _BATCH_NORMS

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
        if self._is_batch_norm and self.argument("training", args, kwargs) is not False:
            names = _RUNNING_STATISTICS
        if not names or (self.changes_only_layout and "resize" not in self.name):
            return []
        return list(leaves([self.argument(name, args, kwargs) for name in names], kind))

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


operator = functools.cache(Operator)
