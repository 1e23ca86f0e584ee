"""Runs a model up to its next segment of scanned layers, or to its end.

JAX runs each segment, as a scan. So a model with one segment runs twice: once up to the layers, and
once with stubs in their place, which return what the scan gave. Pruning drops the work that is
repeated. The stubs also note how the model calls each layer.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import nn

from jaxtorch_prim._compat.torch_modules import forward_hooks, has_backward_hooks
from jaxtorch_prim._compat.torch_tensors import is_inside_custom_function
from jaxtorch_prim.calls.wrapped_code import run_code
from jaxtorch_prim.errors import DerivativeError, JaxTorchError, UnsupportedCodeError
from jaxtorch_prim.guard.operator_guard import REENTRANT_CHECKPOINT
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.absent import Absent, outside_layers
from jaxtorch_prim.objects.instances import Bundle
from jaxtorch_prim.objects.walk import reachable
from jaxtorch_prim.objects.watch import Watch
from jaxtorch_prim.pytrees.skeleton import Skeleton, StaticValue, unflatten
from jaxtorch_prim.scan_layers.handovers import Handovers, refuse_hook, version
from jaxtorch_prim.scan_layers.inner_values import Hooked, hooked_parts, run_hooks, unknown
from jaxtorch_prim.scan_layers.layer_lists import (
    Difference,
    LayerList,
    attribute_values,
    differences,
    joined,
    layer_list,
    layers_at,
)
from jaxtorch_prim.scan_layers.one_layer import (
    argument_name,
    boxed,
    dtypes_of,
    in_dtypes,
    taken_apart,
)
from jaxtorch_prim.scan_layers.outside_values import check_tables
from jaxtorch_prim.scan_layers.segments import Origin, Signature, not_alike
from jaxtorch_prim.scan_layers.side_channels import LayerState, watch_arguments


class NeedsEveryResult(UnsupportedCodeError):
    """The model uses the result of a layer that is not the last, so the scan must keep them all."""


class Result(NamedTuple):
    """What a layer returns, with its inner values, but without the tensors."""

    skeleton: Skeleton
    dtypes: tuple[torch.dtype, ...]
    # The parts and attributes in which the layer keeps a tensor that it has computed.
    kept: tuple[tuple[str, str], ...]


class Segment(NamedTuple):
    """Layers that one scan has run."""

    path: str
    start: int
    # One for each layer of the period.
    results: tuple[Result, ...]
    # Likewise, the arguments that it writes to.
    written: tuple[tuple[int, ...], ...]
    # One for each layer.
    signatures: tuple[Signature, ...]


class Guess(NamedTuple):
    """What a stub returns for a layer that has not run yet."""

    result: Result
    # Which of the last entry's rows in `scanned` has tensors of the right types.
    row: int
    # False if it comes from a layer with other parts, whose inner values mean nothing here.
    is_alike: bool


class Stage(NamedTuple):
    done: tuple[Segment, ...] = ()
    # The run ends at the next layer after `done` and these.
    guesses: tuple[Guess, ...] = ()
    # Which fixed tensors to return. With None, all are, and `forms` too. If there are guesses,
    # those have the right types but made-up values.
    only: tuple[int, ...] | None = None
    # The attributes to compare the layers in.
    read: tuple[Difference, ...] = ()


class Report(NamedTuple):
    """How the model has called the layers that are not done, as far as the run went."""

    path: str
    start: int
    signatures: tuple[Signature, ...]
    hooked: tuple[tuple[Hooked, ...], ...]
    is_checkpointed: bool
    # For each group, the attributes in which its layers differ.
    differences: tuple[tuple[Difference, ...], ...]
    # For each of `Stage.read`, its `attribute_values`.
    attributes: tuple[tuple[int, ...], ...]


class _Reached(BaseException):
    """Ends the run at a layer. It is no Exception, so that the model does not catch it."""


def run_stage(
    function: Any,
    paths: Sequence[str],
    module: nn.Module,
    stage: StaticValue,
    scanned: Sequence[Sequence[Sequence[torch.Tensor]]],
    /,
    *args: Any,
    **kwargs: Any,
) -> tuple[Bundle, Any]:
    """`scanned` has, for each segment, the tensors of its last layers' results, or of all.

    If the run reaches the model's end, the report is None, and the model's result follows it.
    Otherwise the fixed tensors do.
    """
    stubs = _Stubs(module, stage.value, scanned)
    with stubs.in_place_of(paths):
        try:
            result = run_code(function, module, args, kwargs)
            stubs.check_finished(result)
            return Bundle(report=None), result
        except _Reached:
            pass
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            # The model may expect more of a layer than was guessed. Then it is seen this far.
            if isinstance(error, JaxTorchError) or not stubs.has_guessed_blindly:
                raise
        return stubs.outcome()


def own_stacks(module: nn.Module, stacks: StaticValue) -> list[torch.Tensor]:
    own = {slot.name: slot.tensor for slot in weights.slots(module)}
    return [torch.stack([own[name] for name in rows]) for rows in stacks.value]


class _Calls:
    """The calls of one segment's layers."""

    def __init__(self, path: str, keeps_copies: bool) -> None:
        self._path = path
        self.signatures: list[Signature] = []
        self.hooked: list[tuple[Hooked, ...]] = []
        self.is_checkpointed = False
        # The arguments of the first call of each form.
        self.forms: list[Any] = []
        self.fixed: list[torch.Tensor] = []
        self._keeps_copies, self._has_gradient = keeps_copies, torch.is_grad_enabled()
        self._skeletons: list[Skeleton] = []
        # For each form, the objects in it that are passed as they are.
        self._watches: list[Watch] = []
        # By a tensor's id and version. Each entry holds its tensor, so that no other gets the id.
        self._fixed: dict[tuple[int, Any], tuple[Origin, torch.Tensor]] = {}
        self._results: dict[tuple[int, Any], tuple[Origin, torch.Tensor]] = {}

    def add(self, layer: nn.Module, arguments: Any) -> Signature:
        skeleton, leaves = taken_apart(arguments)
        if skeleton not in self._skeletons:
            self._skeletons.append(skeleton)
            self.forms.append(unflatten(skeleton, iter(leaves.values())))
            self._watches.append(watch_arguments(self.forms[-1]))
        for change in self._watches[self._skeletons.index(skeleton)].changes():
            raise not_alike(self._path, f"it changes {change.path} between them")
        kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        signature = Signature(
            self._skeletons.index(skeleton),
            tuple(map(self._origin, leaves.values())),
            dtypes_of(leaves),
            tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds),
            torch.is_grad_enabled() != self._has_gradient,
            tuple(part.training for part in layer.modules()),
        )
        self.signatures.append(signature)
        self.hooked.append(hooked_parts(layer))
        return signature

    def _origin(self, tensor: torch.Tensor) -> Origin:
        key = id(tensor), version(tensor)
        if key not in self._results and key not in self._fixed:
            self._fixed[key] = Origin(False, len(self.fixed)), tensor
            # The model may write to it before the run ends.
            is_copied = self._keeps_copies and not isinstance(tensor, Absent)
            self.fixed.append(tensor.clone() if is_copied else tensor)
        return (self._results.get(key) or self._fixed[key])[0]

    def returned(self, tensors: Sequence[torch.Tensor]) -> None:
        self._results = {(id(x), version(x)): (Origin(True, i), x) for i, x in enumerate(tensors)}


