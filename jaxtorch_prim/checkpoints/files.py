"""Finds a checkpoint's files, and lists the tensors in them without reading any."""

import collections
import json
import math
import os
import pickle
import re
import struct
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modules import MODULE_VERSIONS, position_in_file
from jaxtorch_prim.checkpoints.sources import InMemory, Source, Stored, row_major
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError

# What `from_pretrained` looks for, in its order. Only diffusers prefers an index to a whole file.
_USUAL_NAMES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("diffusion_pytorch_model.bin", "diffusion_pytorch_model.bin.index.json"),
)
_ADAPTER_NAMES = "adapter_model.safetensors", "adapter_model.bin"
_OTHER_NAMES = r".*\.safetensors(\..*index.*\.json)?", r".*\.(bin|pt|pth)(\..*index.*\.json)?"
_SHARD = re.compile(r"-\d+-of-\d+\b")
_MOST_NAMES_SHOWN = 20

_SAFETENSORS_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_LONGEST_HEADER = 100_000_000


class Contents:
    """What a checkpoint holds, under the names that it was saved with."""

    def __init__(self, path: Any, main_name: str | None = None, extras: Sequence[str] = ()) -> None:
        """In a folder, a model's configuration may name the main file, and others beside it."""
        if not isinstance(path, (str, os.PathLike)):
            raise InvalidTypeError(
                f"checkpoint must be the path of a file or of a folder, and is a "
                f"{type(path).__name__}. For values in memory, use module.load_state_dict."
            )
        self.path = Path(path).expanduser()
        self.tensors: dict[str, Source] = {}
        # Only `torch.save` writes these: a module's extra state, and its version numbers.
        self.objects: dict[str, Any] = {}
        self.versions: dict[str, Any] = {}
        main = _main_file(self.path, main_name)
        for file in _shards(main) if main.suffix == ".json" else [main]:
            self._add(file)
        self._main = main
        for name in extras:
            if (self.path / name).is_file():
                self._add(self.path / name)

    def add_adapter(self) -> bool:
        """Adds the PEFT adapter that a folder has beside a model's weights, if there is one."""
        files = [self.path / name for name in _ADAPTER_NAMES if (self.path / name).is_file()]
        if not files or self._main in files or not (self.path / "adapter_config.json").is_file():
            return False
        self._add(files[0])
        return True

    def _add(self, file: Path) -> None:
        try:
            with open(file, "rb") as opened:
                start = opened.read(9)
            is_torchs = start.startswith((b"PK\x03\x04", b"\x80")) and not start.endswith(b"{")
            if is_torchs and file.suffix != ".safetensors":
                self._add_pickled(file)
            else:
                self.tensors |= _safetensors(file)
        except InvalidValueError:
            raise
        except Exception as error:  # Unpickling damaged bytes can raise anything.
            raise _unreadable(file, "file of weights", error) from error

    def _add_pickled(self, file: Path) -> None:
        state, is_in_place = _unpickled(file)
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise InvalidValueError(
                f"{file} holds a {type(state).__name__}, and no state dict. Save "
                "module.state_dict()."
            )
        self.versions |= getattr(state, MODULE_VERSIONS, {})
        for key, value in state.items():
            if not isinstance(value, torch.Tensor):
                self.objects[key] = value
            elif is_in_place:
                start = position_in_file(value) + int(value.storage_offset()) * value.itemsize
                layout = tuple(value.shape), value.stride()
                self.tensors[key] = Stored(file, start, *layout, value.dtype)
            else:
                self.tensors[key] = InMemory(value)

    def as_state_dict(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        state = collections.OrderedDict({**tensors, **self.objects})
        if self.versions:
            setattr(state, MODULE_VERSIONS, self.versions)
        return state


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _main_file(path: Path, main_name: str | None) -> Path:
    """Returns the file of weights or the index that a path stands for."""
    if not path.exists():
        raise InvalidValueError(
            f"The checkpoint {path} does not exist. For a model on a hub, pass the folder that "
            "huggingface_hub.snapshot_download returns."
        )
    if not path.is_dir():
        return path
    names = {file.name for file in path.iterdir() if not file.name.startswith(".")}
    for name in (main_name, *_USUAL_NAMES):
        if name in names:
            return path / name
    found: list[str] = []
    for pattern in _OTHER_NAMES:
        found = found or sorted(
            name for name in names if re.fullmatch(pattern, name) and not _SHARD.search(name)
        )
    plain = [name for name in found if not any(_is_variant(name, other) for other in found)]
    if len(plain) != 1:
        raise InvalidValueError(
            f"{path} must hold one file of weights, or shards with one index, and holds "
            f"{listed(plain) or 'neither'}. Pass the file to read, or the folder of one model."
        )
    return path / plain[0]


def _is_variant(name: str, plain: str) -> bool:
    """A variant has one more word in its name, as `net.fp16.safetensors` has."""
    words, plain_words = ([*re.sub(r"\.index|\.json$", "", x).split(".")] for x in (name, plain))
    return any(words[:i] + words[i + 1 :] == plain_words for i in range(1, len(words)))


def _shards(index: Path) -> list[Path]:
    try:
        names = json.loads(index.read_bytes())["weight_map"].values()
        # `with_name` refuses a name that leads out of the folder.
        return [index.with_name(name) for name in sorted(set(names))]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _unreadable(index, "index of shards", error) from error


def _safetensors(file: Path) -> dict[str, Stored]:
    """The file has the header's length, the header in JSON, and then the tensors, row-major.

    The safetensors package either maps the whole file, which fails if it exceeds the memory, or
    with `backend="pread"` reads a whole tensor for a small slice. A device needs only its part.
    """
    with open(file, "rb") as opened:
        (length,) = struct.unpack("<Q", opened.read(8))
        if length > _LONGEST_HEADER:
            raise ValueError("it starts with no header")
        header = json.loads(opened.read(length))
    header.pop("__metadata__", None)
    found, room = {}, file.stat().st_size - 8 - length
    for key, entry in header.items():
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise InvalidValueError(
                f"'{key}' in {file} is packed as {entry['dtype']}. Use a checkpoint that is not "
                "quantised."
            )
        dtype, shape = getattr(torch, _SAFETENSORS_DTYPES[entry["dtype"]]), tuple(entry["shape"])
        start, end = entry["data_offsets"]
        if not 0 <= start <= end <= room or end - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the values of '{key}' are not all there")
        found[key] = Stored(file, 8 + length + start, shape, row_major(shape), dtype)
    return found


def _unpickled(file: Path) -> tuple[Any, bool]:
    """Returns what `torch.save` wrote, and whether its tensors were left in the file."""
    try:
        if records := _plain_records(file):
            state = torch.load(file, map_location="meta", weights_only=True)
            if isinstance(state, Mapping) and _can_stay(state, records):
                return state, True
        return torch.load(file, map_location="cpu", weights_only=True), False
    except pickle.UnpicklingError as error:
        if "weights_only" not in str(error):
            raise
        raise InvalidValueError(
            f"{file} holds other objects than tensors, or is in an old format, and loading it "
            "could run any code. If you trust it, load it with torch.load(weights_only=False), and "
            "save its state dict again."
        ) from error


def _plain_records(file: Path) -> dict[int, int]:
    """Returns the position and size of each member of a zip file whose bytes are ready to use."""
    if not zipfile.is_zipfile(file):
        return {}
    records = {}
    with zipfile.ZipFile(file) as archive, open(file, "rb") as opened:
        for member in archive.infolist():
            if member.filename.endswith("/byteorder") and archive.read(member) != b"little":
                return {}
            if member.compress_type == zipfile.ZIP_STORED:
                # A member's header has 30 bytes, and ends with the lengths of two more fields.
                opened.seek(member.header_offset + 26)
                lengths = struct.unpack("<HH", opened.read(4))
                records[member.header_offset + 30 + sum(lengths)] = member.file_size
    return records


def _can_stay(state: Mapping[str, Any], records: Mapping[int, int]) -> bool:
    for value in state.values():
        if value is None or isinstance(value, (int, float, str)):
            continue
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            return False
        is_there = records.get(position_in_file(value)) == value.untyped_storage().nbytes()
        if not is_there or value.is_conj() or value.is_neg():
            return False
    return True


def _unreadable(path: Path, what: str, error: Exception) -> InvalidValueError:
    return InvalidValueError(
        f"{path} is missing, cut off, or no {what} ({error}). Download or save it again."
    )
