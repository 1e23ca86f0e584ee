"""The libraries that the adapters need are optional."""

from pathlib import Path

from support import run_python


def test_the_package_imports_no_extra_and_a_missing_one_names_its_fix():
    done = run_python("""
        import importlib, sys
        import jaxtorch_prim

        for library, adapter in (("flax", "nnx"), ("equinox", "equinox")):
            assert library not in sys.modules
            sys.modules[library] = None  # As if it were not installed.
            try:
                importlib.import_module(f"jaxtorch_prim.{adapter}")
            except ImportError as error:
                print(error)
    """)
    flax, equinox = done.stdout.splitlines()
    assert "pip install flax" in flax and "pip install equinox" in equinox


def test_gpu_check_leaves_out_exactly_the_tests_whose_libraries_are_missing(tmp_path):
    done = run_python(
        """
        import runpy, sys
        import pytest

        for library in ("diffrax", "equinox", "flax", "numpyro", "orbax", "pykeops"):
            sys.modules[library] = None
        arguments = runpy.run_path("scripts/gpu_check.py")["arguments_for"]
        options = arguments("tests-ecosystem", sys.argv[1])[2:]
        sys.exit(pytest.main([*options, "tests/test_docs.py", "--collect-only"]))
        """,
        tmp_path,
        cwd=Path(__file__).parents[2],
    )
    collected = [line for line in done.stdout.splitlines() if "::" in line]
    files = {Path(line.split("::")[0]).name for line in collected}
    assert files == {"test_docs.py", "test_profiling.py"}
    pages = [line for line in collected if "blocks_run" in line]
    assert pages and not any("flax-equinox.md" in line for line in pages)
