"""For a transformers or diffusers model, a checkpoint gives what `from_pretrained` gives."""

import diffusers
import jax
import jax.numpy as jnp
import peft
import pytest
import torch
import transformers
from architectures import DIFFUSERS, DIT, IDS, SIZES, tiny
from comparing import as_torch, close
from safetensors.torch import load_file, save_file

from jaxtorch_prim import errors, make_primitive
from support import DEVICE, assert_close, normal

pytestmark = pytest.mark.filterwarnings("error:.*differs from the module")


def randomised(model):
    """Otherwise all the biases would be equal, and could be mixed up unseen."""
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    return model


def weights_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def check(kind, folder, **options):
    expected = kind.from_pretrained(folder)
    with torch.device("meta"):
        is_diffusers = issubclass(kind, diffusers.ModelMixin)
        model = kind.from_config(expected.config) if is_diffusers else kind(expected.config)
    f, options = make_primitive(model.eval()), {"checkpoint": folder, **options}
    assert_close(f.params(**options) | f.buffers(**options), weights_of(expected), 0, 0)
    assert all(tensor.is_meta for tensor in weights_of(model).values())
    return f, model, expected.to(DEVICE)


def rewrite(file, rename):
    save_file({rename(key): x for key, x in load_file(file).items()}, file, {"format": "pt"})


# Those whose weights are merged, renamed, tied or left out as they are saved.
@pytest.mark.parametrize(
    "name", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_neox", "vit", "t5", "pegasus", "resnet"]
)
def test_what_save_pretrained_writes(name, tmp_path):
    model = randomised(tiny(name, num_hidden_layers=2))
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    check(type(model), tmp_path)


def test_a_model_of_several_models(tmp_path):
    vision = {**SIZES, "model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(vision_config=vision, text_config=SIZES, image_token_id=3)
    randomised(transformers.LlavaForConditionalGeneration(config)).save_pretrained(tmp_path)
    check(transformers.LlavaForConditionalGeneration, tmp_path)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_each_device_gets_its_part_of_merged_experts(axis, tmp_path):
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    randomised(tiny("mixtral", num_local_experts=12)).save_pretrained(tmp_path)

    def sharding(name, struct):
        return jax.NamedSharding(mesh, jax.P(*[None] * axis, "x") if struct.ndim == 3 else jax.P())

    check(transformers.MixtralForCausalLM, tmp_path, sharding=sharding)


def test_a_prefix_old_names_and_an_unused_head(tmp_path):
    randomised(tiny("gpt2")).transformer.save_pretrained(tmp_path)
    check(transformers.GPT2LMHeadModel, tmp_path)
    randomised(transformers.BertForPreTraining(tiny("bert").config)).save_pretrained(tmp_path)
    rewrite(tmp_path / "model.safetensors", lambda key: key.replace("Norm.weight", "Norm.gamma"))
    check(transformers.BertModel, tmp_path)
    check(transformers.BertForMaskedLM, tmp_path)


def test_layers_that_the_model_lacks_are_skipped_with_a_warning(tmp_path):
    tiny("llama", num_hidden_layers=2).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"Not in the module: model\.layers\.1\."):
        make_primitive(tiny("llama").model).params(checkpoint=tmp_path)


def test_a_new_head(tmp_path):
    encoder = randomised(transformers.BertModel(tiny("bert").config))
    encoder.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.BertForSequenceClassification(encoder.config)
    f = make_primitive(model)
    with pytest.raises(errors.InvalidValueError, match=r"classifier.bias\n.*strict=False"):
        f.params(checkpoint=tmp_path)
    with pytest.raises(errors.InvalidValueError, match=r"lacks classifier.weight, classifier.bias"):
        f.params(checkpoint=tmp_path, strict=False)
    model.classifier = torch.nn.Linear(16, 2)
    with pytest.warns(UserWarning, match=r"Missing: classifier.weight, classifier.bias\n"):
        found = f.params(checkpoint=tmp_path, strict=False)
    model.bert = encoder
    assert_close(found, dict(model.named_parameters()), 0, 0)


def test_an_adapter_reads_its_base_and_its_own_file(tmp_path):
    config = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    (base := randomised(tiny("llama"))).save_pretrained(tmp_path / "base")
    tuned = peft.get_peft_model(base, peft.LoraConfig(**config))
    fresh = peft.get_peft_model(tiny("llama"), peft.LoraConfig(**config))
    f = make_primitive(fresh)
    with pytest.warns(UserWarning, match=r"Missing: \S*lora_A\S*, \S*lora_B\S*\n"):
        found = f.params(checkpoint=tmp_path / "base", strict=False)
    own = {name: x for name, x in fresh.named_parameters() if "lora" in name}
    assert_close(found, dict(tuned.named_parameters()) | own, 0, 0)
    randomised(tuned).save_pretrained(tmp_path / "adapter")
    found = f.params(checkpoint=tmp_path / "adapter", trainable=True)
    assert_close(found, {n: x for n, x in tuned.named_parameters() if x.requires_grad}, 0, 0)


