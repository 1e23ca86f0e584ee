"""The suites that `make test` leaves to `make test-all`, `make test-cuda` and `make rehearse`."""

from pathlib import Path

TESTS = Path(__file__).parent

# Each suite's test files and folders. They go by name alone, so moving one changes nothing here.
SUITES = {
    "bench": ["test_bench.py"],
    "conformance": ["test_conformance.py"],
    "cuda": ["stand_in"],
    "inductor": ["inductor"],
    "install": ["test_install.py"],
    "kernels": ["kernels"],
    "large": [
        "test_jax_inside.py",
        "test_scan_layers.py",
        "test_uneven_layers.py",
        "test_xla_control_flow.py",
        "test_xla_symbolic.py",
    ],
    "libraries": ["libraries"],
    "models": ["models", "test_keops_kernel.py"],
    "processes": [
        "test_many_processes.py",
        "test_pool.py",
        "test_private_names.py",
        "test_processes.py",
        "test_soak_scripts.py",
    ],
    "rehearsal": ["rehearsal"],
}
# These run only on the stand-in driver.
NEED_THE_STAND_IN = ("cuda", "rehearsal")


def suite_of(path):
    """Returns the name of the long suite that has this file or folder, or None."""
    if path.is_relative_to(TESTS):
        for suite, names in SUITES.items():
            if not set(names).isdisjoint(path.relative_to(TESTS).parts):
                return suite
    return None
