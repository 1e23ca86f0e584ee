"""Runs one seed, in a worker process."""

import faulthandler
from collections.abc import Sequence

import jax
import torch

from conformance.fuzz.programs import Program, generate, shrink
from conformance.fuzz.questions import judge
from conformance.judge import CRASHED, WRONG, Verdict

# A program that takes longer has hung. Its worker then prints where, and ends the run.
_SECONDS_TO_HANG = 300


def run(backends: Sequence[str], seed: int) -> tuple[list[Verdict], str]:
    """Returns one program's verdicts, and a report if it fails."""
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(_SECONDS_TO_HANG, exit=True)
    program = generate(seed)
    verdicts = judge(program, backends)
    fault = next((v for v in verdicts if v.outcome in (WRONG, CRASHED)), None)
    text = "" if fault is None else _shrunk_report(program, fault)
    faulthandler.cancel_dump_traceback_later()
    # Compiled programs would otherwise pile up.
    if seed % 50 == 0:
        jax.clear_caches()
    return verdicts, text


def _shrunk_report(program: Program, fault: Verdict) -> str:
    def faults(candidate: Program) -> list[Verdict]:
        return [v for v in judge(candidate, [fault.backend]) if v[:5] == fault[:5]]

    small = shrink(program, lambda candidate: bool(faults(candidate)))
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in small.rows()[0])
    return (
        f"Seed {small.seed}: {fault.check} {fault.outcome} on {fault.backend}. "
        f"{(faults(small) or [fault])[0].detail}\n"
        f"Shapes {shapes}; mapped {small.mapped()}\n{small.text}\n\n"
    )
