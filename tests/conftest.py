import os

# Before the package is imported. Processes that the tests start inherit it.
os.environ["JAXTORCH_PRIM_VERIFY"] = "1"

import jax
import pytest
import torch
from compat_use import CompatUse
from long_suites import NEED_THE_STAND_IN, SUITES, suite_of

# Four host devices let the sharding and thread tests run anywhere.
jax.config.update("jax_num_cpu_devices", 4)
# The references are compared at float32 accuracy, which TF32 on a GPU does not give.
jax.config.update("jax_default_matmul_precision", "highest")
torch.backends.cudnn.allow_tf32 = False


def pytest_addoption(parser):
    parser.addoption("--long", default="all", help=f"all, none, or some of {','.join(SUITES)}")
    parser.addoption("--use-all-of-compat", action="store_true")


def pytest_configure(config):
    if unknown := set(config.option.long.split(",")) - {"all", "none", *SUITES}:
        raise pytest.UsageError(f"--long takes all, none or {','.join(SUITES)}, not {unknown}.")
    if config.option.use_all_of_compat:
        config.pluginmanager.register(CompatUse())


def pytest_ignore_collect(collection_path, config):
    """Files that are named on the command line run whatever `--long` says."""
    suite, wanted = suite_of(collection_path), config.option.long.split(",")
    if suite in NEED_THE_STAND_IN:
        return None if "STAND_IN_DEVICES" in os.environ else True
    return True if suite and suite not in wanted and "all" not in wanted else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("device_assertion") and jax.default_backend() == "gpu":
        pytest.skip("a failed assertion in a kernel would end this process's use of the GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["eager", "graph"])
def backend(request):
    return request.param


@pytest.fixture(params=["eager", "auto", "xla"])
def any_backend(request):
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["direct", "jit"])
def jit(request):
    """`jax.jit`, or nothing at all."""
    return jax.jit if request.param == "jit" else lambda function: function


@pytest.fixture
def compilations():
    """A list that gets an entry whenever XLA compiles."""
    seen = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)
