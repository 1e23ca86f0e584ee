"""Chooses how a program runs on one type of device."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from jaxtorch_prim.backends import eager, graph
from jaxtorch_prim.backends.inductor.compiler import CompilationFailed
from jaxtorch_prim.backends.inductor.executable import executable_for
from jaxtorch_prim.backends.inductor.layouts import placement_of
from jaxtorch_prim.backends.placement import Placement, placed
from jaxtorch_prim.backends.workload import is_small
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.programs.call import cannot_trace
from jaxtorch_prim.programs.errors import Unbatchable
from jaxtorch_prim.programs.graphs.graph import Graph
from jaxtorch_prim.programs.program import Program, Tensors
from jaxtorch_prim.programs.vmap import Vmap

Build = Callable[[torch.device], Callable[..., Tensors]]


class Plan(NamedTuple):
    backend: str
    reason: str
    graph: Graph | None
    build: Build
    placement: Placement = Placement()
    # Compiled code that the handler can run in place of `build`'s function, with no GIL.
    native: object | None = None

    @property
    def runs_only_aten(self) -> bool:
        """Whether none of the user's code runs, which might keep a tensor or read its own."""
        return self.graph is not None and not any(node.is_foreign for node in self.graph.nodes)

    @property
    def is_small(self) -> bool:
        return self.graph is not None and is_small(self.graph)

    @property
    def may_read_torch_memory(self) -> bool:
        """Whether it can read tensors other than its operands."""
        return not self.runs_only_aten or bool(self.graph and self.graph.constants)


def choose(program: Program, device_type: str, *, for_one_row: bool = False) -> Plan:
    options = program.source.options
    if options.has_side_effect:
        return _eager(program, "has_side_effect=True")
    if options.backend == "eager":
        return _eager(program, "backend='eager' was asked for")
    if device_type == "cuda" and not torch.cuda.is_available():
        return _eager(program, "torch has no CUDA device to trace for")
    try:
        traced = program.graph(device_type)
    except Unbatchable:
        assert isinstance(program, Vmap)
        return _looped(program, choose(program.parent, device_type, for_one_row=True))
    except TracingError as reason:
        if options.needs_graph:
            raise cannot_trace(program, reason) from reason.__cause__
        return _eager(program, f"the code does not trace: {reason}")
    if options.backend == "inductor":
        return _inductor(program, traced, device_type, for_one_row)
    why = f"backend={options.backend!r} was asked for" if options.needs_graph else "the code traces"
    runnable, placement = placed(traced, None if for_one_row else device_type)
    return Plan("graph", why, traced, functools.partial(graph.build, runnable), placement)


def _inductor(program: Program, traced: Graph, device_type: str, for_one_row: bool) -> Plan:
    uncompiled = functools.partial(graph.build, traced)
    placement = Placement() if for_one_row else placement_of(traced, program.cache_inputs)
    try:
        executable = executable_for(traced, placement, device_type, program.label)
    except CompilationFailed as failure:
        why = f"Inductor could not compile it: {failure}"
        warnings.warn(f"'{program.label}' runs on the graph backend. {why}", stacklevel=1)
        return Plan("graph", why, traced, uncompiled)
    source, native = program.source, None
    if operators := executable.python_operators:
        how = f"the compiled code runs from Python, which it needs for {operators}"
    elif source.watch.tensors:
        how = "it runs without the GIL, once Python has checked that no weight has changed"
    elif device_type == "cuda" and (traced.constants or source.options.sync_default_stream):
        how = "it runs without the GIL, once Python has ordered it against torch's streams"
    else:
        how, native = "it runs from the handler, without the GIL", executable.library
    build = functools.partial(executable.build, uncompiled)
    why = f"backend='inductor' was asked for; {how}"
    return Plan("inductor", why, traced, build, placement, native)


def _eager(program: Program, reason: str) -> Plan:
    return Plan("eager", reason, None, functools.partial(eager.build, program))


def _looped(program: Vmap, inner: Plan) -> Plan:
    def build(device: torch.device) -> Callable[..., Tensors]:
        run_row = inner.build(device)
        return lambda *operands: program.loop(run_row, operands, device)

    return inner._replace(build=build, native=None)
