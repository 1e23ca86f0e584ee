"""A call outside every transformation, which runs the Python at once, as PyTorch would.

Nothing is traced or compiled, whatever the shapes. Only where a run alone cannot tell whether the
code is allowed, the call asks a trace. A draw without a key may be unused, for one, and a tensor
that the code leaves on its module may be a cache.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import jax

from jaxtorch_prim._compat.jax_internals import CallsJax
from jaxtorch_prim.backends.eager import Runner
from jaxtorch_prim.calls.flat_code import FlatCode, runs_as_it_is
from jaxtorch_prim.calls.python_state import check_on_values
from jaxtorch_prim.calls.results import ResultLayout
from jaxtorch_prim.calls.signatures import Invocation, Signature, with_entry
from jaxtorch_prim.calls.traced import TracedCalls
from jaxtorch_prim.calls.wrapped_code import Snapshots, WrappedCode
from jaxtorch_prim.errors import BufferUpdateError, MissingKeyError
from jaxtorch_prim.exchange.one_device import OneDevice
from jaxtorch_prim.guard import global_generators
from jaxtorch_prim.guard.facts import NO_FACTS, Facts
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.modules.side_effects import LeftState
from jaxtorch_prim.modules.snapshot import Snapshot
from jaxtorch_prim.objects import kinds
from jaxtorch_prim.objects.walk import Walk
from jaxtorch_prim.objects.watch import Watch
from jaxtorch_prim.programs.call import check_output
from jaxtorch_prim.programs.origin import Options
from jaxtorch_prim.runtime import cuda, profiling


class _OwnGenerator(Exception):
    """A call that has a key has drawn from another generator than torch's global one."""


class _Reach:
    """The random generators that the code can get at."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._nodes = [node for node in walk.nodes.values() if node.kind is kinds.GENERATOR]

    @contextlib.contextmanager
    def refusing_draws(self, guard: OperatorGuard) -> Iterator[None]:
        """Raises if the code draws numbers that the key does not fix, and undoes those draws."""
        watch = Watch(node.read_again(node.value) for node in self._nodes)
        impurities: list[str] = []
        with global_generators.kept(impurities, [self._walk]):
            yield
        for generator, state in guard.generators.items():
            generator.set_state(state)
        if watch.restore() or impurities or guard.generators:
            raise _OwnGenerator


class _Entry:
    """What the direct calls with one signature share."""

    def __init__(self, code: FlatCode, out_shapes: Any) -> None:
        self.code = code
        self.outputs = code.declare(out_shapes)
        # Such a call runs as a compiled one does.
        self.needs_compiling = code.snapshot.shared_route(code.layout.weight_names) is not None
        # The facts that a trace has shown, once a call has had to ask for one.
        self.facts: Facts | None = None
        self.runners: dict[Hashable, Runner] = {}
        self.reach: _Reach | None = None


class DirectCalls:
    def __init__(
        self,
        code: WrappedCode,
        options: Options,
        snapshots: Snapshots,
        traced: TracedCalls,
        out_shapes: Any,
    ) -> None:
        self._code, self._options, self._out_shapes = code, options, out_shapes
        self._snapshots, self._traced = snapshots, traced
        self._entries: dict[Signature, _Entry] = {}
        # For code that runs as it is. It keeps none of the user's objects alive.
        self._empty = Snapshot(None, None, {}, {}) if code.module is None else None
        # They outlast a signature, so that a call at a new shape is not watched.
        self._runners: dict[Hashable, Runner] = {}
        self._latest: FlatCode | None = None
        # Once a call has dropped a change, a trace must show that no other call would have read it.
        self._has_left_state = False

    def __call__(self, call: Invocation) -> tuple[ResultLayout, list[jax.Array]] | None:
        """Returns the result's structure and all outputs, or None if XLA has to run the call."""
        place = OneDevice.of(call.operands)
        if place is None or (entry := self._entry(call.signature)).needs_compiling:
            return None
        try:
            has_left_state = False
            may_read_state = self._has_left_state or self._traced.sibling.writers()
            if entry.facts is None and not may_read_state:
                try:
                    return self._run(entry, call, place, self._runners)
                except (MissingKeyError, BufferUpdateError, LeftState, _OwnGenerator) as reason:
                    has_left_state = isinstance(reason, LeftState)
            self._ask_a_trace(entry, call)
            self._has_left_state |= has_left_state
            return self._run(entry, call, place, entry.runners)
        except CallsJax:  # A graph can hold a JAX function.
            entry.needs_compiling = True
            return None

    def _entry(self, signature: Signature) -> _Entry:
        statics, entry = signature.static_objects(), self._entries.get(signature)
        if self._empty and runs_as_it_is(self._code, bool(statics)):
            snapshot = self._empty
        else:
            snapshot = self._snapshots.current(statics)
        if entry is None or entry.code.snapshot is not snapshot:
            code = FlatCode(self._code, signature, self._options, snapshot, None, check_on_values)
            self._watch_again_after_a_change(code)
            entry = _Entry(code, self._out_shapes)
            self._entries = with_entry(self._entries, signature, entry)
        return entry

    def _watch_again_after_a_change(self, code: FlatCode) -> None:
        """The user may have turned on code that needs watching. A counter of its own has not."""
        old, self._latest = self._latest, code
        if old and old.snapshot is not code.snapshot and not old.side_effects.has_changed_state:
            self._runners = {}

    def _ask_a_trace(self, entry: _Entry, call: Invocation) -> None:
        """Raises if the code is not allowed."""
        traced = self._traced.lookup(call)
        entry.code.traced_as = traced.program
        entry.code.scratch_buffers = traced.code.scratch_buffers
        entry.code.side_effects.vetted_by(traced.code.side_effects)
        if (facts := traced.program.facts()) != entry.facts:
            entry.facts, entry.runners = facts, {}

    def _run(
        self, entry: _Entry, call: Invocation, place: OneDevice, runners: dict[Hashable, Runner]
    ) -> tuple[ResultLayout, list[jax.Array]]:
        code, layout = entry.code, call.signature.layout
        key = layout, place.device
        if key not in runners:
            facts = entry.facts or NO_FACTS
            captured = None if code.snapshot is self._empty else code.captured_tensors()
            runners[key] = Runner.for_direct_calls(facts, place.device, layout, captured)
        results = code.results

        def run(guard: OperatorGuard, tensors: Tensors) -> Tensors:
            nonlocal results
            if entry.outputs is None:  # Each call may return another structure.
                results = ResultLayout(call.signature.x64, code.results.advice)
            if layout.has_key and entry.facts is None:
                entry.reach = entry.reach or _Reach(self._walk(code))
                with entry.reach.refusing_draws(guard):
                    return code.run(guard, tensors, results)
            return code.run(guard, tensors, results)

        outputs = profiling.annotated(functools.partial(runners[key].run, run))
        if place.device.type == "cuda":
            outputs = cuda.explaining_memory(outputs)
        tensors = outputs(*place.tensors(call.operands))
        for position, expected in enumerate(entry.outputs or ()):
            check_output(code, position, Spec.of(tensors[position]), expected)
        return results, place.arrays(tensors)

    def _walk(self, code: FlatCode) -> Walk:
        is_bare = code.snapshot is self._empty
        return Walk({"function": self._code.function}) if is_bare else code.snapshot.walk
