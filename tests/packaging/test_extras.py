"""The libraries that the adapters need are optional."""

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
