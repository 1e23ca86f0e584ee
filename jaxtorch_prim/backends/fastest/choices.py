"""Keeps each choice in the cache folder, and has all the processes of a job make the same one."""

import fcntl
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import torch

from jaxtorch_prim._compat.jax_distributed import agreed_value, published_value
from jaxtorch_prim.backends import cache_folder
from jaxtorch_prim.backends.fastest.candidates import CANDIDATES
from jaxtorch_prim.backends.fastest.subject import CannotTune
from jaxtorch_prim.backends.fastest.tuning import Choice, budget
from jaxtorch_prim.backends.inductor.compiler import has_compiler
from jaxtorch_prim.backends.progress import announced
from jaxtorch_prim.backends.runnable import Busy, recording_lock
from jaxtorch_prim.ir.graph import Graph, contents_digest, is_literal


def remembered(graph: Graph, device_type: str, measure: Callable[[], Choice]) -> Choice:
    """Calls `measure` unless a process of this job, or of this cache folder, has chosen."""
    work = _digest_of(graph, device_type)
    entry = _entry_for(work, device_type)
    # The first process to publish a choice decides, so none waits for another.
    key = f"jaxtorch_prim/fastest/{work}"
    if (text := published_value(key)) is None:
        try:
            text = _read(entry) or _measured_once(entry, measure)
        except CannotTune as why:
            text = json.dumps(Choice.untimed(why))
        text = agreed_value(key, text)
    choice = Choice(*json.loads(text))
    # An obstacle is not stored, since the user may now give better examples.
    if not choice.obstacle and text != _read(entry):
        _write(entry, text)
    return choice


def _digest_of(graph: Graph, device_type: str) -> str:
    """It covers the numbers in the code, since a candidate can be right for only some."""
    layouts = [(value.strides, value.offset) for value in graph.values()]
    literals = [
        is_literal(tensor) and contents_digest(tensor) for tensor in graph.constants.values()
    ]
    return cache_folder.digest(repr((device_type, str(graph), layouts, literals)).encode())


def _entry_for(work: str, device_type: str) -> Path:
    device = jax.local_devices(backend=device_type)[0]
    machine = cache_folder.machine(device_type), device.device_kind, torch.get_num_threads()
    software = jax.__version__, cache_folder.source_digest(Path(__file__).parents[1])
    setting = repr((work, machine, software, has_compiler(), budget()))
    return cache_folder.subfolder("fastest") / f"{cache_folder.digest(setting.encode())}.json"


def _measured_once(entry: Path, measure: Callable[[], Choice]) -> str:
    try:
        # Measuring records code too, so it would wait for ever on a recording that waits for it.
        with recording_lock():
            pass
    except Busy:
        raise CannotTune("other code was being traced at the time") from None
    folder = entry.parent
    with cache_folder.explaining_errors(folder), (folder / "timing.lock").open("w") as lock:
        # One for all programs, since two measurements at once would spoil each other.
        with announced("waiting until another program has been timed on this machine."):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if (text := _read(entry)) is None:
            text = json.dumps(measure())
            _write(entry, text)
        return text


def _write(entry: Path, text: str) -> None:
    with cache_folder.explaining_errors(entry.parent):
        with tempfile.NamedTemporaryFile("w", dir=entry.parent, delete=False) as unfinished:
            unfinished.write(text)
        Path(unfinished.name).replace(entry)


def _read(entry: Path) -> str | None:
    """None if it is missing or damaged."""
    try:
        text = entry.read_text()
        winner = Choice(*json.loads(text)).winner
    except (OSError, ValueError, TypeError):
        return None
    return text if any(candidate.name == winner for candidate in CANDIDATES) else None
