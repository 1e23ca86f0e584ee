from support import run_python


def test_old_versions_get_one_message_with_the_fix():
    done = run_python("""
        import jax, torch

        for jax.__version__, torch.__version__ in [
            ("0.9.2", "2.11.0+cu130"), ("0.11.2", "2.9.1"), ("0.10.1", "2.10.0a0+git1234")
        ]:
            try:
                import jaxtorch_prim
            except ImportError as error:
                assert error.__context__ is None
                print(error)
    """)
    old_jax, old_torch, both = done.stdout.splitlines()
    assert "jax >= 0.10.2 (found 0.9.2)" in old_jax and "torch >=" not in old_jax
    assert "torch >= 2.11 (found 2.9.1)" in old_torch and "jax >=" not in old_torch
    assert both.endswith("pip install --upgrade 'jax>=0.10.2' 'torch>=2.11'")


def test_newer_versions_get_one_warning_and_tested_ones_none():
    done = run_python("""
        import sys, warnings, jax, torch

        for jax.__version__, torch.__version__ in [
            ("0.12.9", "2.16.1+cpu"), ("0.12.0", "3.0.0a0"), ("0.100.0.dev1", "2.100.0")
        ]:
            sys.modules.pop("jaxtorch_prim._compat.versions", None)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                import jaxtorch_prim._compat.versions
                import jaxtorch_prim
                jaxtorch_prim.make_primitive(torch.sin)(torch.ones(1))
            print([str(w.message) for w in caught if "jaxtorch_prim" in str(w.message)])
    """)
    none, new_torch, both = map(eval, done.stdout.splitlines())
    assert none == []
    assert len(new_torch) == len(both) == 1
    assert "not been tested with torch 3.0.0a0. " in new_torch[0]
    assert "not been tested with jax 0.100.0.dev1 and torch 2.100.0. " in both[0]
