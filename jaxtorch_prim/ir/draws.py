"""Random operators as pure functions of a JAX key.

The numbers of a call's n-th draw depend on the key and n alone. So eager and graph runs agree, a
backward pass sees its forward pass's numbers, and unused draws can go.

A draw takes the first of three ways that covers it: a Triton kernel (`device_draws`), a sampler
(`samplers`), or torch's own kernel with a generator that is seeded for it. The first two take a
batch of keys at once.
"""

import contextlib
import dataclasses
import hashlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir import device_draws, samplers
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import leaves, map_leaves

# Held while torch's global generators are in a state that the user did not put them in.
GLOBAL_GENERATORS = threading.RLock()


def finish_queued_work(device: torch.device) -> None:
    """Waits for the current stream. Call it before taking the lock around code that may wait.

    The stream may hold a collective, which ends only when another GPU's thread has joined it, and
    that thread may need the lock first. After this wait the stream holds only the caller's own
    kernels, which depend on no other thread.
    """
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.current_stream(device).synchronize()


@contextlib.contextmanager
def borrowed_generators(device: torch.device) -> Iterator[None]:
    """Puts torch's global generators back as they were, afterwards."""
    if device.type == "cuda" and torch.cuda.is_available():
        # Until then torch only queues a seed, which would outlast the call.
        torch.cuda.init()
    devices = [device] if device.type == "cuda" and torch.cuda.is_initialized() else []
    with GLOBAL_GENERATORS, torch.random.fork_rng(devices, device_type="cuda"):
        yield


def global_generator(device: torch.device) -> torch.Generator:
    """Returns the generator that a draw on this device uses if it is given none."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


def draw_device(args: Any, kwargs: dict[str, Any]) -> torch.device:
    devices = (tensor.device for tensor in leaves(args, torch.Tensor))
    return torch.device(kwargs.get("device") or next(devices, "cpu"))


@dataclasses.dataclass(frozen=True)
class Draw:
    """A random operator that takes a key before its own arguments."""

    op: OpOverload
    number: int

    def on_device(self, key: Any, *args: Any, **kwargs: Any) -> Callable[..., Any] | None:
        """Returns a function for calls like this one that leaves the key on its GPU, if any can.

        The arguments are tensors or Values. See `device_draws.prepare`.
        """
        return device_draws.prepare(self.op, self.number, key, args, kwargs)

    def is_on_device(self, key: Any, *args: Any, **kwargs: Any) -> bool:
        return self.on_device(key, *args, **kwargs) is not None

    def __call__(self, key: torch.Tensor | None, *args: Any, **kwargs: Any) -> Any:
        if self.op in table.ATTENTION:
            # Its kernels draw by position, and need the strides that they were given.
            return self._seeded(key, args, kwargs)
        result = None if key is None else self.for_each_key(key, args, kwargs)
        if result is None:
            result = self._on_dense_copies(key, args, kwargs)
        if self.op in table.DRAWS_IN_SAME_LAYOUT:
            return _laid_out_like(result, args[0], kwargs.get("memory_format"))
        return result

    @property
    def may_replace_kernel(self) -> bool:
        """False if torch's own kernel makes every such draw, one key at a time."""
        return samplers.covers(self.op)

    def for_each_key(self, keys: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        """Draws for keys whose leading axes each tensor has. None if only torch's kernel can."""
        if draw := self.on_device(keys, *args, **kwargs):
            # The code may name another GPU than the key's.
            keys = keys.to(draw_device(args, kwargs))
            with torch.cuda.device_of(keys):
                return draw(keys, *args, **kwargs)
        return samplers.sample(self.op, self.number, keys, args, kwargs)

    def _on_dense_copies(self, key: torch.Tensor | None, args: Any, kwargs: dict[str, Any]) -> Any:
        """Torch's kernels fill memory in its own order, and the numbers must not depend on that."""
        dense_args, dense_kwargs = map_leaves(torch.Tensor.contiguous, (args, kwargs), torch.Tensor)
        result = self._seeded(key, dense_args, dense_kwargs)
        written = operator(self.op).written
        originals = {}
        for tensor, dense in zip(
            written(args, kwargs), written(dense_args, dense_kwargs), strict=True
        ):
            if dense is not tensor:
                originals[id(dense)] = tensor.copy_(dense)
        return map_leaves(lambda tensor: originals.get(id(tensor), tensor), result, torch.Tensor)

    def _seeded(self, key: torch.Tensor | None, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs torch's kernel. Reading a key on a GPU waits for it, so no lock is held yet."""
        words = None if key is None else key.tolist()
        # Hashed, since the CPU generator reads only 32 bits of a seed.
        digest = hashlib.blake2b(repr((words, self.number)).encode(), digest_size=8).digest()
        seed = int.from_bytes(digest) >> 1
        device = draw_device(args, kwargs)
        if (overload := operator(self.op).with_generator) is not None:
            generator = torch.Generator(device).manual_seed(seed)
            return overload(*args, **kwargs | {"generator": generator})
        if self.op in table.GPU_ATTENTION:
            # It draws from this generator alone. Borrowing all would cost more than its launch.
            generator = global_generator(device)
            with GLOBAL_GENERATORS:
                state = generator.get_state()
                try:
                    generator.manual_seed(seed)
                    return self.op(*args, **kwargs)
                finally:
                    generator.set_state(state)
        with borrowed_generators(device):
            global_generator(device).manual_seed(seed)
            return self.op(*args, **kwargs)

    def __str__(self) -> str:
        return f"draw[{self.number}, {self.op}]"


def _laid_out_like(result: Any, source: torch.Tensor, layout: torch.memory_format | None) -> Any:
    """Gives a draw's results the strides that torch's would have, so that the same views work."""
    if source.is_nested or source.layout != torch.strided:
        return result
    if layout is None and source.is_contiguous():
        return result

    def relaid(tensor: torch.Tensor) -> torch.Tensor:
        like = torch.empty_like(
            source, dtype=tensor.dtype, device=tensor.device, memory_format=layout
        )
        return tensor if like.stride() == tensor.stride() else like.copy_(tensor)

    return map_leaves(relaid, result, torch.Tensor)


@dataclasses.dataclass(frozen=True)
class SeededDraw:
    """A random CPU operator in code that has called `torch.manual_seed` itself.

    It takes the generator's state before its own arguments, and advances it in place.
    """

    op: OpOverload

    def __call__(self, state: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        overload = operator(self.op).with_generator
        assert overload is not None
        generator = torch.Generator().set_state(state.clone())
        result = overload(*args, **kwargs | {"generator": generator})
        state.copy_(generator.get_state())
        return result

    def __str__(self) -> str:
        return f"seeded_draw[{self.op}]"
