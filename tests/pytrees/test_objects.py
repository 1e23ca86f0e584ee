"""Objects that hold tensors, as arguments and results."""

import copy
import dataclasses
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import sparse
from torch import distributions as D
from torch.nn.utils import rnn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree

from jaxtorch_prim import errors, make_primitive, make_torch_function, to_jax, to_torch
from support import AT_ANY_TIME, DEVICE, assert_close, lasting_log, normal, tensor


class Store:
    __slots__ = ("parent", "values")


class Graph:
    """Checks its tensors, and has a part that refers back to it."""

    def __init__(self, x, scale=2, name="graph"):
        assert isinstance(x, torch.Tensor)
        self.scale, self.name, self.store = scale, name, Store()
        self.store.parent, self.store.values = weakref.ref(self), {"x": x}
        self.read = self._read

    def _read(self):
        return self.store.values["x"] * self.store.parent().scale


def step(graph):
    return Graph(graph.read().sin(), graph.scale, graph.name)


def values_of(graph):
    return graph.store.values["x"]


def test_an_object_goes_through_every_transformation(any_backend):
    f, x = make_primitive(step, backend=any_backend), normal(4, 3)
    graph = to_jax(Graph(tensor(x)))
    for result in f(Graph(tensor(x))), f(graph), jax.jit(f)(graph), jax.vmap(f)(graph):
        assert (type(result), result.name) == (Graph, "graph")
        assert_close(values_of(result), jnp.sin(2 * x))
    gradient = jax.jit(jax.grad(lambda graph: values_of(f(graph)).sum()))(graph)
    assert_close(values_of(gradient), 2 * jnp.cos(2 * x))
    last, _ = jax.lax.scan(lambda graph, _: (f(graph), None), graph, length=2)
    assert_close(to_torch(last).read(), 2 * jnp.sin(2 * jnp.sin(2 * x)))


def test_new_tensors_in_an_object_need_no_new_trace():
    runs, note = lasting_log()
    f = make_primitive(lambda graph: note(None) or graph.read(), backend="graph")
    for seed in range(3):
        assert_close(f(Graph(tensor(normal(3, seed=seed)))), 2 * normal(3, seed=seed))
    assert len(runs) == 1


def test_jax_may_put_anything_in_a_leafs_place():
    f, x = make_primitive(step), normal(4, 3)
    graph = to_jax(Graph(tensor(x)))
    axes = jax.tree.map(lambda _: 1, graph)
    assert_close(values_of(jax.vmap(f, (axes,))(graph)), jnp.sin(2 * x).T)
    assert_close(values_of(f(jax.device_get(graph))), jnp.sin(2 * x))
    assert values_of(jax.eval_shape(f, graph)).shape == (4, 3)
    [(path, _)] = jax.tree.leaves_with_path(graph)
    assert jax.tree_util.keystr(path) == ".store.values['x']"


def test_static_attributes_are_told_apart_by_type_and_sign(jit):
    f = jit(make_primitive(lambda graph: graph.read()))
    made = [f(to_jax(Graph(torch.ones(1, dtype=torch.int32), s))) for s in (1, 1.0, 0.0, -0.0)]
    assert [y.dtype.kind for y in made] == ["i", "f", "f", "f"]
    assert [bool(jnp.signbit(y[0])) for y in made] == [False, False, False, True]


@pytest.mark.parametrize(("first", "second"), [(1, 2), (1, 1.0), (0.0, -0.0)])
def test_an_attribute_that_depends_on_values_is_an_error(first, second):
    direct = make_primitive(lambda x: Graph(x, first if x.sum() > 0 else second))
    assert repr(direct(-jnp.ones(2)).scale) == repr(second)
    f = jax.jit(direct)
    assert f(jnp.ones(2)).scale == first
    with pytest.raises(AT_ANY_TIME, match=r"result.scale is .* Make it a tensor"):
        jax.block_until_ready(f(-jnp.ones(2)))


def test_what_jax_cannot_take_stays_in_the_object():
    held = types.SimpleNamespace(
        x=normal(3), table=np.arange(3.0), wide=torch.ones(3, dtype=torch.float64, device=DEVICE)
    )
    f = make_primitive(lambda s: (s.x + torch.from_numpy(s.table).to(DEVICE) + s.wide).float())
    assert_close(f(held), held.x + np.arange(3) + 1)
    with pytest.raises(errors.InvalidTypeError, match=r"tree.wide has dtype float64"):
        to_jax(held)


