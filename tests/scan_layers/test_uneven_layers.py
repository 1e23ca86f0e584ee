"""`scan_layers=` on layers that are not all alike, and on models that look inside them."""

import copy
import re

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from jaxtorch_prim import errors, make_primitive
from support import DEVICE, assert_close, normal, tensor


class Block(nn.Module):
    """The letter chooses its kind. b differs from a in an attribute, and c and d in their parts."""

    loss = 0

    def __init__(self, letter):
        super().__init__()
        self.gain, width = -0.7 if letter == "b" else 0.5, 6 if letter == "c" else 8
        self.up, self.down = nn.Linear(4, width), nn.Linear(width, 4)
        self.norm = nn.BatchNorm1d(4) if letter == "d" else nn.Identity()

    def forward(self, x, shift=0, power=1):
        hidden = self.up(self.norm(x) + shift).tanh()
        self.loss = hidden.square().mean()
        return x + self.gain * self.down(hidden) ** power


def plain(net, x):
    for layer in net.layers:
        x = layer(x)
    return x


class Net(nn.Module):
    def __init__(self, letters, loop=plain):
        super().__init__()
        self.first, self.loop = nn.Linear(4, 4), loop
        self.layers = nn.ModuleList(map(Block, letters))
        self.to(DEVICE)

    def forward(self, x):
        return self.loop(self, self.first(x))


def check(net, **options):
    """Returns the wrapper. It is compared with PyTorch in its value, gradients and buffers."""
    twin, x = copy.deepcopy(net), normal(8, 4)
    expected = twin(tensor(x)).sin().sum()
    gradients = torch.autograd.grad(expected, [*twin.parameters()], materialize_grads=True)
    f = make_primitive(net, scan_layers="layers", **options)

    def loss(params):
        y, buffers = f.apply_stateful(params, f.buffers(), x)
        return jnp.sin(y).sum(), buffers

    (value, buffers), found = jax.jit(jax.value_and_grad(loss, has_aux=True))(f.params())
    f.load(found, buffers)
    found = value, [*net.parameters()], [*net.buffers()]
    assert_close(found, (expected, [*gradients], [*twin.buffers()]), 1e-4, 1e-5)
    return f


def scans(f):
    """The length and the period of each scan, and 1 for each layer that runs alone."""
    text = f.eval().explain(normal(8, 4))
    found = re.findall(r"^(?:A scan over the (\d+) (?:.*, (\d+) in each)?|Layer \d)", text, re.M)
    return [(int(length), int(period or 1)) if length else 1 for length, period in found]


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("aabaabaa", [(6, 3), (2, 1)]),
        ("dadadd", [(4, 2), (2, 1)]),
    ],
)
def test_patterns(letters, expected):
    assert scans(check(Net(letters))) == expected


@pytest.mark.parametrize("backend", ["eager", "xla"])
def test_other_backends(backend):
    check(Net("cdd"), backend=backend)


def test_each_group_has_its_own_names():
    f = make_primitive(Net("dccaaa"), scan_layers="layers")
    shapes = {name: x.shape for name, x in f.params().items() if name.endswith("up.bias")}
    assert shapes.pop("layers.0.up.bias") == (8,)
    assert shapes == {"layers.1+.up.bias": (2, 6), "layers.up.bias": (3, 8)}


def alternating_arguments(net, x):
    shifts = x.sin(), net.first.bias.cos()
    for i, layer in enumerate(net.layers):
        x = layer(x, shifts[i % 2], power=1 + i % 2)
    return x


def rewritten_argument(net, x):
    shift, other = x.sin(), x.cos()
    for i, layer in enumerate(net.layers):
        x = layer(x, other if i % 2 else shift)
        if i == 3:
            shift.mul_(3)
    return x


def argument_from_a_result(net, x):
    shift = x
    for i, layer in enumerate(net.layers):
        x = layer(x, shift) if i % 2 else layer(x)
        shift = shift if i else x.sin()
    return x


