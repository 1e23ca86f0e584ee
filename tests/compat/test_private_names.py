"""A release of JAX or torch that drops a private name costs speed, or gives one clear line."""

import os
import textwrap

import jax
import pytest
import torch

from jaxtorch_prim import make_primitive, to_jax
from jaxtorch_prim._compat import exchange, jax_partitioning, lookup
from support import DEVICE, run_python

# Run first in a new process. Names that `is_hidden` picks then seem to be missing.
HIDING = """
import pkgutil
resolve = pkgutil.resolve_name

def resolve_unless_hidden(name):
    if name.startswith(("jax", "torch")) and is_hidden(name):
        raise AttributeError(name)
    return resolve(name)

pkgutil.resolve_name = resolve_unless_hidden
"""

# Compares the transformations with jax.numpy, on one device and on four.
TOUR = """
import jax, jax.numpy as jnp, numpy as np, torch
jax.config.update("jax_num_cpu_devices", 4)
from jaxtorch_prim import make_primitive, to_jax
from jaxtorch_prim._compat import exchange, lookup

def check(actual, expected):
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, 1e-4, 1e-5), actual, expected)

f = make_primitive(lambda w, x: (torch.tanh(x @ w), x.exp()))
ours = lambda w, x: (f(w, x)[0] ** 2).sum()
theirs = lambda w, x: (jnp.tanh(x @ w) ** 2).sum()
w, x = jnp.linspace(-1, 1, 6).reshape(3, 2), jnp.linspace(0, 1, 24).reshape(8, 3)
check(ours(w, x), theirs(w, x))
for transform in jax.value_and_grad, jax.jacfwd, jax.hessian:
    check(jax.jit(transform(ours))(w, x), transform(theirs)(w, x))

mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
rows = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))
per_row = lambda g: jax.jit(jax.vmap(jax.grad(g), (None, 0)))
check(per_row(ours)(w, rows), per_row(theirs)(w, x))
seen = []
log = make_primitive(lambda x: seen.append(x.shape), has_side_effect=True, out_shapes=())
jax.jit(log)(rows)
jax.effects_barrier()
assert seen == [x.shape], seen

assert not exchange.uncommitted(jax.device_put(w, jax.devices()[0])).committed
tensor = torch.arange(64.0)
assert to_jax(tensor).unsafe_buffer_pointer() == tensor.data_ptr()
print(*lookup.UNAVAILABLE, sep="\\n")
"""
FEATURES = {
    "linearization rules",
    "partitioning callbacks",
    "direct DLPack import",
    "quick copies to JAX",
    "uncommitted results",
}


def test_a_supported_version_needs_no_fallback():
    to_jax(make_primitive(torch.sin)(torch.ones(1)))
    to_jax(torch.ones(1))
    assert not exchange.uncommitted(to_jax(torch.ones(1, device=DEVICE))).committed
    assert jax_partitioning.can_partition()
    assert not lookup.UNAVAILABLE


def test_each_missing_required_name_fails_the_import_with_one_line():
    program = """
        import sys
        asked = []
        is_hidden = asked.append
        import jaxtorch_prim._compat.lookup as lookup

        for hidden in filter(lookup.NAMES.get, set(asked)):
            is_hidden = hidden.__eq__
            for module in [name for name in sys.modules if name.startswith("jaxtorch_prim")]:
                del sys.modules[module]
            try:
                import jaxtorch_prim
            except ImportError as error:
                assert hidden.replace(":", ".") in str(error), error
                print(error)
            else:
                sys.exit(f"The import did without {hidden}.")
    """
    lines = run_python(HIDING + textwrap.dedent(program)).stdout.splitlines()
    assert len(lines) > 40
    assert all("It works with jax 0.10.2 to " in line for line in lines)


def test_a_missing_attribute_is_named(monkeypatch):
    monkeypatch.setattr(lookup, "NAMES", {})
    for example in torch.nn.Module(), torch.nn.Module, jax.interpreters.mlir.ModuleContext:
        with pytest.raises(ImportError, match=r"needs \S+\._gone, which \w+ \S+ does not have"):
            lookup.require_attributes(example, "_gone")


def test_results_are_right_without_any_optional_name():
    names = {name for name, is_required in lookup.NAMES.items() if not is_required}
    done = run_python(f"{HIDING}\nis_hidden = {names}.__contains__\n{TOUR}")
    assert set(done.stdout.splitlines()) == names | FEATURES


def test_results_are_right_when_jax_calls_rules_in_new_ways():
    changes = """
        from jax._src.interpreters import ad, partial_eval

        class WithAnotherArgument(dict):
            def __setitem__(self, primitive, rule):
                is_ours = primitive.name.startswith(("probe", "torch"))
                changed = lambda *args, **params: rule(None, *args, **params)
                super().__setitem__(primitive, changed if is_ours else rule)

        import jax.interpreters.partial_eval as public
        ad.primitive_linearizations = WithAnotherArgument(ad.primitive_linearizations)
        public.dce_rules = partial_eval.dce_rules = WithAnotherArgument(partial_eval.dce_rules)
    """
    done = run_python(textwrap.dedent(changes) + TOUR)
    assert set(done.stdout.splitlines()) == {"linearization rules", "dead-code rules"}


@pytest.mark.slow_compile
@pytest.mark.parametrize(
    ("hidden", "backend"),
    [
        ("LoweringException get_cpp_compiler", "inductor"),
        ("codegen_size_asserts", "graph"),
        ("void_ptrs", "graph"),
    ],
)
def test_inductor_does_without_a_patch_or_leaves_the_call_to_the_graph(hidden, backend, tmp_path):
    # As a file, so that it reaches the compiler's process too.
    rule = f"is_hidden = lambda name: any(part in name for part in {hidden.split()})"
    (tmp_path / "sitecustomize.py").write_text(HIDING + rule)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = run_python(
        """
        import numpy as np, torch
        from jaxtorch_prim import make_primitive

        f, x = make_primitive(torch.expm1, backend="inductor"), np.float32([1e-9, 1])
        np.testing.assert_allclose(f(x), np.expm1(x), 1e-6)
        print(f.explain(x))
        """,
        env=os.environ | {"PYTHONPATH": path, "JAXTORCH_PRIM_CACHE_DIR": str(tmp_path)},
        timeout=600,
    )
    assert done.stdout.startswith(f"Backend: {backend}")
    assert ("runs on the graph backend" in done.stderr) == (backend == "graph")
    assert ("codegen_size_asserts" in done.stderr) == ("codegen" in hidden)
