"""Captures a program's kernels as CUDA graphs, which the handler replays with no Python.

A graph has its arrays' addresses built in. In a loop XLA gives a few sets of addresses in turn, and
each gets a graph. If they go on changing, a graph copies the arrays that move through buffers of
its own.
"""

import os
import threading
import weakref
from collections.abc import Callable, Sequence

import torch

from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, is_literal
from jaxtorch_prim.kernels.copy import dense_copies
from jaxtorch_prim.passes.counters import counters
from jaxtorch_prim.passes.host_keys import draws_on_host
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.runtime import capturing
from jaxtorch_prim.runtime.handler import native
from jaxtorch_prim.runtime.plan import Plan

# Returns what has changed since the trace, or None.
Change = Callable[[], str | None]

SWITCH = "JAXTORCH_PRIM_CUDA_GRAPHS"

_MOST_WITHOUT_COPIES = 4
_MOST_GRAPHS = 8
_MOST_BYTES_COPIED = 64 << 20

# Why a capture failed, for `explain`.
_failures: weakref.WeakKeyDictionary[Graph, str] = weakref.WeakKeyDictionary()


def describe(program: Program, plan: Plan) -> str:
    if why := obstacle(program, plan):
        return f"CUDA graph: none, because {why}."
    constants = plan.graph.constants.values() if plan.graph else ()
    if program.origin.versions.tensors or not all(map(is_literal, constants)):
        return "CUDA graph: replayed without the GIL, once Python has checked the weights."
    return "CUDA graph: replayed without the GIL."


def obstacle(program: Program, plan: Plan) -> str | None:
    """Returns why the program is not to be captured, or None."""
    graph = plan.graph
    if os.environ.get(SWITCH) != "1":
        return f"{SWITCH}=1 is not set"
    if graph is None or not plan.runs_only_aten:
        return "it may run Python code of the user's"
    if graph.is_varying:
        return "its sizes depend on values"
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


class Weights:
    """Notices that a tensor whose address a program's graphs have built in has moved.

    Code that offloads a weight does so with `untyped_storage().resize_`, which keeps the storage
    and its version counter. The program's Python follows the move, so it only needs new graphs.
    """

    def __init__(self, key: str, graph: Graph) -> None:
        self.key = key
        self.tensors = [tensor for tensor in graph.constants.values() if not is_literal(tensor)]
        # How many times the graphs have been dropped.
        self.moves = 0
        self._addresses = self._read()

    def _read(self) -> list[int]:
        return [*map(torch.Tensor.data_ptr, self.tensors)]

    def have_moved(self) -> bool:
        return self._read() != self._addresses

    def drop_stale_graphs(self) -> None:
        addresses = self._read()
        if addresses != self._addresses:
            # In this order, since another thread may replay as soon as the addresses match.
            native.drop_captures(self.key)
            self._addresses = addresses
            self.moves += 1

    def checked_after(self, change: Change | None) -> Change | None:
        """Returns the handler's check before a replay, which gives None if it may go ahead."""
        if not self.tensors:
            return change

        def change_or_move() -> str | None:
            found = change() if change else None
            return "a weight has moved" if found is None and self.have_moved() else found

        return change_or_move