@pytest.mark.parametrize("name", ["gemma3_text", "bert"])
def test_a_meta_model_runs_as_it_is(name, tmp_path):
    (model := randomised(tiny(name))).save_pretrained(tmp_path)
    _, model, expected = check(type(model), tmp_path)
    f = make_primitive(model, method=lambda model, ids: model(ids).logits)
    params, logits = f.params(checkpoint=tmp_path), expected(as_torch(IDS)).logits
    for _ in range(3):  # Later direct calls take a quicker path.
        close(f.apply(params, IDS), logits)
    close(jax.jit(f.apply)(params, IDS), logits)
    f.load(params)
    assert_close(weights_of(model), weights_of(expected), 0, 0)


@pytest.mark.parametrize("name", DIFFUSERS)
def test_diffusers(name, tmp_path):
    kind = getattr(diffusers, name)
    model = randomised(kind(**DIFFUSERS[name][0]))
    model.save_pretrained(tmp_path)
    model.half().save_pretrained(tmp_path, variant="fp16")
    if name == "AutoencoderKL":  # As Stable Diffusion's was published.
        file = tmp_path / "diffusion_pytorch_model.safetensors"
        rewrite(file, lambda key: key.replace("to_q", "query").replace("to_out.0", "proj_attn"))
    check(kind, tmp_path)


def test_a_meta_model_of_diffusers_runs_as_it_is(tmp_path):
    randomised(diffusers.DiTTransformer2DModel(**DIT, num_layers=1)).save_pretrained(tmp_path)
    f, _, expected = check(diffusers.DiTTransformer2DModel, tmp_path)
    batch = normal(2, 4, 8, 8), jnp.array([3, 500]), jnp.array([1, 2])
    found = jax.jit(f.apply)(f.params(checkpoint=tmp_path), *batch).sample
    close(found, expected(*map(as_torch, batch)).sample)


def test_diffusers_prefers_shards_to_an_older_whole_file(tmp_path):
    for size in "1GB", "8KB":
        model = randomised(diffusers.DiTTransformer2DModel(**DIT, num_layers=1))
        model.save_pretrained(tmp_path, max_shard_size=size)
    check(diffusers.DiTTransformer2DModel, tmp_path)


def adapted(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"], **options))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"trainable_token_indices": [1, 2]}])
def test_an_adapter_is_read_by_pefts_rules(options, tmp_path):
    (tuned := randomised(adapted(tiny("llama"), **options))).save_pretrained(tmp_path)
    trained = {name: x for name, x in tuned.named_parameters() if x.requires_grad}
    torch.save(trained, tmp_path / "own_names.pt")
    f = make_primitive(adapted(tiny("llama"), **options))
    for path in tmp_path, tmp_path / "own_names.pt":
        assert_close(f.params(checkpoint=path, trainable=True), trained, 0, 0)


def test_an_adapter_with_weights_that_its_layers_share(tmp_path):
    tuned, fresh = (peft.get_peft_model(tiny("llama"), peft.VeraConfig(r=2)) for _ in range(2))
    randomised(tuned).save_pretrained(tmp_path)
    found = make_primitive(fresh).params(checkpoint=tmp_path, trainable=True)
    assert_close(found, {n: x for n, x in tuned.named_parameters() if x.requires_grad}, 0, 0)


def test_an_adapter_beside_the_base_is_never_left_out(tmp_path):
    (base := randomised(tiny("llama"))).save_pretrained(tmp_path)
    adapted(base, init_lora_weights=False).save_pretrained(tmp_path)
    with pytest.raises(errors.InvalidValueError, match="adapter beside"):
        make_primitive(tiny("llama")).params(checkpoint=tmp_path)
    make_primitive(tiny("llama")).params(checkpoint=tmp_path / "model.safetensors")
    expected = dict(type(base).from_pretrained(tmp_path).named_parameters())
    wrapped = adapted(tiny("llama")).to("meta")
    found = make_primitive(wrapped).params(checkpoint=tmp_path)
    assert_close(found, {f"base_model.model.{name}": x for name, x in expected.items()}, 0, 0)
    assert_close(
        make_primitive(wrapped.get_base_model()).params(checkpoint=tmp_path), expected, 0, 0
    )


def test_a_base_that_the_adapter_has_changed_is_not_overwritten(tmp_path):
    (base := tiny("llama")).save_pretrained(tmp_path)
    f = make_primitive(adapted(base, init_lora_weights="pissa"))
    with pytest.raises(errors.InvalidValueError, match="init_lora_weights='pissa'"):
        f.params(checkpoint=tmp_path, strict=False)
