"""KV that the pool evicts comes back from host memory."""

import json

import pytest
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from tests.e2e.conftest import POLICIES
from tests.support.server import serve
from tests.support.tiny_model import TINY_CONFIG

SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
SETTINGS = {"load_format": "dummy", "num_gpu_blocks_override": 20, "kv_offloading_size": 0.01}
REUSABLE = 176  # of a prompt's 200 tokens


@pytest.fixture
def start(bin_dir, tmp_path, device):
    (tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG | SHAPE))
    (tmp_path / "sfi.yaml").write_text(json.dumps(SETTINGS | {"policies": POLICIES}))
    return lambda *flags: serve(bin_dir, tmp_path, "--config", tmp_path / "sfi.yaml", "--device", device, *flags)


def ask(server, first_token=0, **fields):
    """The cached tokens, and the output. A sparse policy reads the keys' norms too."""
    fields |= {"sfi_policy": "small", "sampling": {"temperature": 0}, "output": {"logprobs": True}}
    prompt = {"ids": range(first_token, first_token + 200)}
    reply = server.generate(token_ids=prompt, stop={"max_tokens": 12, "ignore_eos": True}, **fields)
    return reply.usage.cached_tokens, [(token.id, token.logprob) for token in reply.tokens]


def evict(server):
    for first_token in (1, 2):
        ask(server, first_token)


@pytest.mark.parametrize("flags", [[], ["--kv-cache-dtype", "fp8"], ["--tensor-parallel-size", 2]], ids=str)
def test_restored_pages_give_what_resident_ones_do_bit_for_bit(start, device, flags):
    if device == "cuda" and "--tensor-parallel-size" in flags:
        pytest.skip("needs two GPUs; executor_test runs ranks on one")
    with start(*flags) as server:
        ask(server)
        resident = ask(server)
        assert (resident[0], server.metric("sfi_host_cache_hits_total")) == (REUSABLE, 0)
        evict(server)
        assert ask(server) == resident
        assert server.metric("sfi_host_cache_hits_total") > REUSABLE / 2


def test_a_salt_and_a_flush_reach_the_host_tier(start):
    with start() as server:
        ask(server, cache_salt="mine")
        evict(server)
        assert [ask(server, cache_salt=salt)[0] for salt in ("theirs", "mine")] == [0, REUSABLE]
        evict(server)
        assert VllmEngineStub(server.channel).FlushCache(common_pb2.FlushCacheRequest()).success
        assert ask(server, cache_salt="mine")[0] == 0


def test_by_default_only_a_gpu_has_a_host_tier(start, device):
    with start("--kv-offloading-size", "auto") as server:
        ask(server)
        evict(server)
        assert ask(server)[0] == (REUSABLE if device == "cuda" else 0)


def test_a_size_of_zero_keeps_nothing(start):
    with start("--kv-offloading-size", 0) as server:
        ask(server)
        evict(server)
        assert ask(server)[0] == 0
