"""`scan_layers=` gives what the unrolled model does, or an error."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from jaxtorch_prim import errors, make_primitive
from support import DEVICE, assert_close, normal, tensor


class Block(nn.Module):
    def __init__(self, index, width):
        super().__init__()
        self.index, self.gain = index, 0.5
        self.up, self.down = nn.Linear(4, width), nn.Linear(width, 4)

    def forward(self, x, *, shift, power=1):
        hidden = self.up(x + shift).tanh()
        return x + self.gain * self.down(hidden) ** power, hidden.sum(-1)


def chained(net, x, shift):
    for layer in net.layers:
        x, total = layer(x, shift=shift, power=2)
    return x * total[:, None]


class Net(nn.Module):
    def __init__(self, loop=chained, depth=3, width=8):
        super().__init__()
        self.first, self.loop = nn.Linear(4, 4), loop
        self.layers = nn.ModuleList(Block(i, width) for i in range(depth))
        self.to(DEVICE)

    def forward(self, x):
        start = self.first(x)
        return self.first(self.loop(self, start, self.first.bias.sin()) + start)


def stacked(named):
    rows = {}
    for name, value in named:
        parts = name.split(".")
        is_row = parts[0] in ("layers", "more")
        rows.setdefault(".".join(parts[:1] + parts[2:]) if is_row else name, []).append(value)
    return {
        n: torch.stack(x) if n.startswith(("layers", "more")) else x[0] for n, x in rows.items()
    }


def check_gradients(f, net, x):
    expected = net(tensor(x)).sin().sum()
    expected.backward()
    found = jax.jit(jax.value_and_grad(lambda p: jnp.sin(f.apply(p, x)).sum()))(f.params())
    named = net.named_parameters()
    gradients = stacked((n, torch.zeros_like(p) if p.grad is None else p.grad) for n, p in named)
    assert_close(found, (expected, gradients), 1e-4, 1e-5)


def every_result(net, x, shift):
    rows = []
    for layer in net.layers:
        rows.append(x := layer(x, shift=shift)[0])
    return torch.stack(rows).mean(0)


def checkpointed(net, x, shift):
    for layer in net.layers:
        x, _ = checkpoint(layer, x, shift=shift, use_reentrant=False)
    return x


def twice(net, x, shift):
    return chained(net, chained(net, x, shift).tanh(), 2 * shift)


def frozen(net, x, shift):
    with torch.no_grad():
        return chained(net, x, shift)


@pytest.mark.parametrize("loop", [chained, every_result, checkpointed, twice, frozen])
def test_values_and_gradients(loop, any_backend):
    net = Net(loop)
    check_gradients(
        make_primitive(net, scan_layers="layers", backend=any_backend), net, normal(2, 4)
    )


def test_own_weights_other_transformations_and_later_changes():
    net, x = Net(), normal(2, 4)
    f, plain = (
        pickle.loads(pickle.dumps(make_primitive(net, scan_layers="layers"))),
        make_primitive(net),
    )
    assert_close(jax.vmap(f)(x[:, None]), plain(x)[:, None])
    assert_close(jax.jvp(f, (x,), (x,)), jax.jvp(plain, (x,), (x,)), 1e-4)
    f = make_primitive(net, scan_layers="layers")
    for gain in 0.5, 0.1:
        for layer in net.layers:
            layer.gain = gain
        assert_close(f.apply({"layers.up.bias": f.params()["layers.up.bias"]}, x), net(tensor(x)))
    assert "stablehlo.while" in f.explain(x)


def test_the_program_does_not_grow_with_depth():
    def size(depth):
        f = make_primitive(Net(depth=depth), scan_layers="layers", backend="xla")
        step = jax.jit(jax.grad(lambda p: f.apply(p, normal(2, 4)).sum()))
        return step.lower(f.params()).as_text().count("\n")

    assert size(3) == size(12)


def test_activation_checkpointing_saves_memory():
    def saved(loop):
        f = make_primitive(Net(loop, width=256), scan_layers="layers")
        params = f.params()
        pullback = jax.eval_shape(lambda: jax.vjp(f.apply, params, normal(512, 4))[1])
        return sum(x.size for x in jax.tree.leaves(pullback))

    assert saved(checkpointed) < saved(chained) / 10


class Stateful(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()

        def block():
            return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(dropout))

        self.layers, self.more = (nn.Sequential(block(), block()) for _ in range(2))
        self.to(DEVICE)

    def forward(self, x):
        return self.layers(self.more(x).sin())


def test_buffers_advance_in_several_lists(any_backend):
    net, x = Stateful(), normal(8, 4)
    f = make_primitive(net, scan_layers=["layers", "more"], backend=any_backend)
    y, buffers = jax.jit(f.apply_stateful)(f.params(), f.buffers(), x)
    with pytest.raises(errors.BufferUpdateError):
        f(x)
    assert_close((y, buffers), (net(tensor(x)), stacked(net.named_buffers())), 1e-4, 1e-5)
    assert_close(f.eval()(x), net.eval()(tensor(x)), 1e-4, 1e-5)


def test_each_layer_draws_its_own_numbers():
    f = make_primitive(nn.Sequential(*(nn.Dropout(0.5) for _ in range(3))), scan_layers="")
    y, gradient = jax.vjp(lambda x: f(x, rng=jax.random.key(0)), jnp.ones(4000))
    assert 0.1 < (y != 0).mean() < 0.15
    assert_close(gradient(jnp.ones(4000))[0], y)


def test_a_layer_that_is_repeated_shares_its_weights():
    net, x = Net(), normal(2, 4)
    net.layers = nn.ModuleList([net.layers[0]] * 3)
    f, plain = make_primitive(net, scan_layers="layers"), make_primitive(net)
    assert_close(
        *(jax.grad(lambda p, g=g: g.apply(p, x).sum())(g.params()) for g in (f, plain)), 1e-4
    )


def test_names_are_converted_both_ways(tmp_path):
    net = Net()
    expected = stacked(net.named_parameters())
    for state in net.state_dict(), expected:
        save_file(state, tmp_path / "net.safetensors")
        blank = Net().to("meta")
        f = make_primitive(blank, scan_layers="layers")
        params = f.params(checkpoint=tmp_path)
        assert_close(params, expected, 0, 0)
    assert_close(f.apply(params, normal(2, 4)), net(tensor(normal(2, 4))))
    f.load(params)
    assert_close(dict(blank.state_dict()), dict(net.state_dict()), 0, 0)
    f.load({"layers.1.up.bias": np.ones(8, np.float32)})
    assert blank.layers[1].up.bias.tolist() == [1] * 8
    with pytest.raises(errors.InvalidValueError, match=r"takes 'layers.up.bias'"):
        f.apply({"layers.1.up.bias": jnp.ones(8)}, normal(2, 4))


def mesh_of(kind):
    return jax.make_mesh((4,), ("x",), (getattr(jax.sharding.AxisType, kind),))


@pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_sharded_weights_are_gathered_a_layer_at_a_time(backend):
    net, mesh = Net(depth=24, width=4096), mesh_of("Auto")
    f, x = make_primitive(net, scan_layers="layers", backend=backend), normal(1, 4)

    def rule(name, struct):
        return jax.NamedSharding(mesh, jax.P(*("x" if n == 4096 else None for n in struct.shape)))

    params = f.params(sharding=rule)
    where = jax.tree.map(lambda p: p.sharding, params)
    step = jax.jit(jax.grad(lambda p: f.apply(p, x).sum()), out_shardings=where)
    temporary = step.lower(params).compile().memory_analysis().temp_size_in_bytes
    assert temporary < 0.4 * sum(p.nbytes for p in params.values())


@pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_data_parallel(kind):
    # The batch is as large as the argument that all rows share.
    net, mesh = Net(), mesh_of(kind)
    f = make_primitive(net, scan_layers="layers", data_parallel=True)
    x = jax.device_put(normal(4, 4), jax.NamedSharding(mesh, jax.P("x")))
    with jax.set_mesh(mesh):
        check_gradients(f, net, x)
        text = jax.jit(f.apply).lower(f.params(), x).compile().as_text()
    # The one that is gathered is `x`, for the part of the code that computes that shared argument.
    assert text.count(" all-gather(") == 1


def scanned(net):
    f = make_primitive(net, scan_layers="layers")
    return jax.grad(lambda p: f.apply(p, normal(2, 4)).sum())(f.params())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, i: setattr(x, "gain", i), r"'gain' is 0 in layer 0 and 1 in layer 1"),
        (
            lambda x, i: setattr(x, "up", nn.Linear(4, i + 1)),
            r"'up.weight' is .*\[1, 4\] in layer",
        ),
        (
            lambda x, i: x.up.register_forward_hook(lambda m, a, y: i * y),
            r"'up._forward_hooks\[0\].* in layer 0",
        ),
    ],
)
def test_layers_that_all_differ(change, message):
    net = Net()
    for i, layer in enumerate(net.layers):
        change(layer, i)
    with pytest.raises(errors.JaxTorchError, match=message):
        scanned(net)


def test_layers_with_a_gradient_mask_each_are_refused():
    net = Net()
    for row, layer in enumerate(net.layers):
        mask = torch.eye(8, device=DEVICE)[row]
        layer.up.bias.register_hook(lambda gradient, mask=mask: gradient * mask)
    with pytest.raises(errors.JaxTorchError, match=r"up\.bias"):
        scanned(net)


class Shifted(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.linear, self.shift = nn.Linear(4, 4), shift

    def forward(self, x):
        return self.linear(x) + self.shift


def test_fx_layers_with_other_constants_are_refused():
    net = nn.Module()
    net.layers = nn.Sequential(*(torch.fx.symbolic_trace(Shifted(i)) for i in range(3))).to(DEVICE)
    with pytest.raises(errors.JaxTorchError, match="in layer 0"):
        f = make_primitive(net, method=lambda net, x: net.layers(x), scan_layers="layers")
        jax.jit(f.apply)(f.params(), normal(2, 4))


def work_between(net, x, shift):
    for layer in net.layers:
        x = layer(x, shift=shift)[0].relu()
    return x


def work_in_place(net, x, shift):
    for layer in net.layers:
        x = layer(x, shift=shift)[0].relu_()
    return x


def by_index(net, x, shift):
    for i, layer in enumerate(net.layers):
        x, _ = layer(x, shift=shift, power=i)
    return x


def reentrant(net, x, shift):
    for layer in net.layers:
        x = checkpoint(lambda x, layer=layer: layer(x, shift=1)[0], x, use_reentrant=True)
    return x


def steered(net, x, shift):
    for layer in net.layers:
        layer.up.register_forward_hook(lambda module, args, y: 2 * y)
    return chained(net, x, shift)


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (work_between, r"args\[0\] of layer 1 is neither"),
        (work_in_place, r"args\[0\] of layer 1 is neither"),
        (by_index, r"kwargs\['power'\] of layer 1"),
        (reentrant, "use_reentrant=False"),
        (steered, "adds a hook that changes the result of 'up'"),
        (lambda n, x, s: n.layers[0](x, shift=s)[0], "stops before the last layer"),
        (lambda n, x, s: n.layers[1](x, shift=s)[0], "in place of number 0"),
        (lambda *a: checkpoint(lambda: chained(*a).sin(), use_reentrant=False), "with other work"),
    ],
)
def test_code_that_a_scan_cannot_stand_for(loop, message):
    with pytest.raises(errors.UnsupportedCodeError, match=message):
        scanned(Net(loop))


LOSSES, SETTINGS, TOTAL = [], {"gain": 1}, 0


class Appending(Block):
    def forward(self, x, **options):
        LOSSES.append(x.sum())
        return super().forward(x, **options)


class Adding(Block):
    def forward(self, x, **options):
        global TOTAL
        TOTAL = x.sum()
        return super().forward(x, **options)


class Noting(Block):
    def forward(self, x, **options):
        self.notes.append(x.sum())
        return super().forward(SETTINGS["gain"] * x, **options)


def net_of(kind, loop, notes=None):
    net = Net(loop)
    net.layers = nn.ModuleList(kind(i, 2) for i in range(3)).to(DEVICE)
    for part in net, *net.layers:
        part.notes = [] if notes is None else notes
    return net


@pytest.mark.parametrize(
    ("kind", "read", "name"),
    [
        (Appending, lambda net: sum(LOSSES), "LOSSES"),
        (Adding, lambda net: TOTAL, "TOTAL"),
        (Noting, lambda net: sum(net.notes), "notes"),
    ],
)
def test_a_layer_cannot_store_a_tensor_outside_itself(kind, read, name):
    net = net_of(kind, lambda n, x, s: chained(n, x, s) + read(n), [])
    with pytest.raises(errors.UnsupportedCodeError, match=f"store a tensor in '{name}'"):
        scanned(net)


def doubling(net):
    for layer in net.layers:
        layer.up.register_forward_pre_hook(lambda _, args: 2 * args[0])


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda net: [setattr(x, "gain", 2) for x in net.layers], "gain"),
        (lambda net: SETTINGS.update(gain=2), "SETTINGS"),
        (doubling, "up.pre_hooks"),
    ],
)
def test_the_model_cannot_change_what_its_layers_read(change, name):
    net = net_of(Noting, lambda n, x, s: (change(n), chained(n, x, s))[1])
    with pytest.raises(errors.UnsupportedCodeError, match=f"The model changes '{name}"):
        scanned(net)


def test_the_model_cannot_change_a_layer_in_the_middle():
    def loop(net, x, shift):
        for layer in net.layers:
            layer.gain = 2 if layer.index == 1 else 0.5
            x, _ = layer(x, shift=shift)
        return x

    with pytest.raises(errors.UnsupportedCodeError, match="The model changes 'gain'"):
        scanned(Net(loop))


def test_state_that_nothing_reads_is_harmless():
    def labelled(net, x, shift):
        for layer in net.layers:
            layer.label = "called"
        return twice(net, x, shift)

    net, seen = net_of(Noting, labelled), []
    for layer in net.layers:
        layer.register_forward_hook(lambda *call: seen.append(call[2]))
    f, x = make_primitive(net, scan_layers="layers"), normal(2, 4)
    assert_close(f(x), net(tensor(x)), 1e-4, 1e-5)


def test_bad_paths_and_ties():
    net = Net()
    with pytest.raises(errors.InvalidValueError, match=r"at 'layer'. It has 'layers'"):
        make_primitive(net, scan_layers="layer")
    with pytest.raises(errors.InvalidTypeError, match="takes the path"):
        make_primitive(net, scan_layers=True)
    net.layers[1].down.bias = net.first.bias
    with pytest.raises(errors.InvalidValueError, match=r"'layers.down.bias' is shared"):
        make_primitive(net, scan_layers="layers")
