"""Mixtures of experts against transformers, and quantised checkpoints against their dequantised twins."""

import functools
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support import quantised_checkpoints, random_models, slow_fast_reference
from tests.support.parity_probe import DENSE, FAST, PAPER, Job, ProbeError
from tests.support.quantised_checkpoints import Fp8, Int4
from tests.support.random_models import (
    GEMMA4,
    GEMMA4_ROPE,
    HYBRID,
    MULTIMODAL_ROPE,
    PARTIAL_ROPE,
    VOCAB_SIZE,
    YARN_ROPE,
    Recipe,
    relative_errors,
    repetitive_tokens,
)

BOUNDARY_TOKENS = set(range(0, VOCAB_SIZE, 13))
TOKENS = repetitive_tokens(400, seed=5)
JOBS = [
    Job(TOKENS[:97], TOKENS[97:157], DENSE),
    Job(
        TOKENS[:333], TOKENS[333:], replace(FAST, selected=90, recent=32, echo_pages=4, min_gap=6, max_gap=14, reach=8)
    ),
    Job(TOKENS[:320], TOKENS[320:], replace(PAPER, selected=107, recent=24, max_gap=20)),
]

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "intermediate_size": 256}
MOE = Recipe("qwen3_moe", 8, 2, 64, 144, settings=EXPERTS | {"norm_topk_prob": True})
SOME_LAYERS = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]}
# At 4 and 8 ranks their shares are 192 wide, and cut through scale blocks.
WIDE = {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True}
GLM = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "intermediate_size": 256}
GLM_GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2, "use_qk_norm": True}
HYBRID_EXPERTS = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 128}
QWEN35_MOE = Recipe("qwen3_5_moe_text", 8, 1, 256, 128, rope=MULTIMODAL_ROPE, settings=HYBRID_EXPERTS)
GPT_OSS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 96, "sliding_window": 24}
GEMMA4_EXPERTS = EXPERTS | {"enable_moe_block": True, "top_k_experts": 3}
RECIPES = {
    "gpt_oss": Recipe("gpt_oss", 16, 2, 64, 192, rope=YARN_ROPE | {"truncate": False}, settings=GPT_OSS),
    "gemma3": replace(random_models.RECIPES["gemma3"], settings=random_models.WINDOWS | {"intermediate_size": 256}),
    "gemma4_moe": Recipe("gemma4_text", 8, 4, 128, 256, tied=True, rope=GEMMA4_ROPE, settings=GEMMA4 | GEMMA4_EXPERTS),
    "qwen3_next": Recipe(
        "qwen3_next", 4, 2, 256, 128, rope=PARTIAL_ROPE, settings=HYBRID_EXPERTS | {"mlp_only_layers": [1]}
    ),
    "qwen3_5_moe": replace(QWEN35_MOE, fused=True, multimodal="qwen3_5_moe"),
    "qwen3_5_moe_text": QWEN35_MOE,
    "qwen3_5_text": Recipe(
        "qwen3_5_text", 4, 1, 256, 128, rope=MULTIMODAL_ROPE, settings=HYBRID | {"intermediate_size": 256}
    ),
    "glm": Recipe("glm4_moe", 8, 2, 128, 192, settings=GLM | {"attention_bias": True, "num_hidden_layers": 3}),
    "glm_groups": Recipe("glm4_moe", 8, 2, 64, 128, settings=GLM | GLM_GROUPS | {"first_k_dense_replace": 0}),
    "glm_unnormalised": Recipe("glm4_moe", 8, 1, 64, 144, fused=True, settings=GLM | {"norm_topk_prob": False}),
    "separate": MOE,
    "fused": replace(MOE, fused=True),
    "unnormalised_in_one_layer": replace(MOE, tied=True, sharded=True, settings=EXPERTS | SOME_LAYERS),
    "dense_1536": Recipe("qwen3", 8, 4, 64, 144, settings={"intermediate_size": 1536}),
    "dense_512": Recipe("qwen2", 4, 2, 128, 256, settings={"intermediate_size": 512}),
    "phi3": replace(random_models.RECIPES["phi3"], settings=random_models.SPECIAL_IDS | {"intermediate_size": 256}),
    "devstral2": replace(random_models.RECIPES["devstral2"], settings={"intermediate_size": 384}),
    "separate_1536": replace(MOE, settings=WIDE | {"moe_intermediate_size": 1536}),
    "fused_768": replace(MOE, fused=True, settings=WIDE | {"moe_intermediate_size": 768}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: random_models.save(RECIPES[name], tmp_path_factory.mktemp(name)))


def generate(probe, folder, ranks=1):
    return replace(probe, ranks=ranks).generate(folder, JOBS, sorted(BOUNDARY_TOKENS))


@functools.cache
def references(folder):
    """For each job, the run in float32, and the median error of the run in bf16."""
    exact, rounded = (
        [slow_fast_reference.run(folder, job, BOUNDARY_TOKENS, dtype) for job in JOBS]
        for dtype in (torch.float32, torch.bfloat16)
    )
    return [
        (run, np.median(relative_errors(other.logits, run.logits))) for run, other in zip(exact, rounded, strict=True)
    ]


def assert_matches_transformers(probe, runs, folder):
    for run, (expected, theirs) in zip(runs, references(folder), strict=True):
        assert run.steps == expected.steps
        ours = relative_errors(run.logits, expected.logits)
        print(f"median error {np.median(ours):.5f} against {theirs:.5f}; worst {ours.max():.5f}")
        assert theirs < 0.1, "rounding this large would hide a fault"
        # Rounding can swap a router's last pick, or a Selector's, which moves a few steps a long way.
        median_share, most_share = (0.25, 1) if probe.device == "cpu" else (2, 8)
        assert np.median(ours) <= median_share * theirs
        assert np.quantile(ours, 0.8) <= most_share * theirs


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("name", ["separate", "unnormalised_in_one_layer", "glm", "glm_groups", "glm_unnormalised"])
def test_experts(probe, saved, name, ranks):
    assert_matches_transformers(probe, generate(probe, saved(name), ranks), saved(name))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text", "gemma3", "gemma4_moe", "gpt_oss"])
def test_layers_without_pages(probe, saved, name, ranks):
    assert_matches_transformers(probe, generate(probe, saved(name), ranks), saved(name))


def test_only_glms_layer_for_multi_token_prediction_is_skipped(probe, saved, tmp_path):
    folder = shutil.copytree(saved("glm"), tmp_path / "copy")
    tensors = load_file(saved("glm") / "model.safetensors")
    save_file(tensors | {"model.layers.3.eh_proj.weight": torch.ones(2, 4)}, folder / "model.safetensors")
    np.testing.assert_array_equal(generate(probe, folder)[0].logits, generate(probe, saved("glm"))[0].logits)
    save_file(tensors | {"model.layers.30.eh_proj.weight": torch.ones(2, 4)}, folder / "model.safetensors")
    with pytest.raises(ProbeError, match=r"model\.layers\.30\.eh_proj\.weight is no part"):
        generate(probe, folder)


@pytest.mark.parametrize("ranks", [1, 2])
def test_both_layouts_give_the_same_logits(probe, saved, ranks):
    for name, tensor in [("fused", "gate_up_proj"), ("separate", "7.up_proj.weight")]:
        with safe_open(saved(name) / "model.safetensors", "pt") as file:
            assert f"model.layers.1.mlp.experts.{tensor}" in list(file.keys())
    for fused, separate in zip(*(generate(probe, saved(name), ranks) for name in ("fused", "separate")), strict=True):
        np.testing.assert_array_equal(fused.logits, separate.logits)


COMPRESSED = "compressed-tensors"
# Qwen's FP8 releases have scales of all three types.
QUANTISED = {
    "fp8_blocks": ("dense_1536", Fp8(scale_dtype=torch.bfloat16), 8),
    "fp8_blocks_experts": ("separate_1536", Fp8(), 8),
    "fp8_blocks_fused_experts": ("fused_768", Fp8(scale_dtype=torch.float16), 4),
    "fp8_devstral": ("devstral2", Fp8("fp8", "tensor", torch.bfloat16, activation_scale="activation_scale"), 2),
    "fp8_tensors_experts": ("separate", Fp8("fp8", "tensor", scale_suffix="_scale", activation_scale="input_scale"), 2),
    "compressed_fp8_channels": ("dense_512", Fp8(COMPRESSED, "channel", torch.bfloat16, "_scale"), 4),
    "compressed_fp8_channels_glm": ("glm_groups", Fp8(COMPRESSED, "channel", scale_suffix="_scale"), 4),
    "compressed_fp8_tensors_phi3": ("phi3", Fp8(COMPRESSED, "tensor", scale_suffix="_scale"), 2),
    "compressed_fp8_blocks": ("dense_512", Fp8(COMPRESSED, scale_suffix="_scale"), 2),
    "fp8_blocks_qwen3_next": ("qwen3_next", Fp8(), 2),
    "awq_qwen3_5": ("qwen3_5_text", Int4("awq"), 2),
    "compressed_int4_gemma3": ("gemma3", Int4("pack-quantized", symmetric=True), 2),
    "awq": ("dense_512", Int4("awq"), 4),
    "awq_glm": ("glm", Int4("awq", 64), 2),
    "awq_phi3": ("phi3", Int4("awq"), 2),
    "gptq_experts": ("separate_1536", Int4("gptq", symmetric=True), 8),
    "gptq_zero_points": ("dense_1536", Int4("gptq", 48), 8),
    "gptq_v2_rows": ("dense_512", Int4("gptq_v2", -1), 2),
    "gptq_act_order": ("dense_512", Int4("gptq", 64, symmetric=True, act_order=True), 2),
    "compressed_int4_glm": ("glm_groups", Int4("pack-quantized", 32, symmetric=True), 8),
    "compressed_int4_rows": ("devstral2", Int4("pack-quantized", -1), 2),
    "compressed_int4_act_order": ("dense_512", Int4("pack-quantized", act_order=True), 2),
}
EXEMPT = ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate", "model.layers.1.self_attn.o_proj"]
EXEMPT += [f"model.layers.1.mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")]