def first_layers_frozen(net, x):
    start = x
    for i, layer in enumerate(net.layers):
        with torch.set_grad_enabled(i >= 2):
            x = layer(x)
    return x + start


def kept_losses(net, x):
    total = 0
    for layer in net.layers:
        x = layer(x)
        total = total + layer.loss
    return x * total + net.layers[1].loss


def hooked(net, x):
    seen = []

    def note(part, args, kwargs, y):
        seen.append(y.sum() * args[0].mean())

    hooks = [layer.up.register_forward_hook(note, with_kwargs=True) for layer in net.layers]
    x = plain(net, x)
    for hook in hooks:
        hook.remove()
    return x + sum(i * y for i, y in enumerate(seen)) / 100


def every_layers_weight(net, x):
    return plain(net, x) + sum(p.square().mean() for p in net.layers.parameters())


NEED_SIX = rewritten_argument, argument_from_a_result


@pytest.mark.parametrize(
    "loop",
    [
        *NEED_SIX,
        *(first_layers_frozen, hooked, every_layers_weight),
    ],
)
def test_models(loop):
    check(Net("a" * (6 if loop in NEED_SIX else 4), loop))


def test_inner_values_of_layers_that_differ():
    check(Net("cabab", kept_losses))


def test_modes_that_differ():
    net = Net("dddd")
    net.layers[1].eval(), net.layers[3].eval()
    check(net)


def test_a_hook_from_before_the_call_acts_once_and_is_seen():
    def loop(net, x):
        net.seen.clear()
        return plain(net, x) + sum(net.seen)

    net, x = Net("aaa", loop), normal(8, 4)
    net.seen = seen = []
    for layer in net.layers:
        layer.up.register_forward_hook(lambda part, args, y: 2 * y)
        layer.up.register_forward_hook(lambda part, args, y: seen.append(y.mean()))
    found = jax.jit(make_primitive(net, scan_layers="layers"))(x)
    assert_close(found, net(tensor(x)), 1e-4, 1e-5)


def test_an_inner_value_that_the_layer_overwrites_is_refused():
    class Overwriting(Block):
        def forward(self, x):
            return self.down(self.up(x).relu_())

    net = Net("", hooked)
    net.layers.extend(Overwriting("a").to(DEVICE) for _ in range(3))
    with pytest.raises(errors.UnsupportedCodeError, match="which the layer then writes to"):
        jax.jit(make_primitive(net, scan_layers="layers"))(normal(8, 4))


def test_a_first_layer_that_changes_the_shape():
    def loop(net, x):
        y = x[:1]
        for layer in net.layers:
            y = layer(y, x)
        return y

    assert scans(check(Net("aaa", loop))) == [1, (2, 1)]


@pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")
def test_data_parallel():
    check(Net("aaaa", alternating_arguments), data_parallel=True)


def test_the_program_does_not_grow_with_depth():
    def size(letters):
        f = make_primitive(Net(letters), scan_layers="layers", backend="xla")
        return jax.jit(f.apply).lower(f.params(), normal(8, 4)).as_text().count("dot_general")

    assert size("ab" * 2) == size("ab" * 6)


def caught(number):
    try:
        return float(number)
    except Exception:
        return 0.0


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda x, number: x, [(4, 1)]),
        (lambda x, number: torch.add(x, x, alpha=number), [(2, 1), (2, 1)]),
        (lambda x, number: x + len(f"{number}"), [(2, 1), (2, 1)]),
        (lambda x, number: x + caught(number), [(2, 1), (2, 1)]),
    ],
)
def test_a_number_tells_layers_apart_only_if_it_is_used(use, expected):
    class Numbered(nn.Linear):
        def forward(self, x):
            return use(super().forward(x), self.number)

    net, x = Net(""), normal(8, 4)
    for number in 1, 1, 10, 10:
        net.layers.append(Numbered(4, 4, device=DEVICE))
        net.layers[-1].number = number
    f = make_primitive(net, scan_layers="layers")
    assert_close(f(x), net(tensor(x)), 1e-4, 1e-5)
    assert scans(f) == expected