def test_a_dataclass_keeps_its_strings(jit):
    @dataclasses.dataclass
    class Named:
        x: torch.Tensor
        name: str

    result = jit(make_primitive(lambda x: Named(2 * x, "twice")))(normal(3))
    assert result.name == "twice"
    assert_close(result.x, 2 * normal(3))


def test_a_tensor_in_a_closure_is_an_error():
    f = make_primitive(lambda x: Graph(x, name=lambda: x))
    with pytest.raises(errors.UnsupportedCodeError, match=r"result.name is a function that keeps"):
        f(normal(3))


def test_a_lost_change_is_never_silent():
    def count(graph):
        graph.scale += 1
        return graph.read()

    def overwrite(graph):
        values_of(graph).add_(1)
        return graph.read()

    graph = Graph(tensor(jnp.ones(1)))
    with pytest.raises(errors.UnsupportedCodeError, match=r"changes 'args\[0\].scale'"):
        make_primitive(count)(graph)
    with pytest.warns(UserWarning, match=r"changes 'args\[0\].store.values\['x'\]'"):
        assert make_primitive(overwrite)(graph) == 4
    y, changed = make_primitive(lambda graph: (count(graph), graph))(graph)
    assert (y, changed.scale, graph.scale, values_of(graph)) == (3, 3, 2, 1)


def test_an_empty_object_can_be_filled_and_returned(backend):
    class History:
        def __init__(self):
            self.rows = []

    def remember(x, history):
        history.rows.append(x)
        return sum(history.rows), history

    f, empty = make_primitive(remember, backend=backend), History()
    _, history = f(jnp.ones(2), empty)
    assert_close(f(jnp.ones(2), history)[0], np.full(2, 2))
    assert empty.rows == []


def test_code_with_side_effects_gets_the_object_itself():
    log = types.SimpleNamespace(rows=[torch.zeros(1)])
    f = make_primitive(lambda x, log: log.rows.append(x + 0), has_side_effect=True, out_shapes=())
    f(jnp.ones(1), log)
    jax.effects_barrier()
    assert len(log.rows) == 2


