"""PyG's graphs as arguments and results."""

import jax
import jax.numpy as jnp
import pytest
import torch
from comparing import close

from jaxtorch_prim import make_primitive, to_jax, to_torch
from support import DEVICE, require_library

pyg = require_library("torch_geometric")


def graph(nodes=4):
    edges = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]])
    return pyg.data.Data(x=torch.randn(nodes, 3), edge_index=edges, name="ring").to(DEVICE)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.nn.GCNConv(3, 3)

    def forward(self, data):
        data.x = self.conv(data.x, data.edge_index).tanh() / data.num_nodes
        return data


@pytest.mark.parametrize("batched", [False, True])
def test_a_graph_goes_through_every_transformation(batched):
    data = pyg.data.Batch.from_data_list([graph(), graph(5)]) if batched else graph()
    network = Network().to(DEVICE)
    f, ours = make_primitive(network), to_jax(data)
    leaf = data.clone().requires_grad_("x")
    x, expected = leaf.x, network(leaf)
    expected.x.sum().backward()
    for result in f(data), jax.jit(f)(ours):
        assert (type(result), result.name) == (type(data), data.name)
        close(result.x, expected.x)
    close(jax.grad(lambda d: f(d).x.sum(), allow_int=True)(ours).x, x.grad)
    close(jax.vmap(f)(jax.tree.map(lambda a: jnp.stack([a, a]), ours)).x[1], expected.x)
    last = to_torch(jax.lax.scan(lambda d, _: (f(d), None), ours, length=2)[0])
    close(last.x, network(expected).x)
    assert not batched or last[1].num_nodes == 5


def test_a_heterogeneous_graph(jit):
    data, edges = pyg.data.HeteroData(), graph().edge_index
    data["a"].x, data["b"].x = graph().x, graph().x
    data["a", "to", "b"].edge_index = edges
    conv = pyg.nn.HeteroConv({("a", "to", "b"): pyg.nn.SAGEConv(3, 2)}).to(DEVICE)
    f = make_primitive(conv, method=lambda conv, d: conv(d.x_dict, d.edge_index_dict))
    close(jit(f)(to_jax(data)), conv(data.x_dict, data.edge_index_dict))


def test_an_edge_index_keeps_its_class(jit):
    data, conv = graph(), pyg.nn.SAGEConv(3, 2).to(DEVICE)
    data.edge_index = pyg.EdgeIndex(data.edge_index, sparse_size=(4, 4), sort_order="row")

    def run(conv, data):
        assert data.edge_index.is_sorted_by_row
        return conv(data.x, data.edge_index)

    close(jit(make_primitive(conv, method=run))(to_jax(data)), run(conv, data))
