"""shard_map and pmap: torch sees one shard."""

import copy

import jax
import numpy as np
import pytest
import torch
from meshes import collectives, jax_mlp, loss_of, make_mesh, mlp, put, run_without_gathering

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor

ROWS, WHOLE = jax.P("x"), jax.P()


def close(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def hessian_vector(apply):
    return lambda p, x: jax.jvp(jax.value_and_grad(loss_of(apply), (0, 1)), (p, x), (p, x))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("data_parallel", [False, True])
def test_derivatives_through_shard_map(data_parallel, kind):
    mesh, f = make_mesh((2, 2), kind), make_primitive(mlp(), data_parallel=data_parallel)
    params, x = f.params(), normal(8, 3)
    per_shard = jax.shard_map(f.apply, mesh=mesh, in_specs=(WHOLE, ROWS), out_specs=ROWS)
    with jax.set_mesh(mesh):
        found = run_without_gathering(
            hessian_vector(per_shard), put(params, mesh), put(x, mesh, "x")
        )
    close(found, hessian_vector(jax_mlp)(params, x))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("inner", ["whole", "vmap", "data_parallel"])
def test_shard_map_over_one_of_two_axes(inner, kind):
    mesh, f = make_mesh((2, 2), kind), make_primitive(mlp(), data_parallel=inner == "data_parallel")
    params, x = f.params(), normal(8, 3)
    apply = jax.vmap(f.apply, (None, 0)) if inner == "vmap" else f.apply
    placed = put(params, mesh), put(x, mesh, "x" if inner == "whole" else ("x", "y"))

    def compiled(apply):
        per_shard = jax.shard_map(apply, in_specs=(WHOLE, ROWS), out_specs=ROWS, axis_names={"x"})
        with jax.set_mesh(mesh):
            return jax.jit(jax.value_and_grad(loss_of(per_shard), (0, 1))).lower(*placed).compile()

    ours, theirs = compiled(apply), compiled(jax_mlp)
    close(ours(*placed), theirs(*placed))
    # The boundary of this shard_map gathers an Explicit axis, whatever is inside.
    assert kind == "auto" or len(collectives(ours)) <= len(collectives(theirs))


@pytest.mark.parametrize("engine", ["shard_map", "pmap"])
def test_a_training_step_with_dropout_and_batch_statistics(engine, backend):
    layers = torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.Dropout()
    module = torch.nn.Sequential(*layers).to(DEVICE)
    f, x, key = make_primitive(module, backend=backend), normal(4, 6, 3), jax.random.key(0)

    def step(params, buffers, x):
        def loss(params):
            rng = jax.random.fold_in(key, jax.lax.axis_index("x"))
            y, new = f.apply_stateful(params, buffers, x.reshape(6, 3), rng=rng)
            return jax.lax.pmean((y**3).sum(), "x"), (y, new["1.running_var"])

        gradients, (y, variance) = jax.grad(loss, has_aux=True)(params)
        # With varying axes checked, the gradient of a replicated weight is already summed.
        return jax.lax.pmean((gradients, variance), "x"), y

    if engine == "pmap":
        shared, y = jax.pmap(step, "x", in_axes=(None, None, 0))(f.params(), f.buffers(), x)
        shared = jax.tree.map(lambda rows: rows[0], shared)
    else:
        specs = {"in_specs": (WHOLE, WHOLE, ROWS), "out_specs": (WHOLE, ROWS)}
        shared, y = jax.jit(jax.shard_map(step, mesh=make_mesh(), **specs))(
            f.params(), f.buffers(), x
        )
    masks = np.asarray(y).reshape(4, 6, 5) != 0
    assert len(np.unique(masks, axis=0)) == 4
    replicas = [copy.deepcopy(module) for _ in x]
    for replica, rows, mask in zip(replicas, x, masks, strict=True):
        ((replica[:2](tensor(rows)) * tensor(mask) * 2) ** 3).sum().backward()
    gradients = {n: sum(r.get_parameter(n).grad for r in replicas) / 4 for n in f.params()}
    variance = sum(replica[1].running_var for replica in replicas) / 4
    assert_close(shared, (gradients, variance), rtol=1e-3, atol=1e-3)
