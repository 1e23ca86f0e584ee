"""Modules on the meta device, and weights that come from safetensors files."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from jaxtorch_prim import errors, make_primitive
from support import DEVICE, assert_close, normal, tensor


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.register_buffer("scale", torch.tensor(2.0, device="cpu"), persistent=False)
        self.eval()

    def forward(self, x):
        return self.last(self.norm(self.first(x.to(self.first.weight.dtype)))) * self.scale


def on_meta(**options):
    with torch.device("meta"):
        return make_primitive(module := Net(), **options), module


def state_of(module):
    return {name: value.cpu().clone() for name, value in module.state_dict().items()}


def saved(folder, state, name="model.safetensors"):
    save_file(state, folder / name)
    return folder / name


def saved_in_shards(folder, state):
    names = {key: f"net-0000{i % 2 + 1}-of-00002.safetensors" for i, key in enumerate(state)}
    for name in set(names.values()):
        saved(folder, {key: state[key] for key in state if names[key] == name}, name)
    index = json.dumps({"weight_map": names})
    (folder / "net.safetensors.index.json").write_text(index, encoding="utf-8-sig")
    return folder


@pytest.mark.parametrize("save", [saved, saved_in_shards])
@pytest.mark.parametrize("dropped", ["first.weight", "last.weight", None])
def test_a_checkpoint_gives_what_the_module_would(save, dropped, tmp_path):
    real, (f, _) = make_primitive(net := Net()), on_meta()
    path = save(tmp_path, {name: x for name, x in state_of(net).items() if name != dropped})
    assert_close(f.params(checkpoint=path), real.params(), 0, 0)
    assert_close(f.buffers(checkpoint=str(tmp_path)), real.buffers(), 0, 0)


def test_a_meta_module_trains_and_is_filled_by_load(any_backend, tmp_path):
    net, (f, module), x = Net().to(DEVICE), on_meta(backend=any_backend), normal(3, 4)
    path = saved(tmp_path, state_of(net))
    params, buffers = f.params(checkpoint=path), f.buffers(checkpoint=path)
    net(tensor(x)).sum().backward()
    found = jax.jit(jax.grad(lambda p: f.apply_stateful(p, buffers, x)[0].sum()))(params)
    assert_close(found, {name: p.grad for name, p in net.named_parameters()})
    f.load(params, buffers)
    assert module.last.weight is module.first.weight and module.first.weight.requires_grad
    assert_close(state_of(module), state_of(net), 0, 0)
    module.to(DEVICE)
    assert_close(f(x), net(tensor(x)))


def test_only_a_meta_tensor_that_the_call_needs_is_an_error(any_backend):
    params, x = make_primitive(Net()).params(), normal(3, 4)
    f, _ = on_meta(backend=any_backend)
    with pytest.raises(errors.UnsupportedCodeError, match=r"buffer 'norm.running_mean'.* meta"):
        f.apply(params, x)
    with pytest.raises(errors.InvalidValueError, match=r"'first.weight' is on the meta device"):
        f.params()
    f, _ = on_meta(backend=any_backend, method=lambda net, x: net.first(x))
    assert_close(f.apply(params, x), x @ params["first.weight"].T + params["first.bias"])
    hidden = torch.ones(4, device="meta")
    with pytest.raises(errors.UnsupportedCodeError, match="a tensor on the meta device"):
        make_primitive(lambda x: x * hidden, backend=any_backend)(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_another_float_dtype_is_cast(dtype, tmp_path):
    state = state_of(Net().to(dtype))
    found = on_meta()[0].params(checkpoint=saved(tmp_path, state))["first.bias"]
    assert found.dtype == jnp.float32
    assert_close(found, state["first.bias"].float(), 0, 0)


@pytest.mark.parametrize("from_file", [False, True])
def test_each_device_gets_its_part(from_file, tmp_path):
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))
    f, whole = make_primitive(net := Net()), jax.NamedSharding(mesh, jax.P())
    path = saved(tmp_path, state_of(net)) if from_file else None

    def rule(name, struct):
        return jax.NamedSharding(mesh, jax.P(*("y", "x")[: struct.ndim]))

    with jax.set_mesh(mesh):
        found = f.params(checkpoint=path, sharding=rule)
    assert_close(jax.tree.map(jnp.copy, found), f.params(), 0, 0)
    assert all(array.sharding == rule(name, array) for name, array in found.items())
    assert f.buffers(checkpoint=path, sharding=whole)["norm.num_batches_tracked"].sharding == whole
    address = found["first.bias"].addressable_data(0).unsafe_buffer_pointer()
    negated = jax.jit(jnp.negative, donate_argnums=0)(found["first.bias"])
    assert negated.addressable_data(0).unsafe_buffer_pointer() == address
    with pytest.raises(errors.InvalidValueError, match=r"'first.bias' has shape \(4,\)"):
        f.params(checkpoint=path, sharding=rule("", np.ones((2, 2))))
    with pytest.raises(errors.InvalidTypeError, match="NamedSharding"):
        f.params(checkpoint=path, sharding=jax.P("x"))


def test_names_that_do_not_fit_are_listed(tmp_path):
    f, state = on_meta()[0], state_of(Net())
    wrong = state | {"spare": torch.ones(1), "norm.bias": torch.ones(5)}
    wrong["norm.weight"] = torch.ones(4, dtype=torch.int8)
    del wrong["last.bias"]
    listed = r"Missing: last.bias\n.*: spare\n.*norm.weight is int8.*norm.bias is float32\[5\]"
    listed += r".*\n.*strict=False"
    with pytest.raises(errors.InvalidValueError, match=listed):
        f.params(checkpoint=saved(tmp_path, wrong))
    with pytest.raises(errors.InvalidValueError, match=r"prefix 'a.b.', which the checkpoint's"):
        f.params(checkpoint=saved(tmp_path, {f"a.b.{name}": x for name, x in state.items()}))
    with pytest.raises(errors.InvalidValueError, match=r"prefix '0.', which the module's"):
        make_primitive(nn.Sequential(Net())).params(checkpoint=saved(tmp_path, state))
    with pytest.raises(errors.InvalidValueError, match=r"ties 'first.weight' to 'last.weight'"):
        f.params(checkpoint=saved(tmp_path, state | {"last.weight": torch.ones(4, 4)}))


@pytest.mark.parametrize("name", ["net-00002-of-00002.safetensors", "net.safetensors.index.json"])
@pytest.mark.parametrize("kept", [0, 20, -3, None])
def test_a_cut_off_or_missing_file_is_named(name, kept, tmp_path):
    file = saved_in_shards(tmp_path, state_of(Net())) / name
    file.unlink() if kept is None else file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(errors.InvalidValueError, match=f"{name} is missing, cut off|neither"):
        on_meta()[0].params(checkpoint=tmp_path)


def test_a_path_that_is_no_one_checkpoint(tmp_path):
    f, state = on_meta()[0], state_of(Net())
    with pytest.raises(errors.InvalidValueError, match="does not exist"):
        f.params(checkpoint=tmp_path / "other")
    with pytest.raises(errors.InvalidTypeError, match="load_state_dict"):
        f.params(checkpoint=state)
    saved(tmp_path, state, "a.safetensors"), saved(tmp_path, state, "b.safetensors")
    with pytest.raises(errors.InvalidValueError, match=r"a.safetensors, b.safetensors"):
        f.params(checkpoint=tmp_path)
