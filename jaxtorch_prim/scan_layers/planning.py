"""Decides what the next scan runs, from traces of its layers and from the model's calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtorch_prim.calls.changed_buffers import changed_buffers
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.absent import values_of
from jaxtorch_prim.modules.weights import BUFFER
from jaxtorch_prim.scan_layers.attribute_reads import ReadsDifference
from jaxtorch_prim.scan_layers.layer_lists import Difference, layers_at
from jaxtorch_prim.scan_layers.loop import Arrays, Loop, Slot
from jaxtorch_prim.scan_layers.one_layer import (
    LayerCall,
    argument_name,
    boxed,
    taken_apart,
)
from jaxtorch_prim.scan_layers.outside_values import check_group
from jaxtorch_prim.scan_layers.segments import Form, Label, check_variety, longest_segment
from jaxtorch_prim.scan_layers.staged_call import Fixed, StagedCall
from jaxtorch_prim.scan_layers.stages import Guess, NeedsEveryResult, Report, Result, Segment, Stage


class _Traced(NamedTuple):
    """One layer of the period."""

    slot: Slot
    result: Result
    # The arguments that it writes to.
    written: tuple[int, ...]
    # The parameters and the buffers that it has, and that are not stacked.
    common: list[Arrays]


class _View(NamedTuple):
    """What one run of the model has shown about the layers from the segment's start on."""

    report: Report
    forms: list[Form]
    # The types of the fixed tensors.
    types: list[Any]
    # What was assumed for each layer but the last.
    guessed: list[tuple[_Traced, bool]]


