"""Finds each of a module's weights in a checkpoint, and checks them all before any is read."""

import dataclasses
import inspect
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim.checkpoints import library_rules
from jaxtorch_prim.checkpoints.deferred import Deferred, source_of
from jaxtorch_prim.checkpoints.files import Contents, listed
from jaxtorch_prim.checkpoints.sources import Index, Source
from jaxtorch_prim.checkpoints.torch_rules import Match, as_torch_loads, by_name
from jaxtorch_prim.errors import InvalidValueError, JaxTorchError
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.absent import values_of
from jaxtorch_prim.modules.weights import Stacks

_REBUILD = "Build the module as it was when saved."
_NOT_STRICT = " If the module has a new head or an adapter, pass strict=False."
_PACKAGE = str(Path(__file__).parents[1])


def find_weights(
    path: Any, module: nn.Module, wanted: Collection[str], stacks: Stacks, strict: bool
) -> dict[str, Source]:
    """Returns a source for each weight that the checkpoint has. It must have the `wanted` ones."""
    model = library_rules.library_model(module)
    contents, places = Contents(path, *library_rules.file_names(model)), weights.places(module)
    with clean_thread_state(), torch.no_grad():
        _unstack(contents.tensors, stacks)
        match = _match(module, model, contents)
    found: dict[str, Source] = {}
    for name in places:
        if keys := [key for key in places[name].aliases if key in match.found]:
            tied = {key: match.found[key] for key in keys}
            found[name] = _Tied(tied, contents.path) if len(keys) > 1 else tied[keys[0]]
    reported = set(match.missing)
    missing = [n for n in wanted if n not in found and not reported.isdisjoint(places[n].aliases)]
    # A load hook may ask for a name that is none of the module's.
    missing += [name for name in match.missing if name not in places]
    faults = {
        "Missing": missing,
        "Not in the module": match.unexpected,
        "Of another shape or type": _unfit(match, places, wanted),
    }
    no_value = [name for name in missing if name in places and _has_no_value(places[name])]
    is_unexpected = not match.tolerated.issuperset(match.unexpected)
    if missing and not found:
        _refuse_nested(contents, places)
    if faults["Of another shape or type"] or (strict and (missing or is_unexpected)):
        advice = _REBUILD + _NOT_STRICT * bool(strict and (missing or is_unexpected))
        raise InvalidValueError(_report(contents, "does not fit the module", faults, advice))
    if no_value:
        raise InvalidValueError(
            f"{contents.path} lacks {listed(no_value)}, and the module has no values either, since "
            "they are on the meta device. "
            + (_prefix_advice(missing, match.unexpected) or "Build their layers on a real device.")
        )
    if strict:
        faults["Not in the module"] = [n for n in match.unexpected if _is_inside(module, model, n)]
    if any(faults.values()):
        advice = "What is missing keeps the module's value, and the rest is skipped."
        warn(_report(contents, "differs from the module", faults, advice))
    return found


def _refuse_nested(contents: Contents, names: Collection[str]) -> None:
    """A training script often saves the state dict as one entry, beside its optimiser's."""
    for key, inner in contents.objects.items():
        if isinstance(inner, Mapping) and any(name in inner for name in names):
            raise InvalidValueError(
                f"{contents.path} is no state dict itself, but holds one under {key!r}. Load that "
                f"in torch, with module.load_state_dict(torch.load(path)[{key!r}]), or save it "
                "alone."
            )


def _unstack(tensors: dict[str, Source], stacks: Stacks) -> None:
    """Splits the tensors that were saved with the layers on a leading axis."""
    for name in stacks.keys() & tensors.keys():
        if tensors[name].shape[:1] == (len(stacks[name]),):
            rows = Deferred.of(tensors.pop(name)).unbind()
            tensors.update(zip(stacks[name], map(source_of, rows), strict=True))


