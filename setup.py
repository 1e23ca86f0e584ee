"""Builds the native handler: one abi3 extension that links neither libtorch nor CUDA."""

import importlib.util
import os
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# (package, folder inside it) for each header, in order of preference.
HEADERS = {
    "xla/ffi/api/c_api.h": [("jaxlib", "include")],
    "dlpack.h": [("tvm_ffi", "include/dlpack"), ("torch", "include/ATen")],
}


def include_dir(header: str) -> Path:
    """Finds a header in an installed package, without importing the package."""
    for package, folder in HEADERS[header]:
        spec = importlib.util.find_spec(package)
        for root in (spec and spec.submodule_search_locations) or ():
            if Path(root, folder, header).exists():
                return Path(root, folder)
    raise SystemExit(
        f"Cannot find {header}. Build with isolation (plain `pip install .`), "
        "or first run `pip install jaxlib apache-tvm-ffi`."
    )


def compiler_flags() -> list[str]:
    """`make cross` uses them too."""
    flags = ["-std=c++17", "-O2", "-fvisibility=hidden", "-Wall", "-Wextra"]
    flags.append("-DPy_LIMITED_API=0x030B0000")
    if os.environ.get("JAXTORCH_PRIM_WERROR"):
        flags.append("-Werror")
    for header in HEADERS:
        # Searched last, so that nothing in these folders hides a system header.
        flags += ["-idirafter", str(include_dir(header))]
    return flags


class BuildHandler(build_ext):
    """Looks for headers only when compiling, so that an sdist needs none."""

    def get_ext_filename(self, fullname: str) -> str:
        # Python 3.15 would add the platform to the name, and older ones would not find the file.
        return f"{Path(*fullname.split('.'))}.abi3.so"

    def build_extension(self, ext: Extension) -> None:
        ext.extra_compile_args += compiler_flags()
        super().build_extension(ext)


if __name__ == "__main__":
    if sys.platform not in ("linux", "darwin"):
        raise SystemExit(f"jaxtorch_prim supports Linux and macOS, and this is {sys.platform}.")

    setup(
        license="Apache-2.0",
        packages=find_packages(include=["jaxtorch_prim*"]),
        package_dir={"jaxtorch_prim.kernels": "kernels"},
        package_data={"jaxtorch_prim": ["py.typed", "*.pyi"]},
        include_package_data=False,
        ext_modules=[
            Extension(
                "jaxtorch_prim._native",
                sources=sorted(map(str, Path("cuda").glob("*.cc"))),
                depends=sorted(map(str, Path("cuda").glob("*.h"))),
                py_limited_api=True,
            )
        ],
        cmdclass={"build_ext": BuildHandler},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
