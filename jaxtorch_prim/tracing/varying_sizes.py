"""The symbols of one recording, the nodes that compute with them, and what it assumes of them."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.guard.facts import Facts
from jaxtorch_prim.ir.formulas import Formula, applied, symbol_named
from jaxtorch_prim.ir.graph import Node, Number, Value
from jaxtorch_prim.ir.kinds import Assume, Evaluate, Measure
from jaxtorch_prim.ir.sizes import SYMBOLS
from jaxtorch_prim.ir.trees import map_leaves
from jaxtorch_prim.tracing import sites
from jaxtorch_prim.tracing.answers import Answers, for_most_sizes
from jaxtorch_prim.tracing.symbolic_numbers import formula_of


class Recording(Protocol):
    """What this needs of the recorder."""

    facts: Facts
    nodes: list[Node]
    answers: Answers

    def stop(self, error: Exception) -> Exception: ...

    def discover(self, **facts: Any) -> Exception: ...

    def cannot_answer(self, error: Exception) -> Exception: ...


class VaryingSizes:
    """In the graph, each formula that an operator takes is a `Number`, which some node computes."""

    def __init__(self, recorder: Recording, is_users_code: bool) -> None:
        self._recorder, self._is_users_code = recorder, is_users_code
        # By name: where the code made each symbol.
        self.sites: dict[str, Hashable] = {}
        # Whether Python code has been handed one.
        self.has_shown_symbols = False
        self._numbers: dict[Formula, Number] = {}
        # The conditions and integers that the graph checks, with each one's check.
        self._settled: dict[Formula, tuple[Any, Node]] = {}
        # The symbols that have been in a tensor's shape.
        self._in_shapes: set[str] = set()

    def new_symbol(self, *, is_size: bool = True) -> Formula:
        """The caller goes on to `define` it."""
        name = f"{'s' if is_size else 'n'}{len(self.sites)}"
        self.sites[name] = sites.site()
        return symbol_named(name)

    def define(self, formula: Formula, op: Callable[..., Any], *args: Any) -> Number:
        number = self._numbers[formula] = Number.of(formula)
        self._recorder.nodes.append(Node(op, args, {}, number))
        return number

    def measure(self, value: Value) -> None:
        """Defines the new symbols in a result's shape."""
        for axis, size in enumerate(value.shape):
            if isinstance(size, Formula):
                self._in_shapes.update(size.symbols)
                if size.text in self.sites and size not in self._numbers:
                    self.define(size, Measure(axis), value)

    def as_formulas(self, arguments: Any) -> Any:
        """Replaces torch's symbolic numbers in an operator's arguments."""
        return map_leaves(lambda item: self.known(formula_of(item)), arguments, SYMBOLS)

    def as_numbers(self, arguments: Any) -> Any:
        """Returns an operator's arguments as a node has them."""
        return map_leaves(self.number, self.as_formulas(arguments), Formula)

    def number(self, formula: Any) -> Any:
        """Returns what a node takes for it. A plain number stays as it is."""
        if not isinstance(formula, Formula):
            return formula
        if formula in self._numbers:
            return self._numbers[formula]
        symbols = [self._numbers[symbol_named(name)] for name in formula.symbols]
        return self.define(formula, Evaluate(formula.as_function()), *symbols)

    def forget(self, dropped: list[Node]) -> None:
        """Follows the removal of these nodes from the recording."""
        results = {value for node in dropped for value in node.results}
        self._numbers = {f: n for f, n in self._numbers.items() if n not in results}
        self._settled = {f: pair for f, pair in self._settled.items() if pair[1] not in dropped}

    # The questions of a `SizeNode`.

    def known(self, number: Any) -> Any:
        if not isinstance(number, Formula) or not self._settled:
            return number
        if number in self._settled:
            return self._settled[number][0]
        if number.kind is bool and (opposite := applied("is_not", number)) in self._settled:
            return not self._settled[opposite][0]
        symbols = [name for name in number.symbols if symbol_named(name) in self._settled]
        return number.substituted({name: self._settled[symbol_named(name)][0] for name in symbols})

    def decide(self, number: Any) -> Any:
        number = self.known(number)
        if not isinstance(number, Formula):
            return number
        if number.text.startswith(("eq(", "is_not(eq(")) and sites.is_broadcasting():
            return self._broadcast(number)
        if not self._is_users_code:
            # In a batching rule torch asks only to take a shortcut, which is never needed.
            if number.kind is bool and (usual := for_most_sizes(number)) is not None:
                return usual
            raise RuntimeError(f"The rule needs the value of {number}.")
        if number.kind is bool:
            answer = self._recorder.answers.condition(number, self._symbols(number))
            if answer is None:
                raise self._recorder.cannot_answer(TracingError(_branch_on_size()))
            return self._settle(number, answer)
        if fixed := self._in_shapes.intersection(number.symbols):
            # Tensors have that size already, so only a new recording can give them a plain one.
            places = frozenset(self.sites[name] for name in fixed)
            if places <= self._recorder.facts.fixed_sizes:
                # An operator that is no selection has made it, such as `tril_indices`.
                raise self._recorder.stop(TracingError(_branch_on_size()))
            raise self._recorder.discover(fixed_sizes=places)
        return number.on({name: self._fix(name) for name in number.symbols})

    def _broadcast(self, condition: Formula) -> bool:
        """Torch asks whether a size is 1, and otherwise needs it to equal another."""
        asks_if_equal = condition.text.startswith("eq(")
        is_one = condition.on(dict.fromkeys(condition.symbols, 1)) == asks_if_equal
        if is_one and len(condition.symbols) == 1:
            return not asks_if_equal
        return self._settle(condition, asks_if_equal)

    def expect(self, condition: Any) -> bool:
        condition = self.known(condition)
        if not isinstance(condition, Formula):
            return condition
        return self._settle(condition, True)

    def expect_same(self, shape: Any, other: Any) -> bool:
        pairs = zip(shape, other, strict=False)
        return len(shape) == len(other) and all(self.expect(applied("eq", *p)) for p in pairs)

    def _symbols(self, formula: Formula) -> dict[str, Number]:
        return {name: self._numbers[symbol_named(name)] for name in formula.symbols}

    def _fix(self, name: str) -> int:
        """Returns the value of an integer that the code has read, and now uses as a plain one."""
        symbol, nodes = symbol_named(name), self._recorder.nodes
        number = self._numbers[symbol]
        answer = self._recorder.answers.read(self.sites[name], number)
        if answer is None:
            message = f"its control flow or a shape depends on values, at {sites.place()}"
            raise self._recorder.cannot_answer(TracingError(message))
        if nodes[-1].result is not number:
            return self._settle(symbol, answer)
        # As in `int(tensor)`. Checking the tensor itself keeps the graph free of symbols.
        claim = f"the integer at {sites.place()} is {answer}"
        nodes.append(Node(Assume.that(claim, answer), nodes[-1].args, {}, None))
        self._settled[symbol] = answer, nodes[-1]
        return answer

    def _settle(self, formula: Formula, answer: Any) -> Any:
        what = "the condition on a size" if formula.kind is bool else "the integer"
        claim = f"{what} at {sites.place()} is {answer}"
        self.assume(Assume.that(claim, answer), formula)
        return answer

    def assume(self, op: Assume, formula: Any) -> None:
        check = Node(op, (self.number(formula),), {}, None)
        self._recorder.nodes.append(check)
        if isinstance(formula, Formula):
            self._settled[formula] = op.expected, check


def _branch_on_size() -> str:
    return f"its control flow depends on a size that depends on values, at {sites.place()}"