class Capturer:
    """Runs the calls on one device that no graph fits, and captures some of them.

    It takes the operands and then every result's buffer. So does `run`, which fills those.
    """

    def __init__(
        self, weights: Weights, plan: Plan, run: Callable[..., Tensors], count: int
    ) -> None:
        """`count` is the number of operands."""
        assert plan.graph is not None
        self._weights, self._graph, self._run, self._count = weights, plan.graph, run, count
        self._updated = {count + result for result in plan.placement.aliases.values()}
        # Such an operand is read through its result's buffer.
        self._untouched = set(plan.placement.aliases)
        self._first_addresses: list[int] | None = None
        self._moving: set[int] = set()
        self._xla_stream: int | None = None
        self._weight_moves = weights.moves
        self._graphs: list[torch.cuda.CUDAGraph] = []
        # The graphs' own copies of the arrays that move.
        self._own_arrays: list[torch.Tensor] = []
        self._lock = threading.Lock()
        weakref.finalize(self, capturing.retire, self._graphs).atexit = False

    def __call__(self, *arrays: torch.Tensor) -> Tensors:
        # If another thread is at work here, a later call can try again.
        if self._graph in _failures or not self._lock.acquire(blocking=False):
            self._weights.drop_stale_graphs()
            return self._run(*arrays)
        try:
            self._start_again_if_weights_moved()
            if self._is_worth_capturing(arrays):
                self._run_and_capture(arrays)
            else:
                self._run(*arrays)
        finally:
            self._lock.release()
        return arrays[self._count :]

    def _start_again_if_weights_moved(self) -> None:
        self._weights.drop_stale_graphs()
        if self._weight_moves != self._weights.moves:
            self._weight_moves = self._weights.moves
            # Again, for a graph that this device added while another's call saw the move.
            native.drop_captures(self._weights.key)
            capturing.retire(self._graphs)
            self._graphs.clear()
            self._own_arrays.clear()
            self._first_addresses = None

    def _is_worth_capturing(self, arrays: Tensors) -> bool:
        """Not for a first call, which may be the only one. Notes which arrays have moved since."""
        stream, addresses = torch.cuda.current_stream().cuda_stream, self._addresses(arrays)
        if self._first_addresses is None:
            self._first_addresses, self._xla_stream = addresses, stream
            return False
        pairs = enumerate(zip(addresses, self._first_addresses, strict=True))
        self._moving.update(i for i, (now, first) in pairs if now != first)
        return stream == self._xla_stream and len(self._graphs) < _MOST_GRAPHS

    def _run_and_capture(self, arrays: Tensors) -> None:
        copied = self._worth_copying(arrays)
        read = [i for i in copied if i < self._count or i in self._updated]
        written = [i for i in copied if i >= self._count]
        own = [torch.empty_like(t) if i in copied else t for i, t in enumerate(arrays)]
        # This run gives the call's results, and sets up the libraries for this thread and memory.
        for i in read:
            own[i].copy_(arrays[i])
        self._run(*own)
        for i in written:
            arrays[i].copy_(own[i])
        try:
            graph = capturing.capture(lambda: self._run(*own))
        except Exception as error:
            summary = str(error).strip().partition("\n")[0]
            _failures[self._graph] = f"its capture failed ({summary})"
            return
        if graph is None:
            return
        self._graphs.append(graph)
        self._own_arrays += (own[i] for i in copied)
        required = [0 if i in copied else address for i, address in enumerate(self._addresses(own))]
        theirs, ours, sizes = _places(own, read)
        before = dense_copies(theirs, ours, sizes)
        theirs, ours, sizes = _places(own, written)
        after = dense_copies(ours, theirs, sizes)
        where = torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream
        executable = graph.raw_cuda_graph_exec()
        native.add_capture(self._weights.key, executable, *where, required, before, after)

    def _addresses(self, arrays: Sequence[torch.Tensor]) -> list[int]:
        return [
            tensor.data_ptr() if tensor.numel() and i not in self._untouched else 0
            for i, tensor in enumerate(arrays)
        ]

    def _worth_copying(self, arrays: Tensors) -> list[int]:
        is_cheap = sum(arrays[i].nbytes for i in self._moving) <= _MOST_BYTES_COPIED
        is_time = len(self._graphs) >= _MOST_WITHOUT_COPIES
        return sorted(self._moving) if is_cheap and is_time else []


def _places(own: Tensors, positions: list[int]) -> tuple[list[int], list[int], list[int]]:
    """Returns the handler's placeholders for these arrays, their copies' addresses, and sizes."""
    return (
        [-1 - i for i in positions],
        [own[i].data_ptr() for i in positions],
        [own[i].nbytes for i in positions],
    )
