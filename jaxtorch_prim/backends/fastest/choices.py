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
from jaxtorch_prim.backends.fastest.faithful import has_denormal
from jaxtorch_prim.backends.fastest.subject import CannotTune
from jaxtorch_prim.backends.fastest.tuning import Choice, budget
from jaxtorch_prim.backends.inductor.compiler import has_compiler
from jaxtorch_prim.backends.progress import announced
from jaxtorch_prim.ir.graph import Graph, is_literal


def remembered(graph: Graph, device_type: str, measure: Callable[[], Choice]) -> Choice:
    """Calls `measure` unless a process of this job, or of this cache folder, has chosen."""
    layouts = [(value.strides, value.offset) for value in graph.values()]
    literals = [*map(is_literal, graph.constants.values())]
    parts = device_type, str(graph), layouts, literals, has_denormal(graph)
    work = cache_folder.digest(repr(parts).encode())
    # The first process to publish a choice decides, so none waits for another.
    key = f"jaxtorch_prim/fastest/{work}"
    if (text := published_value(key)) is None:
        try:
            text = _stored(work, device_type, measure)
        except CannotTune as why:
            # It is not stored, since the user may now give better examples.
            text = json.dumps(Choice.untimed(why))
        text = agreed_value(key, text)
    return Choice(*json.loads(text))


def _stored(work: str, device_type: str, measure: Callable[[], Choice]) -> str:
    device = jax.local_devices(backend=device_type)[0]
    machine = cache_folder.machine(device_type), device.device_kind, torch.get_num_threads()
    software = jax.__version__, cache_folder.source_digest(Path(__file__).parents[1])
    setting = repr((work, machine, software, has_compiler(), budget()))
    folder = cache_folder.subfolder("fastest")
    entry = folder / f"{cache_folder.digest(setting.encode())}.json"
    if text := _read(entry):
        return text
    with cache_folder.explaining_errors(folder), (folder / "timing.lock").open("w") as lock:
        # One for all programs, since two measurements at once would spoil each other.
        with announced("waiting until another program has been timed on this machine."):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if text := _read(entry):
            return text
        text = json.dumps(measure())
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as unfinished:
            unfinished.write(text)
        Path(unfinished.name).replace(entry)
        return text


def _read(entry: Path) -> str | None:
    """None if it is missing or damaged."""
    try:
        text = entry.read_text()
        winner = Choice(*json.loads(text)).winner
    except (OSError, ValueError, TypeError):
        return None
    return text if any(candidate.name == winner for candidate in CANDIDATES) else None
