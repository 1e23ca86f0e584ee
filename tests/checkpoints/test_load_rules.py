"""For a module of no library, a checkpoint gives what `load_state_dict` gives."""

import copy
import json
import os
import pickle
import struct
import warnings
import zipfile

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from jaxtorch_prim import errors, make_primitive
from jaxtorch_prim.checkpoints import sources
from support import assert_close


def saved(folder, state, name="model.safetensors"):
    save_file({key: value.contiguous().clone() for key, value in state.items()}, folder / name)
    return folder / name


def on_last_axis(name, struct):
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    return jax.NamedSharding(mesh, jax.P(*[None] * (struct.ndim - 1), *"x"[: struct.ndim]))


def check(module, state, path, meta=True):
    """Also checks that the module itself is left alone."""
    twin, before = copy.deepcopy(module), copy.deepcopy(module.state_dict())
    twin.load_state_dict(dict(state))
    expected = dict(twin.named_parameters()) | dict(twin.named_buffers())
    for wrapped in (module, *[copy.deepcopy(module).to("meta")] * meta):
        f = make_primitive(wrapped)
        for options in {"checkpoint": path}, {"checkpoint": path, "sharding": on_last_axis}:
            assert_close(f.params(**options) | f.buffers(**options), expected, 0, 0)
    assert_close(dict(module.state_dict()), dict(before), 0, 0)


def hooked(hook):
    layer = nn.Linear(4, 4)
    layer.register_load_state_dict_pre_hook(lambda module, state, prefix, *_: hook(state, prefix))
    return nn.Sequential(nn.Tanh(), layer)


def scaled_in_place(old):
    kept = old.clone()
    old[1:3].t().mul_(3)
    return old + kept


def filled(old):
    new = torch.zeros(4, 4)
    new[:2] = old[2:]
    return new


CONVERSIONS = {
    "renamed": lambda old: old,
    "transposed": lambda old: old.t(),
    "halves_swapped": lambda old: torch.cat(old.chunk(2, 1)[::-1], -1),
    "rows_stacked": lambda old: torch.stack([old[3], old[0], old[:, 1], old[2]], 1),
    "interleaved": lambda old: old.view(2, 2, 4).transpose(0, 1).reshape(4, 4),
    "rounded": lambda old: old.bfloat16(),
    "by_value": lambda old: old / old.abs().max().item() + old[old > 0].sum(),
    "through_numpy": lambda old: torch.tensor(np.flip(old.numpy()).copy()),
    "scaled_in_place": scaled_in_place,
    "filled": filled,
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_load_hook_converts_an_old_checkpoint(name, tmp_path):
    def hook(state, prefix):
        state[f"{prefix}weight"] = CONVERSIONS[name](state.pop(f"{prefix}old"))

    state = {"1.old": torch.randn(4, 4), "1.bias": torch.randn(4)}
    check(hooked(hook), copy.deepcopy(state), saved(tmp_path, state))


class Fused(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *_):
        self.weight.detach()[:2].copy_(state[f"{prefix}q"])
        self.weight.data[2:] += state[f"{prefix}k"]
        self.bias.data = state[f"{prefix}q"][0] * 2


class Unwrapping(nn.Linear):
    def load_state_dict(self, state):
        super().load_state_dict({key.removeprefix("module."): x for key, x in state.items()})


def test_a_module_that_loads_its_own_way(tmp_path):
    state = {"q": torch.randn(2, 4), "k": torch.randn(2, 4)}
    check(Fused(4, 4), state, path := saved(tmp_path, state), meta=False)
    with pytest.raises(errors.InvalidValueError, match="present values of 'weight'"):
        make_primitive(Fused(4, 4, device="meta")).params(checkpoint=path)
    state = {f"module.{key}": x for key, x in nn.Linear(4, 4).state_dict().items()}
    check(Unwrapping(4, 4), state, saved(tmp_path, state))
    layer, state = nn.Linear(4, 4), nn.Linear(4, 4).state_dict()
    layer.register_load_state_dict_post_hook(lambda x, _: (x.weight.data.clamp_(min=0), None)[1])
    check(layer, state, saved(tmp_path, state))


def test_torchs_own_rules_for_older_checkpoints(tmp_path):
    norm = nn.Sequential(nn.BatchNorm1d(4))
    state = {key: torch.rand(4) for key in norm.state_dict() if "num_batches" not in key}
    check(norm, state, saved(tmp_path, state))
    state = {"weight_g": torch.rand(4, 2), "weight_v": torch.rand(4, 2), "bias": torch.rand(4)}
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 4))
    layer.parametrizations.weight.original0.data = torch.ones(4, 2)
    check(layer, state, saved(tmp_path, state), meta=False)


