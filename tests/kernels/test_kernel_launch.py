"""Runs Triton's real launcher against a fake CUDA driver, which records what it is given."""

import os
import subprocess
from pathlib import Path

from support import run_python

PROGRAM = """
    import ctypes, os, re, struct, sys
    from ctypes import POINTER, c_int32, c_int64, c_uint, c_void_p

    fake = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)

    import jax, torch, triton
    from triton.backends.nvidia.driver import CudaDriver
    from jaxtorch_prim.kernels import launcher, noise, planner

    # Triton's modules name more driver functions than a launch calls.
    sys.setdlopenflags(os.RTLD_LAZY)
    STREAM = 0x5000
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: STREAM
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)

    received = []

    @ctypes.CFUNCTYPE(None, c_uint, c_void_p, POINTER(c_void_p))
    def on_launch(programs, stream, parameters):
        # Read as the device would, with the widths that the compiled kernel declares.
        declared = re.findall(r"^\\s*\\.param \\.[busf](\\d+)", compiled.asm["ptx"], re.MULTILINE)
        types = [c_int64 if width == "64" else c_int32 for width in declared]
        received[:] = programs, stream, *(
            kind.from_address(parameters[i]).value for i, kind in enumerate(types)
        )

    c_void_p.in_dll(fake, "on_launch").value = ctypes.cast(on_launch, c_void_p).value

    requests = [
        ((1000,), (3,), 4, 0, 0, False),
        ((3, 2**16, 2**16), (2**32, 1, 2**16), 2, 0, 0, False),
        *(((4 * n,), (1,), 4, 0, 0, False) for n in range(1, 6)),
    ]
    sources = [2**46 + 4096 * i for i in range(len(requests))]
    destinations = [2**45 + 4096 * i for i in range(len(requests))]
    for launch in planner.plan(tuple(requests)).launches:
        kernel = launcher.load(launch, 0)
        compiled = kernel.compiled
        kernel.launch(launch.programs, *launch.arguments(sources, destinations))
        arguments = jax.tree.leaves(launch.arguments(sources, destinations))
        # Triton appends two scratch pointers.
        assert received == [launch.programs, STREAM, *arguments, 0, 0], received
        native = kernel.for_driver(launch.programs, *launch.arguments(sources, destinations))
        assert received == [native.blocks, STREAM, *native.parameters]
        assert native.threads == int(re.search(r"\\.reqntid (\\d+)", compiled.asm["ptx"])[1])
        print(launch.variant.kernel)

    torch.cuda.current_device = lambda: 0
    compiled = noise.compile_kernel("dropout", torch.float32, 2)
    key, out = torch.zeros(4, dtype=torch.uint32)[::2], torch.empty(3000)
    out.get_device = lambda: 0
    noise.Noise("dropout", torch.float32, 2).draw(key, 7, 0.5, 2.0, out, 2**46, 2**45)
    addresses = key.data_ptr(), 0, 2, 2**46, out.data_ptr(), 2**45
    floats = struct.unpack("ii", struct.pack("ff", 0.5, 2.0))
    assert received == [3, STREAM, *addresses, 3000, 3, 7, *floats, 0, 0], received
"""


def test_each_kernel_reaches_the_driver_with_its_arguments(tmp_path):
    library = tmp_path / "libcuda.so.1"
    source = Path(__file__).with_name("fake_driver.c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run(
        [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library],
        check=True,
    )
    (tmp_path / "libcuda.so").symlink_to(library)
    settings = {"TRITON_LIBCUDA_PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    done = run_python(PROGRAM, library, env={**os.environ, **settings})
    assert set(done.stdout.split()) == {"strided_copy", "tiled_transpose", "many_copies"}
