"""Launch lines of the kinds that vLLM's recipes, model cards and charts have."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.cli.mock_hub import TINY_CONFIG

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
YARN = {"factor": 2.0, "original_max_position_embeddings": 32768}

# A line for vLLM, the line that sets the same here, and the flags that the log calls without effect.
LINES = {
    "experts": (
        "-dp 4 -dpl 4 -ep --enable-eplb --all2all-backend pplx --enable-auto-tool-choice",
        "--workers 4",
        "--all2all-backend --enable-auto-tool-choice --enable-eplb --enable-expert-parallel",
    ),
    "compilation": (
        """-O3 -cc.cudagraph_mode=FULL -cc.custom_ops+ +a,+b --async-scheduling -sc '{"method": "ngram"}' -tp=2""",
        "--tensor-parallel-size 2",
        "--async-scheduling --compilation-config --optimization-level --speculative-config",
    ),
    "older release": (
        "--swap-space 8 --num-scheduler-steps 4 --enable-chunked-prefill False --disable-log-requests --task generate",
        "",
        "--disable-log-requests --no-enable-chunked-prefill --num-scheduler-steps --swap-space",
    ),
    "multimodal": (
        "--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video=0 --language-model-only "
        "--load-format fastsafetensors",
        "",
        "--language-model-only --limit-mm-per-prompt --load-format",
    ),
    "chart with a cache": (
        """--gpu_memory_utilization 0.5 --max_loras 2 --block-size 64 --root-path ''
        --structured-outputs-config.backend auto
        --kv-transfer-config '{"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}'""",
        "--gpu-memory-utilization 0.5",
        "--block-size --kv-transfer-config --max-loras --structured-outputs-config",
    ),
    "flags cut short": ("--max-num-batched-token=4096 --tensor-parallel 2", "--max-num-batched-tokens 4096 -tp 2", ""),
    "defaults spelled out": (
        """--dtype bfloat16 --block-size 16 -pp 1 --nnodes 1 --no-enable-lora --ssl-cert-reqs 0 --tokenizer-mode auto
        --quantization None --generation-config auto --tokenizer tiny --allowed-methods '["*"]'
        --uvicorn-log-level info""",
        "",
        "",
    ),
    "a key that vLLM ignores too": (
        "--override-generation-config.do_sample=true",
        """--override-generation-config '{"do_sample":true}'""",
        "--override-generation-config.do_sample",
    ),
}


def without_effect(result):
    return sorted(flag for flags in result.pop("without_effect", {}).values() for flag in flags)


@pytest.mark.parametrize(("theirs", "ours", "ignored"), LINES.values(), ids=LINES)
def test_a_line_sets_what_it_can_and_names_the_rest(settings, theirs, ours, ignored):
    result, expected = settings("tiny", *shlex.split(theirs)), settings("tiny", *shlex.split(ours))
    assert without_effect(result) == ignored.split()
    expected.pop("without_effect", None)
    assert result == expected


def test_a_file_for_vllm(settings):
    contents = """
        data-parallel-size: 2
        async-scheduling: true
        enable-lora: false
        cudagraph-capture-sizes: [1, 2]
        compilation-config: {pass_config: {fuse_norm_quant: true}}
        speculative_config: '{"method": "ngram"}'
    """
    result = settings("tiny", *settings.file(contents))
    assert len(without_effect(result)) == 4
    assert result == settings("tiny", "--workers", 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--dtype half", "--dtype: 'half' is not supported: the model is computed in bfloat16"),
        ("-pp 2", "-pp: '2' is not supported: a worker holds all the layers"),
        ("--lora-modules a=b c=d", "--lora-modules: not supported: adapters"),
        ("--runner pooling", "only the generation of text"),
        ("--ssl-cert-reqs 2", "clients' certificates are not checked"),
        ("--middleware auth.Check", "Python plug-ins are not run"),
        ("--uds server.sock", "only TCP ports"),
        ("--allowed-methods [GET]", "the only limit on web pages"),
        ("--headless", "a server runs on one machine"),
        ("-dp 4 -dpl 2", "--data-parallel-size-local must equal --data-parallel-size"),
        ('--kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_both"}', "KV is not sent"),
        ('--kv-transfer-config {"kv_connector":"LMCacheConnectorV1","kv_role":"kv_producer"}', "KV is not sent"),
        ("--structured-outputs-config.disable_any_whitespace=true", "its key disable_any_whitespace"),
        ("-q gguf", "-q: 'gguf' is not supported"),
        ("--enable-auto-tool-choice=maybe", "true or false"),
        ("--swap-space", "--swap-space needs a value"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, arguments, cause):
    assert cause in settings.error("tiny", *arguments.split())


def test_quantization_must_be_the_checkpoints_own(settings):
    assert "tiny is not quantised" in settings.error("tiny", "--quantization", "fp8")
    overrides = ["--hf-overrides", json.dumps(FP8)]
    assert settings("tiny", "--quantization", "fp8", *overrides) == settings("tiny", *overrides)
    shape = ["--load-format", "dummy", "-q", "fp8"]
    assert "Qwen3-4B is not quantised" in settings.error("Qwen3-4B", *shape)
    assert settings("Qwen3-4B-FP8", *shape)["worker"]["dummy_weights"]
    assert "Qwen3-4B-AWQ is quantised with awq" in settings.error("Qwen3-4B-AWQ", *shape)
    for method in ("awq", "awq_marlin"):
        assert settings("Qwen3-4B-AWQ", "--load-format", "dummy", "-q", method)["worker"]["dummy_weights"]

    groups = {"all": {"weights": {"type": "float", "strategy": "channel"}}}
    compressed = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    overrides = ["--hf-overrides", json.dumps({"quantization_config": compressed})]
    assert settings("tiny", "-q", "fp8", *overrides) == settings("tiny", "-q", "compressed-tensors", *overrides)
    assert "tiny is quantised with compressed-tensors" in settings.error("tiny", "-q", "gptq", *overrides)


def test_the_older_rope_flags_join_the_overrides(settings, tmp_path):
    (tmp_path / "tiny/config.json").write_text(json.dumps(TINY_CONFIG | {"rope_scaling": {"rope_type": "default"}}))
    flags = [
        "--rope-scaling",
        json.dumps({"type": "yarn"} | YARN),
        "--rope-theta",
        "5e5",
        "--hf-overrides.vocab_size=8",
    ]
    scaling = {"type": "yarn", "rope_type": "yarn"} | YARN
    expected = TINY_CONFIG | {"rope_scaling": scaling, "rope_theta": 5e5, "vocab_size": 8}
    expected["rope_parameters"] = {"rope_theta": 5e5}
    assert json.loads(settings("tiny", *flags)["worker"]["model_config"]) == expected


def test_each_spelling_has_one_meaning(settings):
    spellings = settings("--spellings")
    assert len(spellings) == len(set(spellings))
    assert all(re.fullmatch(r"--[a-z0-9-]+|-[a-zA-Z]+", spelling) for spelling in spellings)


def test_the_page_names_only_flags_that_are_known(settings):
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    named = set(re.findall(r"`(--[\w-]+)", page.split("### For vLLM's launch lines")[1].split("\n## ")[0]))
    assert "--swap-space" in named
    assert named <= set(settings("--spellings"))