def _match(module: nn.Module, model: Any, contents: Contents) -> Match:
    try:
        if model is None:
            return as_torch_loads(module, contents)
        return library_rules.as_library_loads(module, model, contents)
    except (JaxTorchError, ImportError):
        raise
    except Exception as error:
        places = weights.places(module)
        plain = by_name(places, contents.tensors)
        if model is None and _unfit(plain, places, places):
            return plain  # Its list of faults is the clearer one.
        raise InvalidValueError(
            f"{contents.path} does not fit the module, whose own code for loading raised "
            f"{type(error).__name__}: {error}\n{_REBUILD}"
        ) from error


def _has_no_value(place: weights.Place) -> bool:
    return values_of(place.tensor).is_meta


def _unfit(match: Match, places: Mapping[str, weights.Place], wanted: Collection[str]) -> list[str]:
    """Shapes are checked for all weights, since one that is wrong shows another model."""
    found = []
    for name in filter(match.found.__contains__, places):
        source, tensor = match.found[name], places[name].tensor
        is_cast = places[name].aliases[0] in wanted and source.dtype != tensor.dtype
        if source.shape != tensor.shape or (is_cast and not _casts(source, tensor, match)):
            found.append(f"{name} is {_described(source)}, not {_described(tensor)}")
    return found


def _casts(source: Source, tensor: torch.Tensor, match: Match) -> bool:
    """False where one side is quantised, since a cast would leave out its scales."""
    ours, theirs = tensor.dtype, source.dtype
    if ours.is_complex != theirs.is_complex:
        return False
    if ours.is_floating_point and theirs.is_floating_point:
        return theirs.itemsize > 1 or not match.unexpected
    if ours.is_floating_point == theirs.is_floating_point:
        return True
    return not isinstance(tensor, nn.Parameter) and ours not in (torch.int8, torch.uint8)


def _described(tensor: Source | torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _is_inside(module: nn.Module, model: Any, key: str) -> bool:
    """Whether a skipped name belongs to a layer or a list that the model has, as no head does."""
    base = getattr(model, "base_model_prefix", "")
    for root in (module, getattr(model, base, None)):
        for words in (key.split("."), key.removeprefix(f"{base}.").split(".")):
            part = root
            for word in words[:-1]:
                if isinstance(part, (nn.ModuleList, nn.Sequential)):
                    return True
                part = getattr(part, word, None)
            if isinstance(part, nn.Module) and len(words) > 1:
                return True
    return False


def _report(contents: Contents, verdict: str, faults: Mapping[str, list[str]], advice: str) -> str:
    lines = [f"  {title}: {listed(names)}" for title, names in faults.items() if names]
    advice = _prefix_advice(faults["Missing"], faults["Not in the module"]) or advice
    return "\n".join([f"{contents.path} {verdict}.", *lines, advice])


def _prefix_advice(missing: Sequence[str], extra: Sequence[str]) -> str | None:
    """Speaks only if one prefix accounts for every missing name."""
    for whose, longer, shorter in (("module", missing, extra), ("checkpoint", extra, missing)):
        # The prefixes that would turn a longer name into a shorter one, and how many each turns.
        rests, counts = set(shorter), dict[str, int]()
        for name in longer:
            for dot in re.finditer(r"\.", name):
                if name[dot.end() :] in rests:
                    counts[name[: dot.end()]] = counts.get(name[: dot.end()], 0) + 1
        if counts and max(counts.values()) == len(missing):
            return (
                f"The names differ by the prefix '{max(counts, key=counts.__getitem__)}', "
                f"which the {whose}'s have. Wrap the module that the checkpoint was saved from."
            )
    return None


def warn(message: str) -> None:
    """Points at the user's line, however many of this package's frames lie between."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@dataclasses.dataclass(frozen=True)
class _Tied:
    """A weight that the checkpoint holds under several of its names. They have to agree."""

    values: Mapping[str, Source]
    path: Path

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.values.values())).shape

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.values.values())).dtype

    def read_into(self, target: torch.Tensor, index: Index) -> None:
        (first, source), *others = self.values.items()
        source.read_into(target, index)
        for name, other in others:
            if other != source:
                other.read_into(part := torch.empty_like(target), index)
                if not torch.equal(target, part):
                    raise InvalidValueError(
                        f"The module ties '{first}' to '{name}', but they differ in {self.path}. "
                        "Build the module without that tie."
                    )
