"""Runs Python on the CUDA stand-in: `python tests/stand_in/run.py [--devices N] -m pytest ...`.

The stand-in takes the place of NVIDIA's driver, runtime, cuBLAS, cuDNN and NVML. `driver/` has the
entry points that must answer something. All others are generated here, and only report success.
If a new torch or JAX reads garbage from one, give it a body in `driver/`.
"""

import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = sorted((HERE / "driver").iterdir())
CORE = "libstand_in.so"
# Each call of one of these counts as one kernel.
LAUNCHES = re.compile(
    r"cublas(?!Lt).*([gG]em[mv]|[dD]ot|trsm|getr[fs])"
    r"|cudnn(BackendExecute|CTCLoss(_v8)?$|(BatchNormalization|RNN|SpatialTf\w+)(For|Back)ward)"
)
NVML_NOT_SUPPORTED = 3


def find(package, pattern):
    spec = importlib.util.find_spec(package)
    for folder in spec.submodule_search_locations if spec else ():
        if found := sorted(Path(folder).glob(pattern)):
            return found[0]
    sys.exit(f"The stand-in needs {package}/{pattern}. `make test-cuda` installs it.")


def functions_in(library):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return set(re.findall(r" T (\w+)", listing))


def entry_points():
    """Returns the functions of each library. No wheel has the driver or NVML to read them from."""
    in_wheels = "libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcudnn.so.9"
    header = find("nvidia", "cu13/include/cuda.h").read_text()
    callers = find("torch", "lib/libc10_cuda.so"), find("jax_plugins", "xla_cuda13/*.so")
    nvml = (re.findall(rb"nvml[A-Z]\w+(?=\0)", caller.read_bytes()) for caller in callers)
    return {
        "libcuda.so.1": set(re.findall(r"\bcu[A-Z]\w+", header)),
        "libnvidia-ml.so.1": {name.decode() for names in nvml for name in names},
        **{name: functions_in(find("nvidia", f"*/lib/{name}")) for name in in_wheels},
    }


def generated(name):
    if LAUNCHES.match(name):
        return f'int {name}() {{ return stand_in_library_launch("{name}"); }}'
    return f"int {name}() {{ return {NVML_NOT_SUPPORTED if name.startswith('nvml') else 0}; }}"


def build(folder):
    def link(name, *arguments, source=None):
        command = [os.environ.get("CXX", "g++"), "-shared", "-fPIC", "-o", folder / name]
        command += [f"-Wl,-soname,{name},-rpath,$ORIGIN,--no-as-needed", *arguments]
        subprocess.run(command, input=source, text=True, check=True)

    headers = (f"-I{find('nvidia', f'{wheel}/include')}" for wheel in ("cu13", "cudnn"))
    link(CORE, "-std=c++17", "-O1", "-Wall", *headers, *(s for s in SOURCES if s.suffix == ".cc"))
    written = functions_in(folder / CORE)
    for name, functions in entry_points().items():
        lines = ["int stand_in_library_launch();", *map(generated, sorted(functions - written))]
        # Torch asks for symbols whose version is the name of their library, but for the driver's.
        versions = [] if name.endswith(".1") else ["-Wl,--default-symver"]
        link(name, *versions, folder / CORE, "-xc", "-", source="\n".join(lines))


def built():
    """Returns the folder of the libraries, which are built once for these sources and wheels."""
    installed = sorted(path.name for path in find("nvidia", "..").glob("*.dist-info"))
    inputs = [repr(installed).encode(), *(p.read_bytes() for p in [Path(__file__), *SOURCES])]
    folder = HERE.parents[1] / "build/stand_in" / hashlib.sha256(b"".join(inputs)).hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        build(unfinished)
        unfinished.rename(folder)
    return folder


def environment(folder, devices):
    paths = [HERE / "site", HERE.parents[1], os.environ.get("PYTHONPATH")]
    return os.environ | {
        # By name, which has no spaces. Preloaded, since torch and JAX would find the wheels' own.
        "LD_PRELOAD": " ".join([CORE, *(path.name for path in sorted(folder.glob("*.so.*")))]),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        # The check starts CUPTI, which is the real one and crashes without a driver.
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "STAND_IN_DEVICES": devices,
        # The autotuner compares kernels' values, and XLA builds its CUDA graphs node by node.
        "XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer=",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


if __name__ == "__main__":
    arguments, devices = sys.argv[1:], "1"
    if arguments[:1] == ["--devices"]:
        _, devices, *arguments = arguments
    os.execve(sys.executable, [sys.executable, *arguments], environment(built(), devices))
