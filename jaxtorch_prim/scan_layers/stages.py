"""Runs a model up to its next pass over a scanned list of layers, or to its end.

JAX makes each pass, as a scan. So a model with one pass runs twice: once up to the layers, and once
with stubs in their place, which return what the scan gave. Pruning drops the work that is repeated.
The stubs also check that the model does nothing but hand each layer's result to the next.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import nn

from jaxtorch_prim._compat.torch_modules import forward_hooks
from jaxtorch_prim._compat.torch_tensors import is_inside_custom_function, write_count
from jaxtorch_prim.calls.wrapped_code import run_code
from jaxtorch_prim.errors import DerivativeError, UnsupportedCodeError
from jaxtorch_prim.guard.operator_guard import REENTRANT_CHECKPOINT
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.absent import Absent, outside_layers
from jaxtorch_prim.objects.instances import Bundle
from jaxtorch_prim.objects.walk import reachable
from jaxtorch_prim.pytrees.skeleton import Path, Skeleton, StaticValue, static_nodes, unflatten
from jaxtorch_prim.scan_layers.layer_lists import differences, joined, layer_list, layers_at
from jaxtorch_prim.scan_layers.one_layer import argument_name, dtypes_of, in_dtypes, taken_apart
from jaxtorch_prim.scan_layers.side_channels import LayerState

_CPU = torch.device("cpu")


class NeedsEveryResult(UnsupportedCodeError):
    """The model uses the result of a layer that is not the last, so the scan must keep them all."""


class Pass(NamedTuple):
    """What a finished scan returned, without the tensors."""

    result: Skeleton
    dtypes: tuple[torch.dtype, ...]
    # The parts and attributes in which a layer keeps a tensor that it has computed.
    kept: tuple[tuple[str, str], ...]


class Stage(NamedTuple):
    passes: tuple[Pass, ...]
    # Which of the next pass's tensors to return, if not all.
    only: tuple[int, ...] | None = None


class _Reached(BaseException):
    """Ends the run at the next pass. It is no Exception, so that the model does not catch it."""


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
    """`scanned` has, for each pass, the tensors of the last layer's result, or of every layer's.

    Returns a report, and then the next pass's arguments or else the model's result.
    """
    stubs = _Stubs(module, stage.value, scanned)
    with stubs.in_place_of(paths), contextlib.suppress(_Reached):
        result = run_code(function, module, args, kwargs)
        stubs.check_finished(result)
    report = Bundle(wirings=stubs.wirings, entry=stubs.entry)
    return report, result if stubs.entry is None else stubs.arguments


def own_stacks(module: nn.Module, stacks: StaticValue) -> list[torch.Tensor]:
    own = {slot.name: slot.tensor for slot in weights.slots(module)}
    return [torch.stack([own[name] for name in rows]) for rows in stacks.value]


class _Call(NamedTuple):
    skeleton: Skeleton
    leaves: dict[Path, torch.Tensor]
    writes: list[int]
    autocast: tuple[tuple[str, torch.dtype], ...]
    has_gradient: bool


class _Stubs:
    def __init__(self, module: nn.Module, stage: Stage, scanned: Sequence[Any]) -> None:
        self._module, self._stage, self._scanned = module, stage, scanned
        # For each pass: the result that feeds each argument, and whether it is checkpointed.
        self.wirings: list[Bundle] = []
        self.entry: Bundle | None = None
        self.arguments: Any = None
        self._layers: dict[str, list[nn.Module]] = {}
        # The pass that is under way, and how many of its layers have been called.
        self._path, self._position = "", 0
        self._first: _Call
        self._sources: tuple[int | None, ...] | None = None
        self._previous: list[torch.Tensor] = []
        self._writes: list[int] = []
        self._is_checkpointed = self._is_over = self._stubs_stay = False
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def in_place_of(self, paths: Sequence[str]) -> Iterator[None]:
        self._differences, self._states, self._hooks = {}, {}, set[int]()
        removal = contextlib.ExitStack()
        for path in paths:
            layer_list(self._module, path)
            layers = self._layers[path] = layers_at(self._module, path)
            self._differences[path] = differences(layers, path)
            self._states[path] = LayerState(layers, path)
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
            raise self._unchained("it stops before the last layer")
        _refuse_absent(result)

    def _run(self, path: str, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_over:
            raise outside_layers("checkpoints them together with other work")
        layers, number = self._layers[path], len(self.wirings)
        if not self._position:
            self._path, self._sources, self._is_checkpointed = path, None, False
        if path != self._path or layer is not layers[self._position]:
            raise self._unchained(f"it calls another layer in place of number {self._position}")
        self._states[path].check(self._position)
        skeleton, leaves = taken_apart((args, kwargs))
        autocast = tuple(
            (kind, torch.get_autocast_dtype(kind))
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        )
        writes = [*map(write_count, leaves.values())]
        call = _Call(skeleton, leaves, writes, autocast, torch.is_grad_enabled())
        if number == len(self._scanned):
            self._enter(layer, call, args, kwargs)
            raise _Reached
        if self._position:
            self._check_chained(call)
        else:
            self._first = call
        done: Pass = self._stage.passes[number]
        self._previous = self._results(self._scanned[number], done, len(layers))
        self._writes = [*map(write_count, self._previous)]
        self._hide_side_effects(layer, done)
        self._position = (self._position + 1) % len(layers)
        if not self._position:
            sources = self._sources or (None,) * len(leaves)
            self.wirings.append(Bundle(sources=sources, is_checkpointed=self._is_checkpointed))
        return unflatten(done.result, iter(self._previous))

    def _enter(self, layer: nn.Module, call: _Call, args: Any, kwargs: Any) -> None:
        self.entry = Bundle(
            path=self._path,
            dtypes=dtypes_of(call.leaves),
            autocast=call.autocast,
            differences=self._differences[self._path],
            flags=tuple(part.training for part in layer.modules()),
        )
        tensors, only = [*call.leaves.values()], self._stage.only
        _refuse_absent(tensors)
        whole = Bundle(arguments=(args, kwargs))
        self.arguments = whole if only is None else [tensors[i] for i in only]

    def _results(self, rows: Sequence[Any], done: Pass, count: int) -> list[torch.Tensor]:
        is_known = len(rows) == count or self._position == count - 1
        tensors = in_dtypes(rows[self._position - count if is_known else 0], done.dtypes)
        self._note_callers(any(tensor.requires_grad for tensor in tensors))
        if not is_known:
            if any(isinstance(size, torch.SymInt) for tensor in tensors for size in tensor.shape):
                raise NeedsEveryResult  # No real tensor can stand in for one of that shape.
            return [Absent.like(tensor, tensor.device, NeedsEveryResult) for tensor in tensors]
        return tensors if torch.is_grad_enabled() else [tensor.detach() for tensor in tensors]

    def _note_callers(self, is_differentiated: bool) -> None:
        frame: Any = sys._getframe()
        while (frame := frame.f_back).f_code is not run_stage.__code__:
            if frame.f_code.co_filename == torch.utils.checkpoint.__file__:
                self._is_checkpointed = True
                # A backward pass may call the layers again, and must not find the module's own.
                self._stubs_stay = is_differentiated
        if is_differentiated and is_inside_custom_function():
            raise DerivativeError(
                f"The layers of '{self._path}' run inside a torch.autograd.Function, which "
                f"scan_layers cannot differentiate. {REENTRANT_CHECKPOINT}"
            )

    def _check_chained(self, call: _Call) -> None:
        first = self._first
        if (call.autocast, call.has_gradient) != (first.autocast, first.has_gradient):
            raise self._unchained(f"it changes no_grad or autocast at layer {self._position}")
        if call.skeleton != first.skeleton:
            a, b = (dict(static_nodes(c.skeleton, ("",))) | c.leaves for c in (first, call))
            odd = (p for p in a | b if p not in a or p not in b or _is_other_static(a[p], b[p]))
            raise self._other_argument(next(odd, ("", 0)))
        previous = {id(tensor): i for i, tensor in enumerate(self._previous)}
        sources = tuple(previous.get(id(tensor)) for tensor in call.leaves.values())
        self._sources = self._sources or sources
        for i, (path, tensor) in enumerate(call.leaves.items()):
            is_fixed = tensor is first.leaves[path] and call.writes[i] == first.writes[i]
            is_carried = sources[i] is not None and call.writes[i] == self._writes[sources[i] or 0]
            if sources[i] != self._sources[i] or not (is_fixed or is_carried):
                raise self._other_argument(path)

    def _hide_side_effects(self, layer: nn.Module, done: Pass) -> None:
        """What a layer keeps, or shows to a hook, stays inside the scan. Using it is an error."""

        def absent(what: str) -> Absent:
            return Absent.like(torch.empty(0), _CPU, functools.partial(outside_layers, what))

        for part, name in done.kept:
            what = f"reads '{joined(part, name)}', which each layer computes,"
            _replace(self._undo, vars(layer.get_submodule(part)), name, absent(what))
        for name, inner in layer.named_modules():
            for key, hook in forward_hooks(inner).items() if inner is not layer else ():
                seen = absent(f"uses what a hook on '{name}' sees")
                # A hook that computes has run inside the scan, unless the model has just added it.
                with contextlib.suppress(*[Exception] * (key in self._hooks)):
                    hook(inner, (seen,), seen)

    def _other_argument(self, path: Path) -> UnsupportedCodeError:
        return self._unchained(
            f"{argument_name(path)} of layer {self._position} is neither what layer 0 got nor what "
            "the layer before it returned"
        )

    def _unchained(self, fault: str) -> UnsupportedCodeError:
        return UnsupportedCodeError(
            f"scan_layers needs the code to call the layers of '{self._path}' in order, and alike, "
            f"but {fault}. Move any work between the layers into them, or leave scan_layers out."
        )


def _refuse_absent(tree: Any) -> None:
    for value in reachable(tree):
        if isinstance(value, Absent):
            raise value.error()


def _is_other_static(a: Any, b: Any) -> bool:
    return type(a) is not type(b) or a != b if isinstance(a, StaticValue) else False


def _replace(undo: contextlib.ExitStack, table: Any, key: str, value: Any) -> None:
    if key in table:
        undo.callback(table.__setitem__, key, table[key])
    else:
        undo.callback(table.pop, key)
    table[key] = value
