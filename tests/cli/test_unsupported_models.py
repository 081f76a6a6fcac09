"""A model that cannot be served is refused from its config, with all that it needs."""

import pytest

from tests.cli.mock_hub import MODEL, TINY_CONFIG, MockHub

RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 32, "head_dim": 256}
GEMMA = {"hidden_size": 3840, "num_attention_heads": 16, "sliding_window": 1024}  # the rest are defaults
GROUPED_EXPERTS = {"n_routed_experts": 128, "n_shared_experts": 1, "routed_scaling_factor": 2.5}


def flat(architecture, model_type, **keys):
    return TINY_CONFIG | {"architectures": [architecture], "model_type": model_type} | keys


def nested(architecture, model_type, text):
    return {"architectures": [architecture], "vision_config": {}, "text_config": text | {"model_type": model_type}}


def quantised(method, **keys):
    return {"quantization_config": {"quant_method": method, **keys}}


MODELS = {
    "Nemotron-H": (
        flat("NemotronHForCausalLM", "nemotron_h", ssm_state_size=128, n_routed_experts=128),
        "recurrent layers, this family's mixture of experts",
    ),
    "Qwen3-Next in NVFP4, with biases": (
        flat(
            "Qwen3NextForCausalLM",
            "qwen3_next",
            **RECURRENT,
            **quantised("modelopt"),
            attention_bias=True,
            shared_expert_intermediate_size=512,
        ),
        "biases in attention, weights quantised with modelopt",
    ),
    "Gemma-4-E4B": (
        nested(
            "Gemma4ForConditionalGeneration",
            "gemma4_text",
            GEMMA
            | {
                "global_head_dim": 512,
                "final_logit_softcapping": 30,
                "num_kv_shared_layers": 18,
                "hidden_size_per_layer_input": 256,
                "rope_parameters": {"full_attention": {"rope_type": "proportional"}},
            },
        ),
        "layers that share KV, an embedding for each layer",
    ),
    "DeepSeek": (
        flat(
            "DeepseekV3ForCausalLM",
            "deepseek_v3",
            **GROUPED_EXPERTS,
            **quantised("fp8", weight_block_size=[128, 128]),
            kv_lora_rank=512,
            hidden_size=112,
        ),
        "this family's mixture of experts, latent attention",
    ),
    "Phi-3-mini in GPTQ": (
        flat("Phi3ForCausalLM", "phi3", **quantised("gptq", bits=8), hidden_size=192, sliding_window=2047),
        "heads of 96, a sliding window in every layer, weights quantised with gptq at 8 bits",
    ),
    "Phi-4-mini": (
        flat(
            "Phi3ForCausalLM",
            "phi3",
            partial_rotary_factor=0.75,
            rope_scaling={"type": "longrope"},
            sliding_window=262144,
        ),
        "partial rotary of 0.75, the rope type longrope",
    ),
}


@pytest.fixture
def refusal(settings):
    def refuse(config):
        with MockHub() as hub:
            hub.publish({"config.json": config, "tokenizer.json": {}, "model.safetensors": b"weights"})
            line = settings.error(MODEL, env={"HF_ENDPOINT": hub.endpoint, "HF_HUB_OFFLINE": "0"})
        assert {request.name for request in hub.requests} == {"config.json"}
        return line

    return refuse


@pytest.mark.parametrize(("config", "needs"), MODELS.values(), ids=MODELS)
def test_the_refusal_lists_what_is_missing_and_nothing_else(refusal, config, needs):
    listed = refusal(config).split("which are missing: ")[1].split("; ")
    assert sorted(item.split(" (")[0] for item in listed) == sorted(needs.split(", "))


@pytest.mark.parametrize("method", ["bitsandbytes", "modelopt"])
def test_a_single_cause_comes_with_its_remedy(refusal, method):
    line = refusal(
        flat("Qwen2ForCausalLM", "qwen2", **quantised(method), sliding_window=4096, use_sliding_window=False)
    )
    assert f"quantised with {method}" in line
    assert line.endswith("GPTQ or compressed-tensors")


@pytest.mark.parametrize("value", ["text", -1, 1e300, [[]], {"a": {"rope_type": 1}}, None])
def test_keys_of_the_wrong_type_still_give_a_refusal(refusal, value):
    keys = {key for config, _ in MODELS.values() for key in config.get("text_config", config)} | {"text_config"}
    config = dict.fromkeys(keys, value) | {"architectures": ["Other"], "model_type": "other"}
    assert "the architecture Other is not supported" in refusal(config)