class _Stubs:
    def __init__(self, module: nn.Module, stage: Stage, scanned: Sequence[Any]) -> None:
        self._module, self._stage, self._scanned = module, stage, scanned
        self.has_guessed_blindly = False
        self._layers: dict[str, list[nn.Module]] = {}
        self._lists: dict[str, LayerList] = {}
        # The list that is under way, and how many of its layers have been called.
        self._path, self._position = "", 0
        # The number of the segment that is under way, where it starts, and its calls so far.
        self._number, self._start = 0, 0
        self._calls: _Calls
        # What the stubs have put into the layers' attributes, by id.
        self._left: dict[int, Any] = {}
        self._is_over = self._stubs_stay = False
        self._undo = contextlib.ExitStack()
        self._handovers = Handovers(module, self._undo)
        # The hooks whose tables have been checked, by id.
        self._checked: dict[int, Any] = {}

    @contextlib.contextmanager
    def in_place_of(self, paths: Sequence[str]) -> Iterator[None]:
        self._comparisons, self._states, self._hooks = {}, {}, set[int]()
        removal = contextlib.ExitStack()
        for path in paths:
            self._lists[path] = layer_list(self._module, path)
            groups = self._lists[path].groups
            layers = self._layers[path] = layers_at(self._module, path)
            self._comparisons[path] = (
                tuple(differences(layers, path, group) for group in groups),
                tuple(attribute_values(layers, read) for read in self._stage.read),
            )
            done = [segment for segment in self._stage.done if segment.path == path]
            traced = {0, *(x.start + i for x in done for i in range(len(x.results)))}
            self._states[path] = LayerState(layers, path, traced)
            for layer in dict.fromkeys(layers):
                _replace(removal, vars(layer), "forward", functools.partial(self._run, path, layer))
                self._hooks.update(key for part in layer.modules() for key in forward_hooks(part))
        try:
            yield
        finally:
            self._is_over = True
            self._undo.close()
            if not self._stubs_stay:
                removal.close()

    def check_finished(self, result: Any) -> None:
        if self._position:
            raise not_alike(self._path, "it stops before the last layer")
        _refuse_absent(result)
        self._handovers.check(result)

    def outcome(self) -> tuple[Bundle, Any]:
        calls, only = self._calls, self._stage.only
        details = tuple(calls.signatures), tuple(calls.hooked), calls.is_checkpointed
        report = Report(self._path, self._start, *details, *self._comparisons[self._path])
        _refuse_absent(calls.fixed)
        self._handovers.check(None)
        if only is None:
            return Bundle(report=boxed(report)), Bundle(fixed=calls.fixed, forms=calls.forms)
        return Bundle(report=boxed(report)), [calls.fixed[i] for i in only]

    def _run(self, path: str, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_over:
            raise UnsupportedCodeError(outside_layers("checkpoints them together with other work"))
        layers, stage = self._layers[path], self._stage
        if not self._position:
            self._path = path
        if path != self._path or layer is not layers[self._position]:
            fault = f"it calls another layer in place of number {self._position}"
            raise not_alike(self._path, fault)
        self._states[path].check(self._position, self._left)
        offset, is_done = self._position - self._start, self._number < len(stage.done)
        if not offset:
            self._calls = _Calls(
                path, keeps_copies=not is_done and bool(stage.guesses and stage.only)
            )
        given = taken_apart((args, kwargs))[1]
        self._handovers.add(given.values())
        signature = self._calls.add(layer, (args, kwargs))
        if is_done:
            segment = stage.done[self._number]
            result = segment.results[offset % len(segment.results)]
            tensors, is_alike = self._scanned_tensors(segment, offset, result), True
            if (segment.path, segment.signatures[offset]) != (path, signature):
                fault = f"it calls layer {self._position} in another way than it did when traced"
                raise not_alike(path, fault)
            written = segment.written[offset % len(segment.written)]
            names = {i: argument_name([*given][i]) for i in written}
            self._handovers.overwrite(path, names, [*given.values()])
        elif offset < len(stage.guesses):
            result, row, is_alike = stage.guesses[offset]
            tensors = self._guessed_tensors(result, row)
            self.has_guessed_blindly |= not is_alike
        else:
            self._note_callers(is_differentiated=False)
            raise _Reached
        self._calls.returned(tensors)
        returned, inner = unflatten(result.skeleton, iter(tensors))
        if is_alike:
            self._show_inner_values(layer, result, inner)
        self._position = (self._position + 1) % len(layers)
        if is_done and offset + 1 == len(segment.signatures):
            self._number, self._start = self._number + 1, self._position
        return returned

    def _scanned_tensors(self, segment: Segment, offset: int, result: Result) -> list[Any]:
        rows, count = self._scanned[self._number], len(segment.signatures)
        # The rows are those of the last period, or of every layer.
        is_known = offset >= count - len(rows)
        row = rows[offset - count] if is_known else rows[offset % len(rows)]
        tensors = in_dtypes(row, result.dtypes)
        self._note_callers(any(tensor.requires_grad for tensor in tensors))
        if not is_known:
            return _absent_like(tensors)
        return tensors if torch.is_grad_enabled() else [tensor.detach() for tensor in tensors]

    def _guessed_tensors(self, result: Result, row: int) -> list[Any]:
        """Their values are made up, so nothing that is computed from them may be returned."""
        tensors = in_dtypes(self._scanned[-1][row], result.dtypes)
        self._note_callers(is_differentiated=False)
        if self._stage.only is None:
            return _without_hooks([tensor.clone() for tensor in tensors])
        return _absent_like(tensors)

    def _note_callers(self, is_differentiated: bool) -> None:
        frame: Any = sys._getframe()
        while (frame := frame.f_back).f_code is not run_stage.__code__:
            if frame.f_code.co_filename == torch.utils.checkpoint.__file__:
                self._calls.is_checkpointed = True
                # A backward pass may call the layers again, and must not find the module's own.
                self._stubs_stay |= is_differentiated
        if is_differentiated and has_backward_hooks(self._layers[self._path][self._position]):
            raise DerivativeError(
                f"Layer {self._position} of '{self._path}' has a backward hook, which scan_layers "
                "cannot run. Register it on a part of the layer, or leave scan_layers out."
            )
        if is_differentiated and is_inside_custom_function():
            raise DerivativeError(
                f"The layers of '{self._path}' run inside a torch.autograd.Function, which "
                f"scan_layers cannot differentiate. {REENTRANT_CHECKPOINT}"
            )

    def _show_inner_values(self, layer: nn.Module, result: Result, inner: Any) -> None:
        """Sets what the layer keeps, and runs the hooks of its parts."""
        for number, (part, name) in enumerate(result.kept):
            what = f"reads '{joined(part, name)}', which each layer computes,"
            value = unknown(what) if inner is None else inner[0][number]
            self._left[id(value)] = value
            _replace(self._undo, vars(layer.get_submodule(part)), name, value)
        # A hook that only looks on has just seen the right layer. One that acts did so in the scan.
        for hook in run_hooks(layer, None if inner is None else inner[1], self._hooks):
            if id(hook) not in self._checked:
                self._checked[id(hook)] = hook
                positions = self._lists[self._path].group_of(self._position).positions
                check_tables(self._layers[self._path], self._path, positions, {"hook": hook})


def _absent_like(tensors: Sequence[torch.Tensor]) -> list[Any]:
    if any(isinstance(size, torch.SymInt) for tensor in tensors for size in tensor.shape):
        raise NeedsEveryResult  # No real tensor can stand in for one of that shape.
    error = functools.partial(NeedsEveryResult, outside_layers("uses an earlier layer's result"))
    made = [Absent.like(tensor, tensor.device, error) for tensor in tensors]
    for absent, tensor in zip(made, tensors, strict=True):
        absent.__class__ = _EarlierResult
        absent.requires_grad = tensor.requires_grad and torch.is_grad_enabled()
    return _without_hooks(made)


class _EarlierResult(Absent):
    """Says whether the real one requires a gradient, as code asks before it registers a hook."""

    requires_grad = False


def _without_hooks(tensors: list[Any]) -> list[Any]:
    for tensor in tensors:
        vars(tensor)["register_hook"] = refuse_hook
    return tensors


def _refuse_absent(tree: Any) -> None:
    for value in reachable(tree):
        if isinstance(value, Absent):
            raise value.error()


def _replace(undo: contextlib.ExitStack, table: Any, key: str, value: Any) -> None:
    if key in table:
        undo.callback(table.__setitem__, key, table[key])
    else:
        undo.callback(table.pop, key)
    table[key] = value
