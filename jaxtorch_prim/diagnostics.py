"""What `python -m jaxtorch_prim` prints: versions, devices, library clashes and a self-check."""

import collections
import functools
import importlib.metadata
import os
import platform
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxtorch_prim
from jaxtorch_prim import make_primitive, make_torch_function, to_jax, to_torch
from jaxtorch_prim._compat.versions import release
from jaxtorch_prim.kernels.toolchain import find_problem

_SETTINGS = (
    "JAX_PLATFORMS",
    "CUDA_VISIBLE_DEVICES",
    "LD_LIBRARY_PATH",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "PJRT_GPU_ENABLE_ASYNC_DISPATCH",
)
_MEMORY_MAP = Path("/proc/self/maps")
_CUDA_LIBRARY = re.compile(
    r"/\S*/(lib(?:cudart|cublas|cudnn|cufft|cusolver|cusparse|cupti|nccl|nvrtc|nvJitLink)\w*"
    r"\.so\.\d+)\S*"
)


def report() -> bool:
    """Prints the report. True if the self-check passed."""
    _section("Versions", _versions)
    _section("Devices", _devices)
    _section("Settings", lambda: (f"{n}={os.environ[n]}" for n in _SETTINGS if n in os.environ))
    print("Self-check")
    passed = [_run_check(name, check) for name, check in CHECKS.items()]
    # Last, since both frameworks load most of their libraries on first use.
    _section("Clashing CUDA libraries", _clashes)
    print("All checks passed." if all(passed) else f"{passed.count(False)} of the checks failed.")
    return all(passed)


def _section(title: str, lines: Callable[[], Iterable[str]]) -> None:
    print(title)
    is_empty = True
    try:
        for line in lines():
            is_empty = False
            print(f"  {line}", flush=True)
    except Exception as error:
        # A broken installation is what this report is for.
        print(f"  {type(error).__name__}: {error}")
    else:
        if is_empty:
            print("  none")


@functools.cache
def _installed() -> dict[str, str]:
    names = ((found.name, found.version) for found in importlib.metadata.distributions())
    # The first on the path wins, as it does for imports.
    return {_canonical(name): version for name, version in reversed(list(names)) if name}


def _canonical(name: str) -> str:
    return name.lower().replace("_", "-")


def _versions() -> Iterator[str]:
    yield f"jaxtorch_prim {jaxtorch_prim.__version__} ({Path(jaxtorch_prim.__file__).parent})"
    yield f"python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield f"jax {jax.__version__}"
    yield f"torch {torch.__version__} (CUDA {torch.version.cuda or 'not built in'})"
    for name, version in sorted(_installed().items()):
        if re.match(r"(jaxlib|numpy|triton)$|jax-cuda|nvidia-(cudnn|cublas|nccl)", name):
            yield f"{name} {version}"


def _devices() -> Iterator[str]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    names = (f"cuda:{index} ({torch.cuda.get_device_name(index)})" for index in gpus)
    yield f"torch: {', '.join(['cpu', *names])}"
    yield f"jax: {', '.join(f'{d} ({d.device_kind})' for d in jax.local_devices())}"
    if jax.default_backend() != "gpu":
        if gpus:
            yield "Only torch sees a GPU, so calls run on the CPU. Install JAX with CUDA support."
    elif not gpus:
        yield "Only JAX sees a GPU. Install a CUDA build of torch, or set JAX_PLATFORMS=cpu."
    else:
        yield f"layout kernels: {find_problem() or 'Triton'}"


def _clashes() -> Iterator[str]:
    installed = _installed()
    users = [name for name in installed if re.fullmatch(r"torch|jax-cuda\d+-plugin", name)]
    requirements = {name: importlib.metadata.requires(name) or [] for name in users}
    yield from package_clashes(installed, requirements)
    # macOS has no such file, and no CUDA.
    if _MEMORY_MAP.exists():
        yield from loaded_clashes(_MEMORY_MAP.read_text(errors="replace"))


