"""Each way of installing gives a complete package that works away from the checkout."""

import os
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import run_python

pytestmark = pytest.mark.packaging

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

USE_THE_PACKAGE = """
    import sys
    import jax, numpy as np, torch
    from jaxtorch_prim import make_primitive

    f = make_primitive(lambda x: torch.sin(x).T)
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_allclose(jax.jit(f)(x), np.sin(x).T, rtol=1e-6)
    np.testing.assert_allclose(jax.grad(lambda x: f(x).sum())(x), np.cos(x), rtol=1e-6)

    assert "jaxtorch_prim.kernels.copy" in sys.modules
    for name, module in sys.modules.items():
        if name.startswith("jaxtorch_prim") and getattr(module, "__file__", None):
            assert module.__file__.startswith(sys.argv[1]), module.__file__
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def source(tmp_path):
    """The working tree's sources, with nothing built."""
    source = tmp_path / "source"
    for folder in ("jaxtorch_prim", "kernels", "cuda"):
        built = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / folder, source / folder, ignore=built)
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, source)
    return source


def from_folder(source):
    return "."


def from_sdist(source):
    run(sys.executable, "-c", "import setuptools.build_meta as b; b.build_sdist('..')", cwd=source)
    (sdist,) = source.parent.glob("*.tar.gz")
    run(*PIP, "wheel", "--no-deps", sdist, cwd=source.parent)
    (wheel,) = source.parent.glob("*.whl")
    assert "-cp311-abi3-" in wheel.name
    return wheel


def from_git(source):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run(*git, "init", cwd=source)
    run(*git, "add", ".", cwd=source)
    run(*git, "commit", "--no-gpg-sign", "-m", "Add the sources", cwd=source)
    return f"git+{source.as_uri()}"


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)) for path in paths if path.suffix != ".pyc"}


@pytest.mark.parametrize("requirement", [from_folder, from_sdist, from_git])
def test_installed_package_is_complete_and_runs(requirement, source, tmp_path):
    expected = files_in(source / "jaxtorch_prim") - {"kernels/__init__.py"}
    expected |= {"_native.abi3.so", *(f"kernels/{name}" for name in files_in(source / "kernels"))}

    # pip builds in an isolated environment, which has no torch.
    site = tmp_path / "site"
    run(*PIP, "install", "--no-deps", "--target", site, requirement(source), cwd=source)
    shutil.rmtree(source)

    assert [path.name for path in site.iterdir() if not path.suffix] == ["jaxtorch_prim"]
    assert files_in(site / "jaxtorch_prim") == expected
    run_python(USE_THE_PACKAGE, site, cwd=tmp_path, env=ENVIRONMENT | {"PYTHONPATH": str(site)})


def test_the_cuda_extra_resolves_to_builds_that_agree(source):
    command = [sys.executable, "-m", "uv", "pip", "compile", "-q", "pyproject.toml", "--extra=cuda"]
    pins = dict(
        re.findall(r"^(\S+)==(\S+)", subprocess.check_output(command, cwd=source, text=True), re.M)
    )
    assert {"torch", "triton", "jax-cuda13-plugin", "nvidia-cudnn-cu13"} <= pins.keys()
    assert pins["jax-cuda13-plugin"] == pins["jaxlib"]
    assert not [name for name in pins if "cu12" in name]


def test_extension_compiles_quickly_and_links_neither_torch_nor_cuda(source):
    def processor_seconds():  # Unlike the clock, this does not count a busy machine's other work.
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = processor_seconds()
    run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=source)
    assert processor_seconds() - before < 30

    extension = source / "jaxtorch_prim" / "_native.abi3.so"
    linked = subprocess.check_output(["ldd", extension], text=True)
    assert "libc.so" in linked
    assert not [name for name in ("libtorch", "libc10", "libcuda") if name in linked]
