"""What --seed, --tokenizer and the generation flags do to a running server's replies."""

import json

import grpc
import pytest

from tests.cli.mock_hub import TINY_CONFIG
from tests.support.server import serve

PROMPT = {"token_ids": {"ids": [1, 2, 3]}}


@pytest.fixture
def start(bin_dir, tmp_path):
    """Serves a model with random weights and no tokenizer, whose authors chose some defaults."""
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(TINY_CONFIG))
    chosen = {"temperature": 0.5, "top_k": 7, "max_new_tokens": 3, "eos_token_id": 9}
    (model / "generation_config.json").write_text(json.dumps(chosen))
    common = ["--load-format", "dummy", "--device", "cpu", "--cpu-threads", 1, "--num-gpu-blocks-override", 16]
    return lambda *flags: serve(bin_dir, model, *common, *flags)


@pytest.mark.parametrize("flags", [[], ["--generation-config", "vllm"]])
def test_suppressed_tokens_are_sampled_only_if_a_request_biases_them(start, tmp_path, flags):
    def first_token(server, **sampling):
        return server.generate(**PROMPT, sampling={"temperature": 0} | sampling, stop={"max_tokens": 1}).ids[0]

    with start() as server:
        likeliest = first_token(server)
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"suppress_tokens": [likeliest, 10**6]}))
    with start(*flags) as server:
        assert first_token(server) != likeliest
        assert first_token(server, logit_bias={likeliest: 0}) == likeliest


def test_a_seed_repeats_a_run_but_not_a_request(start):
    def replies(*flags):
        request = PROMPT | {
            "sampling": {"temperature": 100, "top_k": 0},
            "stop": {"max_tokens": 24, "ignore_eos": True},
        }
        with start(*flags) as server:
            return [server.generate(**request).ids for _ in range(2)]

    first = replies("--seed", 0)
    assert first[0] != first[1]
    assert replies("--seed", 0) == first
    assert replies("--seed", 1)[0] not in first


@pytest.mark.parametrize(
    ("flags", "sampling", "end_token", "lengths"),
    [
        ("", (0.5, 7), 9, (3, 8)),
        ("--generation-config vllm --max-model-len 13", (1, 0), 9, (10, 8)),
        ("--generation-config FOLDER", (2, 0), 4, (6, 6)),
        ('--override-generation-config {"temperature":0.25,"max_new_tokens":5}', (0.25, 7), 9, (5, 5)),
        ("--generation-config vllm --override-generation-config.top_k=2 --max-model-len 13", (1, 2), 9, (10, 8)),
    ],
)
def test_the_source_of_defaults(start, tmp_path, flags, sampling, end_token, lengths):
    other = {"temperature": 2, "max_new_tokens": 6, "eos_token_id": 4}
    (tmp_path / "generation_config.json").write_text(json.dumps(other))
    with start(*(tmp_path if flag == "FOLDER" else flag for flag in flags.split())) as server:
        info = server.call("GetModelInfo")
        unasked, asked = (
            server.generate(**PROMPT, stop={"ignore_eos": True} | stop) for stop in ({}, {"max_tokens": 8})
        )
    assert (info.default_sampling.temperature, info.default_sampling.top_k) == sampling
    assert list(info.eos_token_ids) == [end_token]
    assert (len(unasked.ids), len(asked.ids)) == lengths


def test_another_tokenizer_brings_its_template_and_end_token(start, smollm2_dir):
    with start("--tokenizer", smollm2_dir, "--hf-overrides.vocab_size=49152") as server:
        assert list(server.call("GetModelInfo").eos_token_ids) == [2, 9]
        chat = {"messages": [{"role": "user", "content": "Hello"}]}
        reply = server.generate(chat=chat, stop={"ignore_eos": True})
        assert reply.usage.prompt_tokens > len(server.tokenize("Hello")) + 10
        assert len(reply.ids) == 3


def test_a_tokenizer_that_is_too_large_for_the_model_fails_only_its_requests(start, smollm2_dir):
    with start("--tokenizer", smollm2_dir) as server:
        with pytest.raises(grpc.RpcError, match="ids are from 0 to 255"):
            server.generate(text="Hello")
        assert len(server.generate(**PROMPT, stop={"ignore_eos": True}).ids) == 3
