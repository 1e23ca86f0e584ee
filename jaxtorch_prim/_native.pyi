"""The extension built from cuda/."""

from collections.abc import Callable, Mapping, Sequence

import torch

cpu_instantiate: object
cpu_execute: object
cuda_execute: object

def use_exchange_api(capsule: object, /) -> None:
    """Gives the handler torch's DLPack C exchange API."""

def use_revoke(revoke: Callable[[torch.Tensor], None], /) -> None:
    """Gives the handler a function to call on each operand that is still held after its call."""

def use_torch_state(
    probes: tuple[Callable[[], object], ...], clean_state: Callable[[], object], /
) -> None:
    """Where any probe returns true, the handler makes the call inside `with clean_state()`."""

def use_cuda_shim(get_stream: int, create_guard: int, delete_guard: int, /) -> None:
    """Gives the handler the addresses of libtorch's stream functions."""

def use_cuda_driver(
    create_event: int,
    record_event: int,
    wait_for_event: int,
    copy: int,
    launch_graph: int,
    launch_kernel: int,
    /,
) -> None:
    """Gives the handler the addresses of these functions of CUDA's driver."""

def use_thread_controls(get_torch: int, set_openmp: int, set_mkl: int, /) -> None:
    """Gives the handler the addresses of the functions for a thread's team size, or zeros."""

def use_pool(library: str, allocate: str, release: str, /) -> bool:
    """Serves this library's large allocations from a pool during CPU calls. False if it cannot."""

def trim_pool() -> None:
    """Returns the pool's unused pages to the system."""

def pool_bytes() -> int:
    """How many of the pool's bytes belong to live tensors."""

def register(
    key: str,
    runs: Mapping[int, Callable[..., Sequence[torch.Tensor]]],
    write: Callable[[Sequence[torch.Tensor], dict[int, torch.Tensor]], None],
    reuses_operands: bool = False,
    placed: tuple[int, ...] = (),
    on_one_thread: bool = False,
    needs_team: bool = False,
    is_ordered: bool = False,
    change: Callable[[], str | None] | None = None,
    /,
) -> object:
    """Returns a pin. The key resolves while any pin, or any CPU executable that calls it, lives.

    `runs` has an entry for each device index. It gets the operands, then the result buffers at the
    positions `placed`, which it fills. On CUDA, `is_ordered` puts a call in order with torch's own
    streams, and no captured graph runs unless `change()` is None.
    """

def load_compiled(
    path: str,
    on_cuda: bool,
    operands: Sequence[tuple[Sequence[int], str]],
    results: Sequence[tuple[Sequence[int], str]],
    constants: Sequence[object],
    has_checks: bool,
    /,
) -> object:
    """Loads a library that Inductor compiled, for arrays of these shapes and dtypes.

    It takes over the constants, which are handles to tensors. Raises OSError.
    """

def run_compiled(
    library: object,
    device_index: int,
    operands: Sequence[int],
    results: Sequence[int],
    call_out: Callable[[int, list[object]], Sequence[object]],
    /,
) -> bool:
    """Runs it without the GIL, on the dense arrays at these addresses. False if it failed."""

def attach_compiled(pin: object, library: object, /) -> None:
    """Has the handler run this library itself, and call the pin's `run` only if that fails."""

def guard_deleter(capsule: object, /) -> object:
    """Returns this DLPack capsule, whose deleter now does nothing once Python is exiting.

    Pinned memory becomes the CPU's, which is the only way that torch imports it.
    """

def target_count() -> int:
    """How many keys resolve."""

_Copies = tuple[list[tuple[int, int, int]], Sequence[tuple[int, int, int, int, list[int]]]]

def add_capture(
    key: str,
    graph: int,
    device: int,
    stream: int,
    addresses: list[int],
    before: _Copies,
    after: _Copies,
    /,
) -> None:
    """Has the handler launch this executable CUDA graph for the calls that it fits.

    `addresses` has the one that each operand and result must have, or 0 for any. The copies are
    those of `kernels.copy.dense_copies`, in which -1 - n stands for the n-th array's address.
    """

def drop_captures(key: str, /) -> None:
    """Has the handler forget the program's CUDA graphs, on every device."""

def pause_workers(paused: bool, /) -> None:
    """Whether long CPU calls stay on XLA's threads, as short ones do."""

def close() -> None:
    """Refuses further calls, and waits for those under way."""