def test_a_name_that_only_saving_changes_is_never_left_at_random(tmp_path):
    def rename(module, state, prefix, metadata):
        state[f"{prefix}kernel"] = state.pop(f"{prefix}weight")

    layer = nn.Linear(4, 4)
    layer.register_state_dict_post_hook(rename)
    with pytest.raises(errors.InvalidValueError, match=r"Missing: weight\n.*: kernel"):
        make_primitive(layer).params(checkpoint=saved(tmp_path, layer.state_dict()))


@pytest.mark.parametrize("form", ["zip", "legacy", "compressed", "shards"])
def test_files_from_torch_save(form, tmp_path):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    block = torch.randn(6, 6)
    state = net.state_dict() | {"0.weight": block[1:5, 2:].t(), "0.bias": block[0, :1].expand(4)}
    file = tmp_path / "pytorch_model.bin"
    if form == "shards":
        names = {key: f"pytorch_model-0000{int(key[0]) + 1}-of-00002.bin" for key in state}
        for name in set(names.values()):
            torch.save({key: x for key, x in state.items() if names[key] == name}, tmp_path / name)
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": names}))
    else:
        torch.save(state, file, _use_new_zipfile_serialization=form != "legacy")
    if form == "compressed":
        with zipfile.ZipFile(file) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    torch.save({"lr": 1.0}, tmp_path / "training_args.bin")
    try:
        torch.load(file, weights_only=True) if form == "legacy" else None
    except pickle.UnpicklingError:  # Newer versions of torch read that format only if trusted.
        with pytest.raises(errors.InvalidValueError, match="old format"):
            check(net, state, tmp_path)
    else:
        check(net, state, tmp_path)


def test_a_pickle_that_is_no_state_dict(tmp_path):
    f, file = make_primitive(layer := nn.Linear(2, 2)), tmp_path / "net.pt"
    torch.save(layer, file)
    with pytest.raises(errors.InvalidValueError, match="could run any code"):
        f.params(checkpoint=file)
    torch.save([layer.weight], file)
    with pytest.raises(errors.InvalidValueError, match="holds a list"):
        f.params(checkpoint=tmp_path)
    torch.save(layer.state_dict(), file)
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(errors.InvalidValueError, match="cut off"):
        f.params(checkpoint=file)


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model", "net"])
def test_the_plain_file_is_read_and_not_its_variant(stem, tmp_path):
    state = nn.Linear(4, 4).state_dict()
    saved(tmp_path, {key: x.half() for key, x in state.items()}, f"{stem}.fp16.safetensors")
    saved(tmp_path, state, f"{stem}.safetensors")
    check(nn.Linear(4, 4), state, tmp_path)


