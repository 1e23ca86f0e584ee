"""Loads a compiled kernel, and launches it at little cost. Importing this imports Triton."""

import re
from typing import Any

import triton

from .planner import DriverLaunch


class LoadedKernel:
    """A compiled kernel on one device, which must be the current one whenever it is used.

    `kernel[grid](...)` on Triton's source would inspect every argument on every call, and compile
    again whenever another of them happened to be 1 or a multiple of 16.
    """

    def __init__(self, compiled: Any, device: int) -> None:
        compiled[1, 1, 1]  # Indexing loads the binary.
        self.compiled, self._device = compiled, device
        self._current_stream = triton.runtime.driver.active.get_current_stream
        # Triton's launcher wants an argument for each constant too, and ignores it.
        self._constants = (0,) * len(compiled.src.constants)

    def launch(self, programs: int, *arguments: Any) -> None:
        """Enqueues on torch's current stream."""
        stream = self._current_stream(self._device)
        self.compiled[programs, 1, 1](*arguments, *self._constants, stream=stream)

    def for_driver(self, programs: int, *arguments: int | tuple[int, ...]) -> DriverLaunch:
        """Describes the same launch for native code, which makes it without Triton or the GIL."""
        parameters: list[int] = []
        for argument in arguments:
            parameters += argument if isinstance(argument, tuple) else [argument]
        # Triton appends pointers to scratch memory, which these kernels do not use.
        declared = re.findall(r"^\s*\.param ", self.compiled.asm["ptx"], re.MULTILINE)
        parameters += [0] * (len(declared) - len(parameters))
        metadata = self.compiled.metadata
        threads = metadata.num_warps * metadata.warp_size
        return DriverLaunch(self.compiled.function, programs, threads, metadata.shared, parameters)
