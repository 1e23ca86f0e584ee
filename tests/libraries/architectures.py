"""The configurations of tiny models of many architectures, with a batch for each."""

import jax.numpy as jnp
import transformers
from torch import nn

from support import DEVICE, normal

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FEED_FORWARD = {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
DECODER = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_start_token_id": 1}
T5 = {"d_kv": 8, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
PATCHES = {"image_size": 16, "patch_size": 8}

PLAIN = "llama mistral qwen2 qwen3 gemma gemma2 olmo olmo2 phi phi3 gpt2 gpt_neox stablelm cohere"
CAUSAL = {
    **{name: {} for name in [*PLAIN.split(), "starcoder2", "granite", "gpt_bigcode"]},
    "opt": {"ffn_dim": 8, "word_embed_proj_dim": 16},
    "gptj": {"rotary_dim": 4},
    "mixtral": {"num_local_experts": 4, **EXPERTS},
    "qwen3_moe": {"num_experts": 4, **EXPERTS},
    "mamba": {"state_size": 2},
}
MASKED = {
    **{name: {} for name in ["bert", "roberta", "deberta-v2", "mpnet", "roformer"]},
    "albert": {"embedding_size": 8},
    "electra": {"embedding_size": 8},
    "distilbert": {"hidden_dim": 8},
}
SEQUENCE_TO_SEQUENCE = {
    **dict.fromkeys(["bart", "mbart", "pegasus"], FEED_FORWARD | DECODER),
    "t5": T5,
}
VISION = {
    **dict.fromkeys(["vit", "vit_msn", "dinov2"], PATCHES),
    "convnext": {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2},
    "resnet": {"hidden_sizes": [8, 8], "depths": [1, 1], "embedding_size": 4},
}

IDS = jnp.array([[3, 9, 4, 20, 2], [7, 5, 2, 0, 0]])
TEXT = {"input_ids": IDS, "attention_mask": (IDS > 0) * 1, "labels": jnp.where(IDS > 0, IDS, -100)}
IMAGES = {"pixel_values": normal(2, 3, 16, 16), "labels": jnp.array([0, 1])}
FAMILIES = [
    (transformers.AutoModelForCausalLM, CAUSAL, TEXT),
    (transformers.AutoModelForMaskedLM, MASKED, TEXT),
    (transformers.AutoModelForSeq2SeqLM, SEQUENCE_TO_SEQUENCE, TEXT),
    (transformers.AutoModelForImageClassification, VISION, IMAGES),
]


def without_dropout(model):
    """JAX's key and torch's generator would give other masks."""
    for part in model.modules():
        for name, value in vars(part).items():
            is_rate = "drop" in name or (name == "p" and isinstance(part, nn.Dropout))
            if is_rate and isinstance(value, float):
                setattr(part, name, 0.0)
    return model.to(DEVICE).train()


NARROW = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
NOISY = {"sample": normal(2, 4, 8, 8), "timestep": jnp.array([3, 500])}
DIFFUSERS = {
    "UNet2DModel": (
        {
            **NARROW,
            "in_channels": 4,
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        NOISY,
    ),
    "UNet2DConditionModel": (
        {
            **NARROW,
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "cross_attention_dim": 8,
            "attention_head_dim": 2,
        },
        NOISY | {"encoder_hidden_states": normal(2, 3, 8)},
    ),
    "AutoencoderKL": (
        {"block_out_channels": (8,), "norm_num_groups": 4},
        {"sample": normal(2, 3, 8, 8)},
    ),
}


# Models whose layers are not all alike, or whose checkpoints are converted in other ways.
LATENT = {"kv_lora_rank": 4, "q_lora_rank": 4, "v_head_dim": 8}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 4}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
IRREGULAR = {
    "deepseek_v3": LATENT | ROUTED | EXPERTS,
    "gemma3_text": {"sliding_window": 2, "sliding_window_pattern": 3},
    "modernbert": {"local_attention": 2, "cls_token_id": 1, "sep_token_id": 2},
}
DIT = {"num_attention_heads": 2, "attention_head_dim": 4, "in_channels": 4, "sample_size": 8}
DIT |= {"num_embeds_ada_norm": 10, "norm_num_groups": 4}

# By name: the class with a head, the configuration's options, and a batch.
TRANSFORMERS = {
    name: (head, options, batch)
    for head, models, batch in FAMILIES
    for name, options in models.items()
}
for name, options in IRREGULAR.items():
    TRANSFORMERS[name] = FAMILIES[name == "modernbert"][0], options, TEXT


def tiny(name, **changes):
    head, options, _ = TRANSFORMERS[name]
    return head.from_config(transformers.AutoConfig.for_model(name, **SIZES | options | changes))
