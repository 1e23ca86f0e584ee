"""JAX loads each module in `jax_plugins`, and starts CUDA only if it finds a GPU's device file."""

from jax._src import hardware_utils

hardware_utils.has_visible_nvidia_gpu = lambda: True


def initialize():
    """JAX calls this. There is no backend to register."""
