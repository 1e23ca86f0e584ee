"""Records the operators that code runs on fake tensors.

`make_fx` does a similar job, but patches `nn.Module` process-wide while it traces, which would
break the eager calls that XLA's threads are making at the same time.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_fakes import has_null_storage
from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import IS_ALL_TRUE, READ_SCALAR, OpOverload
from jaxtorch_prim._compat.torch_tensors import DATA_DEPENDENT_ERRORS, backward_id
from jaxtorch_prim.errors import TracingError, UnsupportedCodeError
from jaxtorch_prim.guard.facts import Facts
from jaxtorch_prim.guard.operator_guard import CAPTURED_WRITE, OperatorGuard, Tensors
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.draws import Draw, SeededDraw
from jaxtorch_prim.ir.graph import Graph, Node, Value, contents_digest, mark_literal
from jaxtorch_prim.ir.kinds import AssumeShape, Outside, Require
from jaxtorch_prim.ir.locations import Location
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.sizes import same_sizes, symbols_in
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.ir.trees import leaves, map_leaves
from jaxtorch_prim.ir.verify import graph_pass
from jaxtorch_prim.tracing import literals, result_types, sites, value_reads, varying_calls
from jaxtorch_prim.tracing.answers import Answers
from jaxtorch_prim.tracing.locator import Locator, may_fail
from jaxtorch_prim.tracing.masks import Masks
from jaxtorch_prim.tracing.quirks import folding, relayouts, sparse, subscripts, workspaces
from jaxtorch_prim.tracing.quirks.one_hot import OneHotSpotter, check_classes
from jaxtorch_prim.tracing.trace import NO_ASSUMPTIONS, Assumptions
from jaxtorch_prim.tracing.traced_tensors import (
    NOT_STRIDED,
    TensorType,
    TracedTensor,
    VaryingTensor,
    is_strided,
    new_traced,
)
from jaxtorch_prim.tracing.varying_sizes import VaryingSizes

aten = torch.ops.aten

_DETACH = aten.detach.default
_IS_SET_TO = aten.is_set_to.default
_LIFT_FRESH = aten.lift_fresh.default
_NO_WRITES: frozenset[object] = frozenset()
_UNKNOWN_TENSOR = "it assigns to .data, or uses a tensor kept from an earlier trace"


class Recorder(OperatorGuard):
    """Whatever depends on an operand, a weight or a key is fake, and is recorded.

    Whatever depends on literals alone is computed for real, and becomes a constant. So the code
    can branch on it, and a mask that it keeps in a cache of its own is no fake tensor.

    The sizes of its inputs may be torch's symbols, and those that depend on values are formulas.
    Then so are those of the Values and arguments that follow from them.
    """

    def __init__(
        self,
        device: torch.device,
        facts: Facts,
        assumptions: Assumptions = NO_ASSUMPTIONS,
        *,
        is_users_code: bool = True,
        example: Tensors | None = None,
    ) -> None:
        """`example` has real values for the inputs, which answer what `assumptions` do not."""
        super().__init__(device, facts)
        self._is_users_code = is_users_code
        # Whether the graph may raise an error that the code would catch.
        self.is_provisional = False
        self.nodes: list[Node] = []
        self.locator = Locator()
        # A pass that records a graph again sets this to that of each node in turn.
        self.location: Location | None = None
        # What a graph does not show: each Value that is detached, and each node under `no_grad`.
        self.gradient_stops: list[Value | int | None] = []
        # Once the code has seeded torch: the real generator's state, and the graph's.
        self._own_seed: tuple[torch.Tensor, torch.Tensor] | None = None
        self._one_hot = OneHotSpotter()
        self._folder = folding.Folder()
        self._subscripts = subscripts.Subscripts()
        self._relayouts = relayouts.Relayouts()
        self._indexed_device = _with_index(device)
        self._inputs: list[Value] = []
        self.constants: dict[Value, torch.Tensor] = {}
        self._reads = value_reads.ValueReads()
        so_far = Graph(self._inputs, self.constants, self.nodes, [])
        self.answers, self.wants_answers = Answers(assumptions, so_far, example), False
        self.sizes = VaryingSizes(self, is_users_code)
        self._varying = varying_calls.Outcomes(self.sizes, self._indexed_device)
        # Those that stand for several tensors, of which a resize would change only one.
        self._aliased: set[Value] = set()
        # These two hold on to their tensors, so that no id or storage's address is used twice.
        self._traced: list[TracedTensor] = []
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def assumptions(self) -> Assumptions:
        return self.answers.assumptions

    def begin_call(self, key: torch.Tensor | None) -> None:
        super().begin_call(key)
        self.answers.restart()

    def cannot_answer(self, error: Exception) -> Exception:
        """As `stop`, for a question that a real run could answer."""
        self.wants_answers = True
        return self.stop(error)

    def rewind(self, node_count: int) -> None:
        """Drops the nodes after so many, whose results nothing may use."""
        self.sizes.forget(self.nodes[node_count:])
        self._reads.masks = Masks()
        del self.nodes[node_count:]

    def placeholders(self, specs: Iterable[Spec]) -> list[torch.Tensor]:
        """Returns fake tensors that are further inputs of the graph."""
        tensors: list[torch.Tensor] = []
        for shape, dtype in specs:
            like = TensorType.new(shape, getattr(torch, dtype), self._indexed_device)
            tensors.append(new_traced(like))
        self.adopt(tensors)
        self._inputs += map(self._define, tensors)
        return tensors

    def blank(self, like: Value) -> torch.Tensor:
        """A fake tensor that no node has produced yet."""
        device = self._local(like.device)
        kind = TensorType.new(like.shape, like.dtype, device, like.strides)
        tensor = new_traced(kind, None, self.sizes)
        self.adopt([tensor])
        return tensor

    @graph_pass
    def finish(self, outputs: Sequence[torch.Tensor]) -> Graph:
        """The whole recording, unpruned. An input that the code wrote to is copied first."""
        if self._subscripts.would_differ(outputs, ()):
            raise self.stop(TracingError(subscripts.REASON))
        fakes = [*map(self.as_fake, outputs)]
        self.fix_shapes(fakes)
        if self.sizes.sites and self._is_users_code:
            varying_calls.assume_copies_are_needed(self.sizes, self.nodes)
        if not all(map(self.owns, fakes)):
            raise self.stop(TracingError(_UNKNOWN_TENSOR))
        values = [*map(self.value, fakes)]
        written = {storage for node in self.nodes for storage in node.writes}
        if any(value.storage in written for value in self.constants):
            # It wrote through a view, which hid that from the guard.
            raise UnsupportedCodeError(CAPTURED_WRITE)
        inputs, copies = list(self._inputs), []
        for i, value in enumerate(inputs):
            if value.storage in written:
                inputs[i] = dataclasses.replace(value, storage=object())
                copies.append(Node(aten.clone.default, (inputs[i],), {}, value))
        return Graph(inputs, dict(self.constants), copies + self.nodes, values)

    def fix_shapes(self, results: Tensors) -> None:
        """Sees to it that these tensors have plain numbers for sizes, as JAX's arrays do."""
        for result in leaves(results, VaryingTensor):
            for size in result.tensor_type.shape:
                self.sizes.decide(size)

    @contextlib.contextmanager
    def watching(self, *, mark_draws: bool) -> Iterator[None]:
        """Also undoes `weight.data = f(weight)`, which leaves a captured tensor with no memory."""
        try:
            with super().watching(mark_draws=mark_draws):
                yield
        finally:
            clobbered = [pair for pair in self._stand_ins.values() if has_null_storage(pair[0])]
            for tensor, fake in clobbered:
                tensor.data = self.constants[self.value(fake)]
            was_never_read = self.undo_log is not None and self.undo_log.give_memory_back()
        if was_never_read:
            raise UnsupportedCodeError(CAPTURED_WRITE)
        if clobbered:
            raise TracingError(_UNKNOWN_TENSOR)

    def value(self, tensor: torch.Tensor) -> Value:
        value = getattr(tensor, "graph_value", None)
        if value is None:
            raise self.stop(TracingError(_UNKNOWN_TENSOR))
        return value

    def emit(
        self,
        op: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        compute: Callable[[], Any],
        written: Tensors = (),
    ) -> Any:
        """Records a call on fake tensors, whose fake result `compute` gives."""
        node_args = map_leaves(self.value, tuple(args), torch.Tensor)
        node_kwargs = map_leaves(self.value, kwargs, torch.Tensor) if kwargs else {}
        if self.sizes.sites:
            node_args, node_kwargs = self.sizes.as_numbers((node_args, node_kwargs))
        writes = frozenset(self.value(t).storage for t in written) if written else _NO_WRITES
        result = compute()
        values = map_leaves(self._define, result, torch.Tensor)
        is_located = self._is_users_code and may_fail(op, node_args)
        location = self.locator.here() if is_located else self.location
        node = Node(op, node_args, node_kwargs, values, writes, location)
        # A result without tensors is a fact about shapes, which the trace has used up.
        if node.results or result is None:
            self.nodes.append(node)
        for value in node.results if self.sizes.sites else ():
            self.sizes.measure(value)
        return result

    def require(self, holds: torch.Tensor, message: str) -> None:
        if self._is_users_code and sites.is_inside_try():
            self.is_provisional = True
        self.check(Require(message), holds)

    def check(self, op: Require, tensor: torch.Tensor) -> None:
        self.emit(op, [self.as_fake(tensor)], {}, lambda: None)

    def assume_shape(self, tensor: torch.Tensor, shape: Sequence[Any]) -> None:
        self.emit(AssumeShape(), [tensor, list(shape)], {}, lambda: None)

    def fake_of(self, constant: Value) -> torch.Tensor:
        return next(fake for _, fake in self._stand_ins.values() if self.value(fake) is constant)

    def call_jax(self, parts: Any, tensors: Sequence[torch.Tensor], results: Any) -> Any:
        """Records `Outside(*parts)`. `results` have the shapes and dtypes of its own."""
        like = Value((), (), 0, torch.bool, self.device, None)
        values = [dataclasses.replace(like, dtype=r.dtype).row_major(r.shape) for r in results]
        operands = [*map(self.as_fake, tensors)]
        return self.emit(Outside(*parts), operands, {}, lambda: [*map(self.blank, values)])

    def draw_without_key(self, op: OpOverload) -> None:
        """Allowed for now: only a draw that survives pruning needs a key."""

    def draw_from_own_seed(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.facts.folds_constants and self._own_seed is None:
            drawn = self._folder.run(self, op, args, kwargs, super().draw_from_own_seed)
            if drawn is not folding.NOT_FOLDED:
                return drawn
        info, state = operator(op), torch.get_rng_state()
        seeded = torch.Generator().manual_seed(torch.initial_seed()).get_state()
        is_new = torch.equal(state, seeded)
        goes_on = self._own_seed is not None and torch.equal(state, self._own_seed[0])
        is_plain = info.with_generator and info.argument("generator", args, kwargs) is None
        if self.device.type != "cpu" or not is_plain or not (is_new or goes_on):
            raise self.stop(TracingError("it draws from a generator of its own"))
        if is_new or self._own_seed is None:
            self.adopt([seeded])
            running = self.execute(aten.clone.default, (self.as_fake(seeded),), {})
        else:
            running = self._own_seed[1]
        # Moves the real generator on, so that seeding it again or rewinding it shows.
        torch.rand(())
        self._own_seed = torch.get_rng_state(), running
        return self.execute(SeededDraw(op), (running, *args), kwargs)

    def execute(self, op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            self.gradient_stops.append(len(self.nodes))
        if op is _DETACH and isinstance(args[0], TracedTensor):
            self.gradient_stops.append(getattr(args[0], "graph_value", None))
            # A third of all calls: autograd detaches what it saves.
            return self._alias(args[0], new_traced(args[0].tensor_type, args[0], self.sizes))
        is_draw = isinstance(op, (Draw, SeededDraw))
        base = op.op if is_draw else op  # type: ignore[attr-defined]
        if not isinstance(base, OpOverload):
            raise self.stop(TracingError(f"it calls the higher-order operator {op}"))
        is_varying = bool(self.sizes.sites) and varying_calls.is_varying(args, kwargs)
        if is_varying:
            args, kwargs = self.sizes.as_formulas((args, kwargs))
            if (
                simpler := varying_calls.simplified(self, self._reads.masks, op, args, kwargs)
            ) is not None:
                return simpler
        info, args = operator(base), workspaces.with_own_workspaces(self.execute, op, args)
        tensors = leaves((*args, kwargs), torch.Tensor)
        real = [tensor for tensor in tensors if not isinstance(tensor, TracedTensor)]
        for tensor in real:
            self._check_has_memory(tensor)
        written = info.written(args[is_draw:], kwargs)
        self._check_views(base, args, tensors, written)
        if (classes := self._one_hot.classes_compared(base, args)) is not None:
            check_classes(self, args[0], classes)
        is_all_real = len(real) == len(tensors) and not (is_draw or is_varying)
        if base.namespace == "profiler" or (is_all_real and self._is_foldable(base, args, kwargs)):
            return super().execute(base, args, kwargs)
        if self.facts.folds_constants and not (is_draw or is_varying):
            result = self._folder.run(self, base, args, kwargs, super().execute)
            if result is not folding.NOT_FOLDED:
                return result
            if any(map(sparse.is_sparse, real)):
                return sparse.product(self, base, args, kwargs, self._folder.literal)
        if base is _LIFT_FRESH:
            return self.execute(aten.clone.default, args, {})
        if self._is_users_code and value_reads.may_be_caught(base):
            self.is_provisional = True
        if base is READ_SCALAR and self._is_validation(args[0]):
            self.require(args[0], _failed_validation())
            return True
        changed = [args[0]] if info.changes_only_layout else written
        if isinstance(op, SeededDraw):
            changed.append(args[0])
        if real:
            if not all(isinstance(tensor, TracedTensor) for tensor in changed):
                raise self._cannot_change_real_tensor(changed)
            args, kwargs = map_leaves(self.as_fake, (args, kwargs), torch.Tensor)
            tensors = leaves((args, kwargs), torch.Tensor)
        if base is _IS_SET_TO:
            # A fake kernel would compare stand-ins, which never share a storage.
            a, b = map(self.value, args)
            return a.storage is b.storage and a.layout == b.layout
        try:
            if is_varying:
                args, outcome, is_exact = self._varying.outcome(op, args, kwargs)
            else:
                outcome = result_types.outcome(
                    op, args, kwargs, self._indexed_device, self._is_users_code
                )
        except DATA_DEPENDENT_ERRORS as error:
            if is_draw or changed:
                raise self.stop(error) from None
            return self._read_values(base, args, kwargs, error)
        except TracingError as error:
            raise self.stop(error) from None
        compute = functools.partial(outcome.apply, tensors, self.sizes)
        if base in table.IDENTITIES:
            return self._alias(args[0], compute())
        if info.changes_only_layout and base not in table.RESIZES:
            # As the plain view, since a Value has one layout for good.
            return self.emit(self._as_view(base), args, kwargs, compute)
        for position, like in outcome.new_layouts.items():
            self._check_resize(base, self.value(tensors[position]), like.shape)
        result = self.emit(op, args, kwargs, compute, changed)
        for tensor in leaves(result, TracedTensor) if is_varying and not is_exact else ():
            self.assume_shape(tensor, tensor.tensor_type.shape)
        if base in table.DETERMINANTS:
            factors = workspaces.lu_factors(self.execute, args[0])
            return workspaces.determinant(self.execute, base, result, factors)
        return result

    def _alias(self, tensor: torch.Tensor, alias: TracedTensor) -> torch.Tensor:
        """Gives both tensors one Value, which saves a node."""
        value = self.value(tensor)
        self._assign(alias, value)
        self._aliased.add(value)
        return alias

    def _check_resize(self, op: OpOverload, value: Value, shape: Sequence[int]) -> None:
        may_resize = value not in self._aliased and (op in table.RESIZES or 0 in value.shape)
        if not may_resize and not same_sizes(shape, value.shape):
            raise self.stop(TracingError(f"{op} resizes a tensor that is in use"))

    def _read_values(self, op: OpOverload, args: Any, kwargs: Any, error: Exception) -> Any:
        is_long = self.assumptions.has_fallback and len(self.nodes) > value_reads.MOST_NODES
        if is_long and op in value_reads.READS and backward_id() == self._outer_backward:
            raise self.stop(
                TracingError(
                    f"it reads a value after more than {value_reads.MOST_NODES:,} operators, at "
                    f"{sites.place()}, and so long a graph would take long to trace"
                )
            )
        result = self._reads.answer(self, op, args, kwargs)
        if result is value_reads.UNANSWERED:
            is_inexact = op is READ_SCALAR and Spec.of(args[0]).is_inexact
            self.wants_answers = op in value_reads.READS and not is_inexact
            # Kept even if the code catches it, or the graph would hold the wrong branch.
            raise self.stop(error) from None
        return result

    def as_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a fake tensor. A real one becomes a constant of the graph."""
        if isinstance(tensor, TracedTensor):
            return tensor
        self._check_has_memory(tensor)
        with no_dispatch_modes():
            _, known = self._stand_ins.get(id(tensor), (None, None))
            is_literal = self.owns(tensor)
            if known is not None and (not is_literal or self._still_equal(tensor, known)):
                return known
            self._check_plain(tensor)
            # The code may go on to change a literal. Captured tensors are read at each call.
            real = literals.copy_of(tensor.detach()) if is_literal else tensor.detach()
        fake = new_traced(TensorType.of(real, self._local(real.device)))
        if is_literal:
            mark_literal(real)
        else:
            self.captured[id(tensor)] = tensor
        self._stand_ins[id(tensor)] = tensor, fake
        self.constants[self._define(fake)] = real
        self._reads.known.note_constant(self.value(fake), tensor)
        self.adopt([fake])
        return fake

    def _local(self, device: torch.device) -> torch.device:
        """Whichever GPU a tensor is on, it will be copied to the one that runs the graph."""
        return self._indexed_device if device.type == self.device.type else device

    def _check_views(self, op: OpOverload, args: Any, read: Tensors, written: Tensors) -> None:
        first = args[0] if args else None
        if op not in table.IDENTITIES and self._relayouts.would_mislead(op, first, written):
            raise self.stop(TracingError(relayouts.REASON))
        # Explicit strides reach beyond a view, as a write does.
        if self._subscripts.would_differ(read, read if op in table.BY_STRIDES else written):
            raise self.stop(TracingError(subscripts.REASON))

    def _is_validation(self, flag: torch.Tensor) -> bool:
        """Torch reads `_is_all_true` only to raise an error, which a graph can do when it runs."""
        if not isinstance(flag, TracedTensor) or not self.nodes:
            return False
        last = self.nodes[-1]
        return last.op is IS_ALL_TRUE and last.result is self.value(flag)

    def _still_equal(self, literal: torch.Tensor, stand_in: torch.Tensor) -> bool:
        kept = self.constants[self.value(stand_in)]
        return literal.shape == kept.shape and contents_digest(literal) == contents_digest(kept)

    def _is_foldable(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
        tensors = leaves((args, kwargs), torch.Tensor)
        return (
            not (self.facts.writes_literals or self.facts.folds_constants)
            and op not in table.UNINITIALISED
            and all(map(self.owns, tensors))
            # A sparse tensor has no storage to show whose it is.
            and (op in table.IDENTITIES or not any(map(sparse.is_sparse, tensors)))
            and not symbols_in((args, kwargs))
        )

    def _cannot_change_real_tensor(self, written: Tensors) -> Exception:
        if self.facts.folds_constants:
            return self._folder.cannot_write(self, written)
        if self.facts.writes_literals:
            return self.stop(TracingError("it changes a tensor that it did not create"))
        return self.discover(writes_literals=True)

    def _as_view(self, op: OpOverload) -> OpOverload:
        view = operator(op).overload_of(operator(op).name.removesuffix("_"))
        if view is None or not view.is_view:
            raise self.stop(TracingError(f"it calls {op}"))
        return view

    def _check_has_memory(self, tensor: torch.Tensor) -> None:
        """After `real.data = traced`, a real kernel would read from a null pointer."""
        if has_null_storage(tensor):
            raise self.stop(TracingError(_UNKNOWN_TENSOR))

    def _check_plain(self, tensor: torch.Tensor) -> None:
        if not is_strided(tensor):
            raise self.stop(TracingError(NOT_STRIDED))
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise self.stop(TracingError(f"it uses the tensor subclass {type(tensor).__name__}"))

    def _define(self, tensor: Any) -> Value:
        like, storage = tensor.tensor_type, tensor.graph_storage
        value = Value(like.shape, like.strides, like.offset, like.dtype, like.device, storage)
        self._assign(tensor, value)
        return value

    def _assign(self, tensor: TracedTensor, value: Value) -> None:
        tensor.graph_value = value
        self._traced.append(tensor)
        if not value.shape:
            self._subscripts.watch(tensor)


def _with_index(device: torch.device) -> torch.device:
    """Returns the device that a new tensor gets, as torch's fake kernels have it."""
    if device.type != "cuda" or device.index is not None:
        return device
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def _failed_validation() -> str:
    return (
        "A value is NaN or out of range for torch.distributions, or fails another of torch's "
        f"checks, at {sites.place()}. backend='eager' gives "
        "PyTorch's own message, and validate_args=False turns a distribution's checks off."
    )