@pytest.mark.parametrize(("name", "scheme", "ranks"), QUANTISED.values(), ids=QUANTISED)
def test_quantised(probe, saved, tmp_path, name, scheme, ranks):
    quantised, twin = quantised_checkpoints.save(saved(name), tmp_path, scheme, EXEMPT)
    assert (quantised / "model.safetensors").stat().st_size < 0.85 * (twin / "model.safetensors").stat().st_size
    for count in (1, ranks):
        runs = generate(probe, quantised, count)
        assert_matches_transformers(probe, runs, twin)
        if probe.device == "cpu":  # which holds the twin's very weights
            for run, twins in zip(runs, generate(probe, twin, count), strict=True):
                np.testing.assert_array_equal(run.logits, twins.logits)


# Two ranks cut through a group, and a GPU holds the shares of four in bf16.
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_mxfp4(probe, saved, tmp_path, ranks):
    quantised, twin = quantised_checkpoints.save_mxfp4(saved("gpt_oss"), tmp_path)
    assert_matches_transformers(probe, generate(probe, quantised, ranks), twin)


MODULE = "model.layers.0.mlp.down_proj."


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ({MODULE + "bias": torch.zeros(256)}, {}, None),
        ({MODULE + "bias": torch.ones(256)}, {}, "down_proj.bias is no part"),
        ({MODULE + "g_idx": torch.arange(512).int() % 4}, {}, "g_idx has groups in activation order"),
        ({MODULE + "g_idx": torch.arange(512).int()}, {"desc_act": True}, "g_idx names the group 4, and there are 4"),
        ({MODULE + "g_idx": None}, {"desc_act": True}, "g_idx is missing"),
        ({MODULE + "qzeros": None}, {}, "qzeros is missing"),
        ({MODULE + "qweight": torch.zeros(64, 256)}, {}, "qweight is stored as F32, but must be I32"),
        ({}, {"group_size": 64}, r"scales has the shape \[2, 512\], but config.json implies \[4, 512\]"),
        ({}, {"quant_method": "awq"}, "qweight has the shape"),
        ({"lm_head.weight": None, "lm_head.qweight": torch.zeros(1).int()}, {}, "lm_head is quantised"),
    ],
)
def test_a_4_bit_checkpoint_must_agree_with_its_config(probe, saved, tmp_path, tensors, settings, cause):
    folder, _ = quantised_checkpoints.save(saved("dense_512"), tmp_path, Int4("gptq"), [])
    changed = {
        name: t.clone() for name, t in (load_file(folder / "model.safetensors") | tensors).items() if t is not None
    }
    save_file(changed, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    if cause is None:
        assert np.isfinite(generate(probe, folder)[0].logits).all()
        return
    with pytest.raises(ProbeError, match=cause):
        generate(probe, folder)
