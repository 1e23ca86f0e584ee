import os
from pathlib import Path

from support import run_python

ROOT = Path(__file__).parents[2]


def test_import_starts_no_backend_runs_no_compiler_and_changes_no_setting():
    run_python("""
        import logging, os, sys, warnings
        import jax, numpy as np, torch

        def settings():
            return {
                "environment": dict(os.environ),
                "path": list(sys.path),
                "warnings": list(warnings.filters),
                "logging": (logging.root.level, list(logging.root.handlers)),
                "numpy": (np.geterr(), np.random.get_state()[1].tolist()),
                "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
                "defaults": (torch.get_default_dtype(), torch.get_default_device()),
                "modes": (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
                "precision": torch.get_float32_matmul_precision(),
                "generator": torch.get_rng_state().tolist(),
                **jax.config.values,
            }

        started = []
        launches = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "os.exec"}
        before = settings()
        sys.addaudithook(lambda event, args: event in launches and started.append(args))

        import jaxtorch_prim

        after = settings()
        changed = {name: (old, after[name]) for name, old in before.items() if after[name] != old}
        assert not changed, changed
        assert not started, started
        assert not torch.cuda.is_initialized()
        # JAX refuses this setting once a backend has started.
        jax.config.update("jax_num_cpu_devices", 3)
        assert len(jax.devices("cpu")) == 3
    """)


def test_top_level_folders_hide_no_installed_package(tmp_path):
    # Shaped like Hugging Face's `kernels`, and like NVIDIA's `cuda`, which is a namespace.
    for package in ("kernels", "cuda/bindings"):
        (tmp_path / package).mkdir(parents=True)
        (tmp_path / package / "__init__.py").write_text("INSTALLED = True")
    run_python(
        "import kernels, cuda.bindings; assert kernels.INSTALLED and cuda.bindings.INSTALLED",
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