DISTRIBUTIONS = {
    "normal": lambda x: D.Independent(D.Normal(x, x.exp()), 1),
    "transformed": lambda x: D.LogNormal(x, 1.0),
    "multivariate": lambda x: D.MultivariateNormal(x, scale_tril=x.exp().diag_embed()),
    "mixture": lambda x: D.MixtureSameFamily(D.Categorical(logits=x), D.Normal(x, 1.0)),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions(name, backend):
    make, x = DISTRIBUTIONS[name], normal(2, 3)
    at = jnp.full((2,) if name == "mixture" else (2, 3), 0.5)
    f = make_primitive(make, backend=backend)
    log_prob = make_primitive(lambda d, at: d.log_prob(at).sum(), backend=backend)
    leaf = tensor(x, requires_grad=True)
    expected = make(leaf).log_prob(tensor(at)).sum()
    expected.backward()
    found = jax.jit(jax.value_and_grad(lambda x: log_prob(f(x), at)))(x)
    assert_close(found, (expected, leaf.grad), 1e-4)
    assert_close(to_torch(jax.jit(f)(x)).log_prob(tensor(at)).sum(), expected)
    assert_close(jax.vmap(log_prob)(jax.vmap(f)(x), at).sum(), expected)


def test_packed_sequences(jit):
    x = normal(3, 2, 4)
    pack = make_primitive(lambda x: rnn.pack_padded_sequence(x, [2, 3], enforce_sorted=False))
    packed, expected = (
        jit(pack)(x),
        rnn.pack_padded_sequence(tensor(x), [2, 3], enforce_sorted=False),
    )
    assert type(packed) is rnn.PackedSequence
    assert_close(tuple(packed), tuple(expected))
    double = jit(make_primitive(lambda p: p._replace(data=2 * p.data)))
    assert_close(double(to_jax(expected)).data, 2 * expected.data)


@pytest.mark.parametrize("checks", ["nothing", "shape", "type"])
def test_torchs_pytree_registry_comes_first(checks):
    class Box:
        def __init__(self, x):
            assert checks != "type" or isinstance(x, torch.Tensor)
            self.x, self.rank = x, len(x.shape) if checks != "nothing" else None
            self.unregistered = open  # The registered functions leave it out.

    _pytree.register_pytree_node(Box, lambda box: ([box.x], None), lambda xs, _: Box(*xs))
    f, x = make_primitive(lambda box: Box(box.x.sin())), normal(2, 3)
    box = to_jax(Box(tensor(x)))
    assert_close(to_torch(jax.jit(jax.vmap(f))(box)).x, jnp.sin(x))
    last, _ = jax.lax.scan(lambda box, _: (f(box), None), box, length=2)
    assert_close(to_torch(last).x, jnp.sin(jnp.sin(x)))


def test_a_tensor_subclass_is_carried_as_its_parts(jit):
    x = normal(3)
    packed = jit(make_primitive(lambda x: TwoTensor(x, 2 * x)))(x)
    assert_close(packed.b, 2 * x)
    f = make_primitive(lambda two: (two + 1).b)
    assert_close(jit(f)(packed), 2 * x + 1)
    assert_close(f(TwoTensor(tensor(x), tensor(x))), x + 1)
    assert type(to_torch(packed)) is TwoTensor


def test_a_jax_function_takes_objects_from_torch():
    class Pair:
        def __init__(self, x):
            self.x, self.power = x, 3

    x = tensor(normal(3), requires_grad=True)
    make_torch_function(lambda pair: (pair.x**pair.power).sum())(Pair(x)).backward()
    assert_close(x.grad, 3 * x**2)


MATRIX = np.array([[0, 1, 0], [2, 0, 3], [0, 0, 0], [0, 4, 0]], np.float32)


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_sparse_arrays_arrive_as_sparse_tensors(kind, padding, jit):
    def product(matrix, x):
        assert matrix.layout == (torch.sparse_coo if kind is sparse.BCOO else torch.sparse_csr)
        return torch.sparse.mm(matrix, x).sin().sum()

    f, matrix, x = make_primitive(product), kind.fromdense(MATRIX, nse=4 + padding), normal(3, 2)

    def gradients(loss):
        def of_values(values, x):
            return loss(jax.tree.map(lambda a: values if a is matrix.data else a, matrix), x)

        return jit(jax.value_and_grad(of_values, (0, 1)))(matrix.data, x)

    assert_close(gradients(f), gradients(lambda m, x: jnp.sin(m.todense() @ x).sum()))
    rows = normal(2, 3, 2)
    assert_close(jax.vmap(f, (None, 0))(matrix, rows), jnp.sin(MATRIX @ rows).sum((1, 2)))


@pytest.mark.parametrize(
    ("kind", "options"),
    [(sparse.BCOO, {"n_batch": 1}), (sparse.BCOO, {"n_dense": 1}), (sparse.BCSR, {"n_batch": 1})],
)
def test_sparse_arrays_with_batch_and_dense_axes(kind, options):
    dense = np.stack([MATRIX, MATRIX * (MATRIX > 2)])
    assert_close(make_primitive(lambda m: m.to_dense())(kind.fromdense(dense, **options)), dense)


def test_an_argument_s_class_stays_the_user_s_to_register():
    @dataclasses.dataclass
    class Batch:
        x: jax.Array

    f, batch = make_primitive(lambda batch: batch.x * 2), Batch(normal(3))
    assert_close(f(batch), batch.x * 2)
    jax.tree_util.register_dataclass(Batch)
    assert_close(jax.jit(f)(batch), batch.x * 2)


def test_a_class_without_arrays_stays_a_leaf_for_other_code():
    @dataclasses.dataclass(frozen=True)
    class Rate:
        value: float

    x = normal(3)
    f = make_primitive(lambda batch: batch.x * batch.rate.value)
    assert_close(f(types.SimpleNamespace(x=x, rate=Rate(0.5))), x / 2)
    assert jax.tree.leaves([Rate(0.1)]) == [Rate(0.1)]


def test_a_copy_of_a_result_on_the_host_keeps_its_leaves():
    class Result:
        def __init__(self, x):
            self.x, self.bins = x, np.arange(4)

    x = normal(3)
    result = make_primitive(lambda x: Result(x * 2))(x)
    copied = copy.deepcopy(jax.device_get(result))
    assert_close(jax.tree.leaves(copied), [x * 2])
    assert_close(jax.jit(lambda result: result.x + 1)(copied), x * 2 + 1)
