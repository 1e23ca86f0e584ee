"""Reads a module's weights from safetensors files, a part of one tensor at a time."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modules import obsolete_key_patterns
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError
from jaxtorch_prim.modules import weights

Index = tuple[slice, ...]

_INDEX = ".safetensors.index.json"
_SHARD = re.compile(r"-\d+-of-\d+\b")
_MOST_NAMES_SHOWN = 20
_REBUILD = "Build the module as it was when saved."
_RENAMED = (
    " If transformers renames this model's weights as it loads them, load it once and call "
    "save_pretrained(folder, save_original_format=False)."
)


class _Stored(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]
    # As safetensors spells it: F32, BF16, I64, C64.
    dtype: str
    # Its place in a tensor that was saved with the layers stacked.
    row: tuple[int, ...] = ()


class Checkpoint:
    """Checks every name and shape when it is made, before any value is read."""

    def __init__(
        self, path: Any, module: nn.Module, kind: str, stacks: Mapping[str, Sequence[str]]
    ) -> None:
        """`stacks` has the per-layer names that each stacked name stands for."""
        if not isinstance(path, (str, os.PathLike)):
            raise InvalidTypeError(
                f"checkpoint must be the path of a safetensors file or of a folder, and is a "
                f"{type(path).__name__}. For values in memory, use module.load_state_dict."
            )
        self._path = Path(path).expanduser()
        self._stored = _contents(_main_file(self._path))
        for name in stacks.keys() & self._stored.keys():
            if (whole := self._stored[name]).shape[:1] == (len(stacks[name]),):
                del self._stored[name]
                for i, row in enumerate(stacks[name]):
                    self._stored[row] = whole._replace(shape=whole.shape[1:], row=(i,))
        state, own = module.state_dict(keep_vars=True), weights.named(module, kind)
        # A tied weight may have been saved under any of its names.
        aliases: dict[int, list[str]] = {}
        for name, tensor in state.items():
            aliases.setdefault(id(tensor), []).append(name)
        self._keys = {
            name: [key for key in aliases.get(id(tensor), [name]) if key in self._stored]
            for name, tensor in own.items()
        }
        needed = {n: t for n, t in own.items() if id(t) in aliases or self._keys[n]}
        patterns = obsolete_key_patterns(module)
        obsolete = (key for key in self._stored if any(re.search(p, key) for p in patterns))
        self._check(needed, {*state, *obsolete, *(slot.name for slot in weights.slots(module))})

    def __contains__(self, name: str) -> bool:
        """False for a buffer that is not persistent."""
        return bool(self._keys[name])

    def read_into(self, target: torch.Tensor, name: str, index: Index) -> None:
        first, *others = self._keys[name]
        with self._mapped(first, index) as part:
            target.copy_(part)
        for other in others:
            with self._mapped(other, index) as part:
                if not torch.equal(target, part.to(target.dtype)):
                    raise InvalidValueError(
                        f"The module ties '{first}' to '{other}', but they differ in {self._path}. "
                        "Build the module without that tie."
                    )

    @contextlib.contextmanager
    def _mapped(self, key: str, index: Index) -> Iterator[torch.Tensor]:
        """The file is opened anew each time, so that the pages that were read are let go."""
        stored = self._stored[key]
        with _opened(stored.file) as file:
            yield file.get_slice(stored.key)[(*stored.row, *index) or ...]

    def _check(self, needed: Mapping[str, torch.Tensor], known: Collection[str]) -> None:
        missing = [name for name in needed if not self._keys[name]]
        extra = [key for key in self._stored if key not in known]
        unfit = [
            f"{key} is {self._stored[key].dtype}{list(self._stored[key].shape)}, not "
            f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            for name, tensor in needed.items()
            for key in self._keys[name]
            if not _fits(self._stored[key], tensor)
        ]
        faults = {"Missing": missing, "Not in the module": extra, "Of another shape or type": unfit}
        if any(faults.values()):
            lines = [f"  {title}: {_listed(names)}" for title, names in faults.items() if names]
            advice = _prefix_advice(missing, extra) or _REBUILD + _RENAMED * bool(missing and extra)
            raise InvalidValueError(
                "\n".join([f"{self._path} does not fit the module.", *lines, advice])
            )


def _fits(stored: _Stored, tensor: torch.Tensor) -> bool:
    kinds = stored.dtype.startswith(("F", "BF")), stored.dtype.startswith("C")
    same_kind = kinds == (tensor.is_floating_point(), tensor.is_complex())
    return same_kind and stored.shape == tuple(tensor.shape)


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _prefix_advice(missing: Sequence[str], extra: Sequence[str]) -> str | None:
    for whose, longer, shorter in (("module", missing, extra), ("checkpoint", extra, missing)):
        # The prefixes that would turn a longer name into a shorter one, and how many each turns.
        rests, counts = set(shorter), dict[str, int]()
        for name in longer:
            for dot in re.finditer(r"\.", name):
                if name[dot.end() :] in rests:
                    counts[name[: dot.end()]] = counts.get(name[: dot.end()], 0) + 1
        if counts and 2 * max(counts.values()) > min(len(longer), len(shorter)):
            return (
                f"The names differ only by the prefix '{max(counts, key=counts.__getitem__)}', "
                f"which the {whose}'s have. Wrap the module that the checkpoint was saved from."
            )
    return None


def _main_file(path: Path) -> Path:
    """Returns the safetensors file or the index that a path stands for."""
    if not path.exists():
        raise InvalidValueError(
            f"The checkpoint {path} does not exist. For a model on a hub, pass the folder that "
            "huggingface_hub.snapshot_download returns."
        )
    if not path.is_dir():
        return path
    for usual in (path / "model.safetensors", path / f"model{_INDEX}"):
        if usual.exists():
            return usual
    whole = (file for file in path.glob("*.safetensors") if not _SHARD.search(file.name))
    found = sorted(f for f in (*whole, *path.glob(f"*{_INDEX}")) if not f.name.startswith("."))
    if len(found) != 1:
        raise InvalidValueError(
            f"{path} must hold one safetensors file, or shards with one index, and holds "
            f"{_listed([file.name for file in found]) or 'neither'}. Pass the file to read, or "
            "save the model again with save_pretrained."
        )
    return found[0]


def _contents(main: Path) -> dict[str, _Stored]:
    found = {}
    for path, keys in (_shards(main) if main.suffix == ".json" else {main: None}).items():
        with _opened(path) as file:
            for key in file.keys() if keys is None else keys:
                part = file.get_slice(key)
                found[key] = _Stored(path, key, tuple(part.get_shape()), part.get_dtype())
    return found


def _shards(index: Path) -> Mapping[Path, Iterable[str] | None]:
    shards: dict[Path, list[str]] = {}
    try:
        for key, name in json.loads(index.read_bytes())["weight_map"].items():
            # `with_name` refuses a name that leads out of the folder.
            shards.setdefault(index.with_name(name), []).append(key)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _unreadable(index, "index", error) from error
    return shards


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt", device="cpu") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise _unreadable(path, "file", error) from error


def _unreadable(path: Path, what: str, error: Exception) -> InvalidValueError:
    return InvalidValueError(
        f"{path} is missing, cut off, or no safetensors {what} ({error}). Download or save it "
        "again."
    )
