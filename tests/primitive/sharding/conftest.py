import jax
import pytest


@pytest.fixture(autouse=True)
def _four_devices():
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
