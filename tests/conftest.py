import jax
import pytest
import torch

# Four host devices let the sharding and thread tests run anywhere.
jax.config.update("jax_num_cpu_devices", 4)
# The references are compared at float32 accuracy, which TF32 on a GPU does not give.
jax.config.update("jax_default_matmul_precision", "highest")
torch.backends.cudnn.allow_tf32 = False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["eager", "graph"])
def backend(request):
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
