"""Where a recording gets the flags and integers that the code reads, and that its graph checks.

They come from an earlier run, by the place where they are read. Or they come from an example: real
inputs, on which the graph so far is run whenever the code asks for a value.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import call_from_mode, no_dispatch_modes
from jaxtorch_prim.ir.formulas import Formula
from jaxtorch_prim.ir.graph import Graph, Node, Number, Value
from jaxtorch_prim.ir.interpreter import Interpreter
from jaxtorch_prim.ir.trees import leaves
from jaxtorch_prim.tracing import sites
from jaxtorch_prim.tracing.trace import Assumptions

# A place that is reached more often than this, with answers that differ, is taken for the test of
# a solver's loop. Few calls would share one graph of that.
MOST_CHANGING_ANSWERS = 12
_MOST_GUESSES = 64


class Answers:
    def __init__(
        self, assumptions: Assumptions, so_far: Graph, example: Sequence[torch.Tensor] | None
    ) -> None:
        """`so_far` holds the recorder's own lists, which grow."""
        self._assumptions = assumptions
        self._example = None if example is None else _Example(so_far, example)
        # What the example has answered: by site in the order of asking, or by a symbol's name.
        self._new: dict[Hashable, tuple[Any, ...]] = {}
        self._asked: collections.Counter[Hashable] = collections.Counter()

    @property
    def assumptions(self) -> Assumptions:
        """Those with which a later recording takes the same path, and needs no example."""
        if not self._new:
            return self._assumptions
        return self._assumptions._replace(answers={**self._assumptions.answers, **self._new})

    def restart(self) -> None:
        self._asked.clear()

    def read(self, site: Hashable, value: Value) -> Any:
        """Returns the next answer at this site, which is this value's one element, or None."""
        return self._next(site, lambda example: example.number(value))

    def size(self, site: Hashable, node: Node, axis: int) -> int | None:
        """As `read`, for a size of the first result of a node that is not yet recorded."""
        return self._next(site, lambda example: example.size(node, axis))

    def _next(self, site: Hashable, ask: Callable[["_Example"], Any]) -> Any:
        turn = self._asked[site]
        self._asked[site] += 1
        if (earlier := self._assumptions.answers.get(site)) is not None:
            is_steady = len(set(earlier)) == 1
            return earlier[0] if is_steady else earlier[turn] if turn < len(earlier) else None
        answer = self._on_example(ask)
        answers = (*self._new.get(site, ())[:turn], answer)
        if answer is None or (turn >= MOST_CHANGING_ANSWERS and len(set(answers)) > 1):
            return None
        self._new[site] = answers
        return answer

    def condition(self, condition: Formula, symbols: Mapping[str, Number]) -> bool | None:
        """Returns the answer to a condition on sizes, or None."""
        if not self._assumptions.has_fallback:
            return None
        values, site = {}, ("condition", sites.site())
        for name, number in symbols.items():
            ask = functools.partial(_Example.number, value=number)
            (value,) = self._assumptions.answers.get(name) or (self._on_example(ask),)
            if value is None:
                # A loop that runs until a selection is empty would never end on guesses.
                self._asked[site] += 1
                return for_most_sizes(condition) if self._asked[site] <= _MOST_GUESSES else None
            values[name], self._new[name] = value, (value,)
        return condition.on(values)

    def _on_example(self, ask: Callable[["_Example"], Any]) -> Any:
        if self._example is None:
            return None
        try:
            with no_dispatch_modes(), torch.no_grad():
                self._example.catch_up()
                return ask(self._example)
        except Exception:  # The code would have raised that error, and may catch it.
            self._example = None
            return None


def for_most_sizes(condition: Formula) -> bool | None:
    """Answers a test for an empty selection, or for one of a single element."""
    if not all(name.startswith("s") for name in condition.symbols) or len(condition.symbols) > 2:
        return None
    answers = {condition.on(dict.fromkeys(condition.symbols, size)) for size in (2, 3, 2**40)}
    answers.add(condition.typical)
    return answers.pop() if len(answers) == 1 else None


class _Example(Interpreter[Any]):
    def __init__(self, so_far: Graph, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__(so_far)
        self._inputs, self._node_count = inputs, 0

    def read(self, value: Value) -> Any:
        if value in self.graph.constants:
            return self.graph.constants[value]
        if value not in self.known:
            # A copy, since the code may write to it.
            self.known[value] = self._inputs[self.graph.inputs.index(value)].detach().clone()
        return self.known[value]

    def call(self, node: Node) -> Any:
        if not node.writes.isdisjoint(value.storage for value in self.graph.constants):
            raise RuntimeError("The code writes to a captured tensor.")
        return call_from_mode(node.op, *self.arguments(node))

    def catch_up(self) -> None:
        for node in self.graph.nodes[self._node_count :]:
            self.run_node(node)
        self._node_count = len(self.graph.nodes)

    def number(self, value: Value) -> Any:
        found = self.read(value)
        return found.item() if isinstance(found, torch.Tensor) else found

    def size(self, node: Node, axis: int) -> int:
        return leaves(self.call(node), torch.Tensor)[0].shape[axis]