def test_a_file_larger_than_memory(tmp_path):
    """The file is sparse, so it takes no room on the disk either."""
    size = 2 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    weight = torch.randn(2, 2)
    header = json.dumps(
        {
            "spare": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]},
            "weight": {"dtype": "F32", "shape": [2, 2], "data_offsets": [size, size + 16]},
        }
    ).encode()
    with open(path := tmp_path / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.seek(size, 1)
        file.write(weight.numpy().tobytes())
    with pytest.warns(UserWarning, match="spare"):
        found = make_primitive(nn.Linear(2, 2, bias=False)).params(checkpoint=path, strict=False)
    path.unlink()
    assert_close(found, {"weight": weight}, 0, 0)


def test_a_tensor_larger_than_the_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_BLOCK_BYTES", 16)
    state = nn.Conv1d(6, 10, 14).bfloat16().state_dict()
    check(nn.Conv1d(6, 10, 14), state, saved(tmp_path, state))


def test_without_strict_one_warning_lists_both(tmp_path):
    net, state = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), {"0.weight": torch.eye(2)}
    f, path = make_primitive(net), saved(tmp_path, state | {"spare": torch.ones(1)})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(f.params(checkpoint=path, strict=False), f.params() | state, 0, 0)
    [warning] = caught
    assert "Missing: 0.bias, 1.weight, 1.bias\n  Not in the module: spare" in str(warning.message)
    assert warning.filename == __file__
    with pytest.warns(UserWarning, match=r"Missing: 1\.running_mean, 1\.running_var\n"):
        assert_close(f.buffers(checkpoint=path, strict=False), f.buffers(), 0, 0)
    with pytest.raises(errors.InvalidValueError, match=r"0.weight is float32\[3\]"):
        f.params(checkpoint=saved(tmp_path, {"0.weight": torch.ones(3)}, "a"), strict=False)
    net[1].to("meta")
    with pytest.raises(errors.InvalidValueError, match=r"lacks 1.weight, 1.bias, and .* meta"):
        f.params(checkpoint=path, strict=False)


def test_a_quantised_weight_is_not_cast_without_its_scale(tmp_path):
    state = {"weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "weight_scale": torch.ones(1)}
    f = make_primitive(nn.Linear(2, 2, bias=False))
    with pytest.raises(errors.InvalidValueError, match="weight is float8_e4m3fn"):
        f.params(checkpoint=saved(tmp_path, state), strict=False)


class WithExtraState(nn.Linear):
    def __init__(self, scale):
        super().__init__(4, 4)
        self.settings = {"scale": scale}

    def get_extra_state(self):
        return self.settings

    def set_extra_state(self, state):
        self.settings.update(state)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_extra_state_must_be_the_modules_own(kind, tmp_path):
    torch.save((layer := WithExtraState(kind(5.0))).state_dict(), path := tmp_path / "net.pt")
    found = make_primitive(WithExtraState(kind(5.0))).params(checkpoint=path)
    assert_close(found, dict(layer.named_parameters()), 0, 0)
    with pytest.raises(errors.InvalidValueError, match="extra state of the module"):
        make_primitive(other := WithExtraState(kind(1.0))).params(checkpoint=path)
    assert other.settings == {"scale": 1.0}


def test_an_attribute_that_a_load_hook_sets_must_be_the_modules_own(tmp_path):
    def hook(module, state, prefix, *_):
        module.scale, module.cache = state.pop(f"{prefix}scale"), None

    net = nn.Sequential(nn.Linear(4, 4))
    net[0].scale, net[0].cache = torch.ones(1), "old"
    net[0].register_load_state_dict_pre_hook(hook)
    path = saved(tmp_path, state := net.state_dict() | {"0.scale": torch.zeros(1)})
    with pytest.raises(errors.InvalidValueError, match="attribute 'scale' of '0'"):
        make_primitive(net).params(checkpoint=path)
    net[0].scale = torch.zeros(1)
    check(net, state, path, meta=False)


@pytest.mark.filterwarnings("error:The checkpoint that")
def test_a_call_without_the_checkpoints_buffers_warns(tmp_path):
    state = nn.BatchNorm1d(2).state_dict() | {"running_mean": torch.ones(2)}
    f, x = make_primitive(nn.BatchNorm1d(2).eval()), np.ones((1, 2), np.float32)
    path, message = saved(tmp_path, state), r"'running_mean'.*f.buffers\(checkpoint="
    with pytest.warns(UserWarning, match=message):
        f.apply_stateful(f.params(checkpoint=path), f.buffers(), x)
    buffers = f.buffers(checkpoint=path)
    with pytest.warns(UserWarning, match=message):
        jax.jit(f.eval().apply)(f.params(checkpoint=path), x)
    assert_close(f.apply_stateful(f.params(checkpoint=path), buffers, x)[0], 0 * x)
    f.load(params := f.params(checkpoint=path), buffers)
    assert_close(f.apply(params, x), 0 * x)