class Planner:
    """Runs a list's layers, segment by segment, in one call."""

    def __init__(self, call: StagedCall, path: str) -> None:
        self._call, self._path, self._layers = call, path, call.pieces.lists[path]
        # The attributes that differ between layers, and that their code reads.
        self._read: tuple[Difference, ...] = ()
        # For each group, the layer that was traced last.
        self._latest: dict[int, _Traced] = {}
        # Whether the last segment was cut short since its first layer changed a type.
        self._has_peeled = False
        for group in self._layers.groups:
            check_group(layers_at(call.pieces.module, path), path, group.positions)

    def scan_segment(self, report: Report, types: Any) -> Loop:
        """Takes the preview of the stage that ends at the segment's first layer."""
        call, entry = self._call, _view(report, types, [])
        self._stacked = call.stacked_weights(self._layers)
        of_first = call.fixed(Stage(), [], entry.types)
        while True:
            try:
                ahead, fixed, period, repeats = self._plan(entry, of_first)
                break
            except ReadsDifference as error:
                self._read += (error.difference,)
        loop = self._loop(ahead, period, repeats)
        key = None if call.rng is None else jax.random.fold_in(call.rng, len(call.done))
        common = [traced.common for traced in period]
        outputs = call.pieces.scan(loop, common, self._stacked, key, fixed.arrays)
        results = tuple(traced.result for traced in period)
        signatures = ahead.report.signatures[: len(period) * repeats]
        written = tuple(traced.written for traced in period)
        call.add(Segment(self._path, report.start, results, written, signatures), *outputs)
        return loop

    def _plan(self, entry: _View, fixed: Fixed) -> tuple[_View, Fixed, list[_Traced], int]:
        """Returns the view ahead, the fixed tensors, one period, and the number of repeats."""
        first = self._trace(entry, 0, fixed, None)
        longest_period = len(self._layers.group_numbers)
        while True:
            ahead, known = self._look_ahead(entry, first), len(self._latest)
            length, repeats = longest_segment(self._labels(ahead), longest_period)
            try:
                all_fixed = self._fixed_for(ahead, length, fixed)
            except NeedsEveryResult:  # The model computes one from a result within the period.
                longest_period = 1
                continue
            period = [first]
            while len(period) < length and _was_guessed(ahead, period):
                period.append(self._trace(ahead, len(period), all_fixed, period[-1]))
            if repeats == 1 or _was_guessed(ahead, period):
                break
            if len(self._latest) == known:  # Looking again would guess no better.
                longest_period = 1
        if repeats > 1 and (fault := self._changed_carry(ahead, period, all_fixed)):
            if self._has_peeled:
                raise UnsupportedCodeError(fault)
            self._has_peeled = True
            return ahead, fixed, [first], 1
        self._has_peeled = False
        return ahead, all_fixed, period, repeats

    def _look_ahead(self, entry: _View, first: _Traced) -> _View:
        """Runs the model to the list's last layer, as if each returned what one like it does."""
        groups = self._layers.group_numbers[entry.report.start :]
        if len(groups) == 1:
            return entry
        known = self._latest | {groups[0]: first}
        guessed = [(known.get(group, first), group in known) for group in groups[:-1]]
        report, types = self._call.preview(*self._stage(guessed))
        assert report is not None
        return _view(report, types, guessed)

    def _stage(self, guessed: Sequence[tuple[_Traced, bool]]) -> tuple[Stage, list[Any]]:
        """Returns the stage that goes past these layers, and the types of what they return."""
        rows = {id(traced): [*traced.slot.types] for traced, _ in guessed}
        guesses = (Guess(x.result, [*rows].index(id(x)), is_alike) for x, is_alike in guessed)
        return Stage(guesses=tuple(guesses), read=self._read), [*rows.values()]

    def _labels(self, ahead: _View) -> list[Label]:
        report, groups = ahead.report, self._layers.group_numbers
        labels = [
            Label(groups[position], tuple(x[position] for x in report.attributes), signature)
            for position, signature in enumerate(report.signatures, report.start)
        ]
        if len(labels) > 1:
            positions = range(report.start, len(groups))
            check_variety(labels, ahead.forms, self._read, self._path, positions)
        return labels

    def _fixed_for(self, ahead: _View, length: int, of_first: Fixed) -> Fixed:
        """Returns the fixed tensors of the first `length` layers."""
        counts = [
            max((x.number + 1 for x in signature.origins if not x.is_result), default=0)
            for signature in ahead.report.signatures[:length]
        ]
        if not (last := counts.index(max(counts))):
            return of_first
        return self._call.fixed(*self._stage(ahead.guessed[:last]), ahead.types[: max(counts)])

    def _trace(self, view: _View, offset: int, fixed: Fixed, before: _Traced | None) -> _Traced:
        call, report = self._call, view.report
        position, signature = report.start + offset, report.signatures[offset]
        group, names = self._layers.group_of(position), self._layers.names_in(position)
        group_number, origins = self._layers.group_numbers[position], signature.origins
        read = {(x.part, x.attribute) for x in self._read}
        layer_call = LayerCall(
            self._path,
            position,
            view.forms[signature.form].skeleton,
            signature.dtypes,
            tuple(i for i, x in enumerate(origins) if not x.is_result and x.number in fixed.shared),
            signature.autocast,
            tuple(x for x in report.differences[group_number] if (x.part, x.attribute) not in read),
            signature.flags,
            report.hooked[offset] if call.needs.inner_values else None,
        )
        box, layer = boxed(layer_call), call.pieces.layer(self._path, position)
        tables = call.outer_params, fixed.state
        common = [{name: x[name] for name in group.shared if name in x} for x in tables]
        state = {own for name, own in names.items() if name in call.state_names}
        own_buffers, found = weights.named(call.pieces.module, BUFFER), []

        def run() -> Any:
            params, buffers = (
                shared | {own: table[name][0] for name, own in names.items() if name in table}
                for shared, table in zip(common, self._stacked, strict=True)
            )
            previous = [jnp.zeros_like(x) for x in before.slot.types] if before else []
            arrays = [(previous if x.is_result else fixed.arrays)[x.number] for x in origins]
            inputs: Any = call.rng, (box, *arrays), {}
            outcome, after, program = layer._run(params, buffers, *inputs)
            updates = changed_buffers(program, layer._options, params, buffers, after).keys()
            # A scan would drop an update to any other buffer, and this call refuses one.
            passed = {
                name: array
                for name, array in buffers.items()
                if name in state or name not in updates or values_of(own_buffers[name]).is_meta
            }
            if len(passed) < len(buffers):
                layer._run(params, passed, *inputs)
            found.extend([frozenset(updates & state), program])
            return outcome

        facts, bundle = jax.eval_shape(run)
        skeleton, types = taken_apart(bundle.values)
        row = self._layers.group_numbers[report.start : position].count(group_number)
        slot = Slot(box, origins, tuple(names.items()), row, tuple(types.values()), *found)
        result = Result(skeleton, facts.dtypes, facts.kept)
        self._latest[group_number] = _Traced(slot, result, facts.written, common)
        return self._latest[group_number]

    def _changed_carry(self, ahead: _View, period: Sequence[_Traced], fixed: Fixed) -> str | None:
        first, later = ahead.report.signatures[0], ahead.report.signatures[len(period)]
        paths = ahead.forms[first.form].paths
        for path, start, origin in zip(paths, first.origins, later.origins, strict=True):
            if not origin.is_result:
                continue
            ours = _spec(fixed.arrays[start.number])
            theirs = _spec(period[-1].slot.types[origin.number])
            if ours != theirs:
                return (
                    f"{argument_name(path)} of the layers of '{self._path}' goes from {ours} to "
                    f"{theirs}, and a scan's carry cannot. Leave scan_layers out."
                )
        return None

    def _loop(self, ahead: _View, period: Sequence[_Traced], repeats: int) -> Loop:
        report, slots = ahead.report, [traced.slot for traced in period]
        if repeats > 1:
            slots[0] = slots[0]._replace(origins=report.signatures[len(period)].origins)
        numbers, rows = self._layers.group_numbers, []
        for number, group in enumerate(self._layers.groups):
            if count := numbers[report.start : report.start + len(period)].count(number):
                start = numbers[: report.start].count(number)
                rows += [(name, start, count) for name in group.stacks]
        flags = report.is_checkpointed, self._call.needs.every_result
        return Loop(tuple(slots), repeats, report.signatures[0].origins, tuple(rows), *flags)


def _view(report: Report, types: Any, guessed: list[tuple[_Traced, bool]]) -> _View:
    forms = [Form(skeleton, tuple(leaves)) for skeleton, leaves in map(taken_apart, types.forms)]
    return _View(report, forms, types.fixed, guessed)


def _was_guessed(ahead: _View, period: Sequence[_Traced]) -> bool:
    """Whether the view ahead assumed what the last of these layers really returns."""
    real, (guess, is_alike) = period[-1], ahead.guessed[len(period) - 1]
    has_same_types = [*map(_spec, guess.slot.types)] == [*map(_spec, real.slot.types)]
    return is_alike and guess.result == real.result and has_same_types


def _spec(array: Any) -> str:
    return str(Spec.of(array))
