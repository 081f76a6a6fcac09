"""Small random checkpoints saved by transformers, token sequences for them, and a measure of error in logits."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

VOCAB_SIZE = 1009

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 256}
# The default special ids lie outside the small vocabulary.
SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# The tests' contexts span several of the periods by which queries are scaled.
MINISTRAL3_ROPE = YARN_ROPE | {
    "factor": 16.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
PARTIAL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
# As in Qwen3.5's published configs.
MULTIMODAL_ROPE = PARTIAL_ROPE | {"rope_theta": 1e7, "mrope_interleaved": True, "mrope_section": [11, 11, 10]}
QWEN_VISION = {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 4}
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
WINDOWS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"],
    "sliding_window": 70,
}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA4_ROPE = GEMMA_ROPE | {
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
}
GEMMA4 = WINDOWS | {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 10.0,
}
SMOLLM3 = {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]} | SPECIAL_IDS


@dataclasses.dataclass(frozen=True)
class Recipe:
    model_type: str
    heads: int
    kv_heads: int
    head_dim: int
    hidden_size: int
    tied: bool = False
    dtype: torch.dtype = torch.bfloat16
    sharded: bool = False
    rope: dict[str, Any] | None = None
    context: int = 1024
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # further keys of the config
    fused: bool = False  # one tensor for all the experts of a layer
    multimodal: str | None = None  # the type of a model that holds this one beside a vision encoder


RECIPES = {
    "qwen3": Recipe("qwen3", 8, 2, 128, 192, tied=True, context=8192),
    "qwen3_yarn_sharded": Recipe("qwen3", 20, 1, 64, 136, sharded=True, rope=YARN_ROPE),
    "qwen2": Recipe("qwen2", 7, 1, 64, 448),
    "qwen2_fp16": Recipe("qwen2", 2, 2, 128, 256, tied=True, dtype=torch.float16),
    "llama": Recipe("llama", 9, 3, 64, 144),
    "llama3_fp32": Recipe("llama", 4, 2, 128, 128, dtype=torch.float32, rope=LLAMA3_ROPE),
    "smollm3": Recipe("smollm3", 4, 1, 128, 512, tied=True, settings=SMOLLM3),
    "mistral": Recipe("mistral", 4, 2, 128, 160, settings={"sliding_window": None}),
    "phi3": Recipe("phi3", 6, 2, 64, 384, settings=SPECIAL_IDS),
    "phi3_partial_rotary": Recipe("phi3", 2, 1, 128, 256, rope=PARTIAL_ROPE, settings=SPECIAL_IDS),
    "ministral3": Recipe("ministral3", 4, 2, 128, 192, rope=MINISTRAL3_ROPE),
    "mistral3": Recipe("mistral", 4, 2, 64, 128, tied=True, settings={"sliding_window": None}, multimodal="mistral3"),
    "devstral2": Recipe("ministral3", 4, 1, 128, 256, rope=MINISTRAL3_ROPE, multimodal="mistral3"),
    "qwen3_5": Recipe(
        "qwen3_5_text", 6, 1, 256, 192, tied=True, rope=MULTIMODAL_ROPE, settings=HYBRID, multimodal="qwen3_5"
    ),
    # The roots of Gemma's hidden sizes are whole, so the scale of its embeddings is the same in float32.
    "gemma3": Recipe("gemma3_text", 4, 2, 256, 256, tied=True, rope=GEMMA_ROPE, settings=WINDOWS, multimodal="gemma3"),
    "gemma3_text": Recipe(
        "gemma3_text", 6, 1, 128, 144, tied=True, rope=GEMMA_ROPE, settings=WINDOWS | {"query_pre_attn_scalar": 168}
    ),
    "gemma4": Recipe("gemma4_text", 4, 2, 256, 256, tied=True, rope=GEMMA4_ROPE, settings=GEMMA4, multimodal="gemma4"),
    "gemma4_unified_text": Recipe(
        "gemma4_unified_text",
        6,
        2,
        64,
        144,
        tied=True,
        rope=GEMMA4_ROPE,
        settings=GEMMA4 | {"global_head_dim": 128, "attention_k_eq_v": False},
    ),
    "qwen2_windows": Recipe("qwen2", 5, 1, 64, 320, settings=WINDOWS | {"use_sliding_window": True}),
}


def model_class(config: transformers.PreTrainedConfig) -> Any:
    is_multimodal = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def load(folder: Path, **options: Any) -> Any:
    return model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def save(recipe: Recipe, folder: Path) -> Path:
    """Every norm and bias is far from its neutral value, and attention is peaked, so that each shows in the logits."""
    config = transformers.AutoConfig.for_model(
        recipe.model_type,
        vocab_size=VOCAB_SIZE,
        hidden_size=recipe.hidden_size,
        num_attention_heads=recipe.heads,
        num_key_value_heads=recipe.kv_heads,
        head_dim=recipe.head_dim,
        tie_word_embeddings=recipe.tied,
        max_position_embeddings=recipe.context,
        rope_parameters=copy.deepcopy(recipe.rope or {"rope_type": "default", "rope_theta": 1e5}),
        **{"num_hidden_layers": 2, "intermediate_size": 264} | recipe.settings,
    )
    is_hybrid = "linear_num_key_heads" in recipe.settings
    if recipe.multimodal:
        vision = VISION | (QWEN_VISION if is_hybrid else {})
        config = transformers.AutoConfig.for_model(
            recipe.multimodal, text_config=config.to_dict(), vision_config=vision, tie_word_embeddings=recipe.tied
        )
    model = model_class(config).from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            gain = 1.3 if any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")) else 1.0
            if "q_norm" in name and "gemma4" in recipe.model_type:  # its attention does not scale the logits down
                gain *= weight.numel() ** -0.5
            if "norm" in name or name.endswith("scale"):
                is_zero_centred = (is_hybrid and "linear_attn" not in name) or "gemma3" in recipe.model_type
                weight.copy_(gain * (1 + 0.25 * noise) - int(is_zero_centred))
            elif "A_log" in name:  # heads remember for a few tokens, or for hundreds
                weight.copy_(2 * noise - 3)
            elif "sinks" in name:  # about the log-sum-exp of the tests' contexts
                weight.copy_(2 * noise + 4)
            elif "gate_up_proj" in name and recipe.model_type == "gpt_oss":  # some of its outputs pass the limit
                weight.copy_(noise * (3 if "bias" in name else 2 * weight.shape[1] ** -0.5))
            elif name.endswith("down_proj") and recipe.model_type == "gpt_oss":
                weight.copy_(0.1 * noise * weight.shape[1] ** -0.5)
            elif "bias" in name:
                weight.copy_(0.3 * noise)
            else:
                weight.copy_(gain * noise * (0.3 if "embed" in name else weight.shape[-1] ** -0.5))
    model.to(recipe.dtype)
    for module in model.modules():
        if hasattr(module, "layer_scalar"):
            module.layer_scalar.uniform_(0.5, 1, generator=generator)
        if hasattr(module, "e_score_correction_bias"):
            # It stays in float32, and around 40 bf16 would round its differences away.
            noise = torch.randn(module.e_score_correction_bias.shape, generator=generator)
            module.e_score_correction_bias = 40 + 0.1 * noise
    model.save_pretrained(
        folder, max_shard_size="400KB" if recipe.sharded else "1GB", save_original_format=not recipe.fused
    )
    return folder


def repetitive_tokens(count: int, seed: int, vocab_size: int = VOCAB_SIZE) -> list[int]:
    """Random tokens mixed with copies of earlier runs, so that echo pages have matches of many lengths to rank."""
    random = np.random.default_rng(seed)
    tokens: list[int] = []
    while len(tokens) < count:
        tokens += random.integers(vocab_size, size=random.integers(1, 12)).tolist()
        start = random.integers(len(tokens))
        tokens += tokens[start : start + random.choice([2, 5, 9, 40])]
    return tokens[:count]


def relative_errors(logits: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each step, the size of the error over the spread of the expected logits."""
    errors: np.ndarray = np.sqrt(((logits - expected) ** 2).mean(-1)) / expected.std(-1)
    return errors
