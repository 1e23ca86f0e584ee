"""Compiled code on disk, and the process that makes it."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
import torch

from jaxtorch_prim import make_primitive
from jaxtorch_prim.backends import cache_folder, progress
from jaxtorch_prim.backends.inductor import cache, compiler
from jaxtorch_prim.backends.inductor.recipe import Manifest, prepare
from jaxtorch_prim.ir.spec import Spec
from support import assert_close, graph_of, normal, run_python


def recipe_of(code, shape=(4,), dtype="float32"):
    graph = graph_of(lambda _, xs: [code(*xs)], Spec(shape, dtype))
    return prepare(graph, "cpu").recipe


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    """Stands in for the compiler, and lists what it was asked for."""
    asked = []

    def pretend(job):
        asked.append(job)
        time.sleep(0.1)
        with open(job.library, "w") as library:
            library.write(f"library {len(asked)}")
        return Manifest(False, [])

    monkeypatch.setenv("JAXTORCH_PRIM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "compile_library", pretend)
    return asked


def test_the_key_holds_what_decides_the_code_and_no_weight(monkeypatch):
    context, weights = compiler.Context.current(), torch.randn(2, 4)
    codes = [
        lambda x, c=c: x + c
        for c in (0, 0.0, -0.0, False, weights[0], weights.T[:, 1].flip(0)[::2][:1])
    ]
    recipes = [*map(recipe_of, codes), recipe_of(codes[0], (5,)), recipe_of(codes[0], dtype="int8")]
    keys = [cache.key(recipe, context) for recipe in recipes]
    for change in {"threads": 99}, {"default_dtype": torch.float64}, {"deterministic": True}:
        keys.append(cache.key(recipes[0], context._replace(**change)))
    monkeypatch.setenv("TORCHINDUCTOR_MAX_AUTOTUNE", "1")
    keys.append(cache.key(recipes[0], compiler.Context.current()))
    assert len(set(keys)) == len(keys)
    assert cache.key(recipe_of(lambda x, w=weights[1]: x + w), context) == keys[4]


def test_the_key_tells_processors_apart_where_there_is_no_proc(monkeypatch, tmp_path):
    monkeypatch.setattr(cache_folder, "_CPU_INFO", tmp_path / "absent")
    recipe, context = recipe_of(torch.sin), compiler.Context.current()
    here = cache.key(recipe, context)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "another"})
    assert cache.key(recipe, context) != here


def test_those_who_ask_at_once_share_one_compilation(jobs):
    recipe = recipe_of(torch.sin)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: cache.library_for(recipe, "sin")[0], range(4)))
    assert len(jobs) == len(set(found)) == 1


@pytest.mark.parametrize("pattern", ["*.so", "*.manifest"])
def test_a_damaged_entry_is_compiled_again(jobs, pattern):
    recipe = recipe_of(torch.sin)
    (damaged,) = cache.library_for(recipe, "sin")[0].parent.glob(pattern)
    damaged.write_bytes(damaged.read_bytes()[:5])
    assert cache.library_for(recipe, "sin")[0].read_text() == "library 2"


def make_older(paths, days):
    for path in paths:
        os.utime(path, (time.time() - days * 86400,) * 2)


@pytest.mark.parametrize(("megabytes", "kept"), [("9", "abcd"), ("3", "acd"), ("0", "ad")])
def test_the_entries_used_longest_ago_go_first(jobs, monkeypatch, megabytes, kept):
    codes = {"a": torch.sin, "b": torch.cos, "c": torch.exp, "d": torch.tanh}
    libraries = {name: cache.library_for(recipe_of(codes[name]), name)[0] for name in "abc"}
    folder = libraries["a"].parent
    for days, library in zip((9, 8, 7), libraries.values(), strict=True):
        key = library.name.partition(".")[0]
        (folder / f"{key}.log").write_bytes(bytes(10**6))
        make_older(folder.glob(f"{key}.*"), days)
    for name in "building-killed", "building-now", "notes":
        (folder / name).mkdir()
    make_older([folder / "building-killed", folder / "notes"], 9)
    monkeypatch.setenv("JAXTORCH_PRIM_CACHE_MB", megabytes)
    libraries |= {name: cache.library_for(recipe_of(codes[name]), name)[0] for name in "ad"}
    assert "".join(name for name, library in libraries.items() if library.exists()) == kept
    assert {path.name for path in folder.iterdir() if path.is_dir()} == {"building-now", "notes"}
    assert len(jobs) == 4


def test_a_cache_size_that_is_no_number_is_named(jobs, monkeypatch):
    monkeypatch.setenv("JAXTORCH_PRIM_CACHE_MB", "2GB")
    with pytest.raises(ValueError, match="JAXTORCH_PRIM_CACHE_MB is '2GB'"):
        cache.library_for(recipe_of(torch.sin), "sin")


def test_a_long_compilation_says_so(jobs, monkeypatch, caplog):
    monkeypatch.setattr(progress, "NOTICE_SECONDS", 0)
    cache.library_for(recipe_of(torch.sin), "sin")
    assert "compiling 'sin' with Inductor" in caplog.text


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler, and 'no-such-compiler' was"):
        make_primitive(torch.sin, backend="inductor")(normal(4))


def test_an_unusable_cache_folder_is_named(monkeypatch):
    monkeypatch.setenv("JAXTORCH_PRIM_CACHE_DIR", __file__)
    with pytest.raises(RuntimeError, match="Set JAXTORCH_PRIM_CACHE_DIR"):
        make_primitive(torch.sin, backend="inductor")(normal(4))


@pytest.mark.slow_compile
def test_a_program_that_does_not_compile_runs_on_the_graph_backend(monkeypatch):
    monkeypatch.setenv("CXX", shutil.which("false"))
    f, x = make_primitive(torch.sin, backend="inductor"), normal(4)
    with pytest.warns(UserWarning, match="runs on the graph backend"):
        assert_close(f(x), jax.numpy.sin(x))
        assert f.explain(x).startswith("Backend: graph, because Inductor could not compile it")


@pytest.mark.slow_compile
def test_a_second_process_skips_inductor_and_exits_with_calls_in_flight():
    x = normal(256, 256)
    assert_close(make_primitive(torch.tanh, backend="inductor")(x), jax.numpy.tanh(x))
    run_python(
        """
        import sys, jax, torch
        from jaxtorch_prim import make_primitive
        from jaxtorch_prim.backends.inductor import compiler

        torch.set_num_threads(int(sys.argv[1]))
        f, x = make_primitive(torch.tanh, backend="inductor"), jax.numpy.ones((256, 256))
        assert abs(f(x) - 0.7615942).max() < 1e-6
        assert compiler._worker is None and "torch._inductor.compile_fx" not in sys.modules
        loop = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda _, x: f(x), x))
        pending = [loop(x) for _ in range(4)]
        """,
        torch.get_num_threads(),
        env=os.environ,
    )
