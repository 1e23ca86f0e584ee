"""Captures a program's kernels as CUDA graphs, which the handler replays with no Python.

A graph has its arrays' addresses built in. In a loop XLA gives a few sets of addresses in turn, and
each gets a graph. If they go on changing, a graph copies the arrays that move through buffers of
its own.
"""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch

from jaxtorch_prim._compat.torch_tensors import abandon_capture
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.draws import GLOBAL_GENERATORS
from jaxtorch_prim.ir.graph import Graph, Node, is_literal
from jaxtorch_prim.passes.counters import counters
from jaxtorch_prim.passes.host_keys import draws_on_host
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.runtime import cuda
from jaxtorch_prim.runtime.handler import native
from jaxtorch_prim.runtime.plan import Plan
from jaxtorch_prim.tracing.guard import Tensors

SWITCH = "JAXTORCH_PRIM_CUDA_GRAPHS"

_MOST_WITHOUT_COPIES = 4
_MOST_GRAPHS = 8
_MOST_BYTES_COPIED = 64 << 20

# Why a capture failed, for `explain`.
_failures: weakref.WeakKeyDictionary[Graph, str] = weakref.WeakKeyDictionary()


def describe(program: Program, plan: Plan) -> str:
    if why := obstacle(program, plan):
        return f"CUDA graph: none, because {why}."
    if program.origin.snapshot.tensors:
        return "CUDA graph: replayed without the GIL, once Python has checked the weights."
    return "CUDA graph: replayed without the GIL."


def obstacle(program: Program, plan: Plan) -> str | None:
    """Returns why the program is not to be captured, or None."""
    graph = plan.graph
    if os.environ.get(SWITCH) != "1":
        return f"{SWITCH}=1 is not set"
    if graph is None or not plan.runs_only_aten:
        return "it may run Python code of the user's"
    if not plan.can_be_captured:
        return f"backend={plan.backend!r} launches its own kernels"
    if program.origin.options.sync_default_stream:
        return "stream 0 cannot be captured"
    on_device = {counter.check for counter in counters(graph)}
    literals = {v for v, tensor in graph.constants.items() if is_literal(tensor) and not v.shape}
    for node in graph.nodes:
        on_host = {value for value in node.operands if value.device.type == "cpu"}
        is_number = on_host <= literals and torch.Tag.pointwise in getattr(node.op, "tags", ())
        if (on_host and not is_number) or (node not in on_device and _involves_host(node)):
            return f"{node.op} needs the host"
    if any(value.device.type != "cuda" for value in graph.outputs):
        return "a result is on the host"
    return _failures.get(graph)


def _involves_host(node: Node) -> bool:
    if node.is_check:
        return node.name != "_assert_async"
    is_on_host = bool(node.results) and node.results[0].device.type == "cpu"
    return is_on_host or draws_on_host(node) or node.overload in table.LINEAR_ALGEBRA


class Capturer:
    """Runs the calls on one device that no graph fits, and captures some of them.

    It takes the operands and then every result's buffer. So does `run`, which fills those.
    """

    def __init__(self, key: str, plan: Plan, run: Callable[..., Tensors], count: int) -> None:
        """`count` is the number of operands."""
        assert plan.graph is not None
        self._key, self._graph, self._run, self._count = key, plan.graph, run, count
        self._updated = {count + result for result in plan.placement.aliases.values()}
        # Such an operand is read through its result's buffer.
        self._untouched = set(plan.placement.aliases)
        self._first_addresses: list[int] | None = None
        self._moving: set[int] = set()
        self._xla_stream: int | None = None
        # All are destroyed together, since they share a pool and cuBLAS's workspace for a stream.
        self._kept: list[tuple[torch.cuda.CUDAGraph, Tensors]] = []
        self._pool = torch.cuda.graph_pool_handle()
        self._own_stream: torch.cuda.Stream | None = None

    def __call__(self, *arrays: torch.Tensor) -> Tensors:
        is_wanted = len(self._kept) < _MOST_GRAPHS and self._graph not in _failures
        # The lock also allows one capture at a time. A later call can try again.
        if not (is_wanted and GLOBAL_GENERATORS.acquire(blocking=False)):
            return self._run(*arrays)
        try:
            self._run_and_capture(arrays)
        finally:
            GLOBAL_GENERATORS.release()
        return arrays[self._count :]

    def _run_and_capture(self, arrays: Tensors) -> None:
        stream, addresses = torch.cuda.current_stream().cuda_stream, self._addresses(arrays)
        # A program that is called only once is not worth capturing.
        if self._first_addresses is None or stream != self._xla_stream:
            if self._first_addresses is None:
                self._first_addresses, self._xla_stream = addresses, stream
            self._run(*arrays)
            return
        pairs = enumerate(zip(addresses, self._first_addresses, strict=True))
        self._moving.update(i for i, (now, first) in pairs if now != first)
        copied = self._worth_copying(arrays)
        read = {i for i in copied if i < self._count or i in self._updated}
        written = {i for i in copied if i >= self._count}
        own = [torch.empty_like(t) if i in copied else t for i, t in enumerate(arrays)]
        # This run gives the call's results, and sets up the libraries for this thread and memory.
        for i in read:
            own[i].copy_(arrays[i])
        self._run(*own)
        for i in written:
            arrays[i].copy_(own[i])
        graph = torch.cuda.CUDAGraph()
        try:
            with self._capturing(graph):
                self._run(*own)
        except Exception as error:
            summary = str(error).strip().partition("\n")[0]
            _failures[self._graph] = f"its capture failed ({summary})"
            self._kept.append((graph, ()))
            return
        self._kept.append((graph, [own[i] for i in copied]))
        places = [
            (address, own[i].nbytes * (i in read), own[i].nbytes * (i in written))
            for i, address in enumerate(self._addresses(own))
        ]
        device = torch.cuda.current_device()
        native.add_capture(self._key, graph.raw_cuda_graph_exec(), device, stream, places)

    def _addresses(self, arrays: Sequence[torch.Tensor]) -> list[int]:
        return [
            tensor.data_ptr() if tensor.numel() and i not in self._untouched else 0
            for i, tensor in enumerate(arrays)
        ]

    def _worth_copying(self, arrays: Tensors) -> set[int]:
        is_cheap = sum(arrays[i].nbytes for i in self._moving) <= _MOST_BYTES_COPIED
        return set(self._moving) if is_cheap and len(self._kept) >= _MOST_WITHOUT_COPIES else set()

    @contextlib.contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """`torch.cuda.graph` would wait for the device, and let other threads break the capture."""
        device = torch.cuda.current_device()
        # Other threads enqueue on XLA's stream and on torch's pooled ones. On a new stream, cuBLAS
        # also gets a workspace from these graphs' pool, which nothing else can be given.
        self._own_stream = self._own_stream or cuda.new_stream(device)
        generator = torch.cuda.default_generators[device]
        state = generator.graphsafe_get_state()
        with torch.cuda.stream(self._own_stream):
            # A capture takes over the generator's state, and other threads could then not draw.
            generator.graphsafe_set_state(generator.clone_state())
            try:
                try:
                    graph.capture_begin(self._pool, capture_error_mode="thread_local")
                finally:
                    generator.graphsafe_set_state(state)
                yield
            finally:
                try:
                    graph.capture_end()
                except RuntimeError:
                    abandon_capture(device, self._pool)
                    raise