def package_clashes(
    installed: Mapping[str, str], requirements: Mapping[str, Iterable[str]]
) -> Iterator[str]:
    """NVIDIA wheels that overwrite each other, or are older than a framework asks for."""
    builds = collections.defaultdict(list)
    for name, version in sorted(installed.items()):
        # These keep one file name across CUDA versions. The other libraries can live side by side.
        if match := re.fullmatch(r"nvidia-(cudnn|nccl|nvshmem|cusparselt)-cu\d+", name):
            builds[match[1]].append(f"{name} {version}")
    for found in builds.values():
        if len(found) > 1:
            yield (
                f"{' and '.join(found)} install the same files. Use builds of JAX and torch for "
                "the same major version of CUDA, in a fresh environment."
            )
    for user, needs in requirements.items():
        for need in needs:
            match = re.match(r"(nvidia[\w-]+)[^;]*?[>=]=\s*(\d+(?:\.\d+)*)", need)
            present = match and installed.get(_canonical(match[1]))
            if match and present and release(present) < release(match[2]):
                yield (
                    f"{user} needs {match[1]} {match[2]}, but {present} is installed. Choose "
                    "versions of JAX and torch that agree on it."
                )


def loaded_clashes(memory_map: str) -> Iterator[str]:
    """Libraries of which this process has loaded two copies with the same major version."""
    paths = collections.defaultdict(set)
    for match in _CUDA_LIBRARY.finditer(memory_map):
        paths[match[1]].add(match[0])
    for name, found in sorted(paths.items()):
        if len(found) > 1:
            yield (
                f"{name} is loaded from {' and '.join(sorted(found))}. Take the system's CUDA out "
                "of LD_LIBRARY_PATH."
            )


def _run_check(name: str, check: Callable[[], None]) -> bool:
    try:
        check()
    except Exception as error:
        print(f"  FAILED  {name}")
        print(textwrap.indent(f"{type(error).__name__}: {error}".strip(), " " * 10), flush=True)
        return False
    print(f"  ok      {name}", flush=True)
    return True


def _device() -> str:
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def _require_close(actual: Any, expected: torch.Tensor, tolerance: float = 1e-4) -> None:
    np.testing.assert_allclose(actual, expected.numpy(force=True), tolerance, tolerance)


def _check_module(backend: str) -> None:
    module = torch.nn.Linear(4, 3).to(_device())
    x = torch.randn(5, 4, device=_device())
    f, array = make_primitive(module, backend=backend), jnp.array(x.numpy(force=True))
    _require_close(jax.jit(jax.vmap(f))(array), module(x))
    gradients = jax.jit(jax.grad(lambda p: (f.apply(p, array) ** 2).sum()))(f.params())
    module(x).square().sum().backward()
    for name, parameter in module.named_parameters():
        assert parameter.grad is not None
        _require_close(gradients[name], parameter.grad)


def _check_layout() -> None:
    values = np.arange(64 * 96, dtype=np.float32).reshape(64, 96)
    transposed = make_primitive(lambda x: (x + 1).mT)(jnp.array(values))
    np.testing.assert_array_equal(transposed, values.T + 1)


def _check_errors() -> None:
    def fails(x: torch.Tensor) -> torch.Tensor:
        raise LookupError("raised on purpose")

    f = make_primitive(fails, backend="eager", out_shapes=lambda x: x)
    try:
        jax.jit(f)(jnp.ones(2)).block_until_ready()
    except Exception as error:
        if "LookupError: raised on purpose" not in str(error):
            raise
    else:
        raise AssertionError("An error in the torch code was lost.")


def _check_exchange() -> None:
    x = torch.randn(64, device=_device(), requires_grad=True)
    _require_close(to_torch(to_jax(x)).numpy(force=True), x, tolerance=0)
    (gradient,) = torch.autograd.grad(make_torch_function(jnp.sin)(x).sum(), x)
    _require_close(gradient.numpy(force=True), x.cos())


def _check_convolutions() -> None:
    """cuDNN is where two builds of the CUDA libraries most often meet."""
    images, filters = torch.randn(2, 8, 9, 9), torch.randn(8, 8, 3, 3) / 8
    expected = torch.conv2d(images, filters)
    arrays = jnp.array(images.numpy()), jnp.array(filters.numpy())
    # On a GPU both frameworks convolve in TF32 by default.
    _require_close(jax.lax.conv(*arrays, (1, 1), "VALID"), expected, tolerance=2e-2)
    _require_close(make_primitive(torch.conv2d)(*arrays), expected, tolerance=2e-2)


CHECKS: dict[str, Callable[[], None]] = {
    "jit, vmap and grad on the graph backend": functools.partial(_check_module, "graph"),
    "jit, vmap and grad on the eager backend": functools.partial(_check_module, "eager"),
    "a result that is not contiguous": _check_layout,
    "an error in torch code reaches the caller": _check_errors,
    "to_torch, to_jax and make_torch_function": _check_exchange,
    "a convolution in each framework": _check_convolutions,
}
