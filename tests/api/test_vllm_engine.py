"""vllm.grpc.engine.VllmEngine, through the stubs that the smg gateway ships."""

import hashlib
import io
import json
import zipfile

import pytest
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub
from tokenizers import Tokenizer

from tests.support.chat_models import END
from tests.support.streams import grpc_serving, paused, refused, wait_for_metric, wait_until_idle

PROMPT = list(range(900, 950))


@pytest.fixture
def engine(server):
    return VllmEngineStub(server.channel)


def generate(engine, stream=False, request_id="", **params):
    request = {"request_id": request_id, "tokenized": {"input_ids": PROMPT}, "stream": stream}
    return engine.Generate(pb.GenerateRequest(**request, sampling_params=params))


def test_chunks_and_completions_hold_the_tokens_of_the_native_api(server, engine):
    native = server.generate(
        token_ids={"ids": PROMPT}, sampling={"seed": 4}, stop={"max_tokens": 5}, output={"top_logprobs": 2}
    )
    params = {"seed": 3, "max_tokens": 5, "logprobs": 2, "n": 2}
    streamed = list(generate(engine, stream=True, **params))
    chunks = [response.chunk for response in streamed if response.HasField("chunk") and response.chunk.index == 1]
    assert [token for chunk in chunks for token in chunk.token_ids] == native.ids
    assert [token for chunk in chunks for token in chunk.output_logprobs.token_ids] == native.ids
    assert {(chunk.prompt_tokens, chunk.cached_tokens) for chunk in chunks} == {(50, 32)}

    for responses in (streamed, list(generate(engine, **params))):
        ends = {response.complete.index: response.complete for response in responses if response.HasField("complete")}
        assert ends[0].output_ids != ends[1].output_ids == native.ids
        assert (ends[1].finish_reason, ends[1].completion_tokens) == ("length", 5)
    assert len(responses) == 2
    logprobs = ends[1].output_logprobs
    assert logprobs.token_logprobs == pytest.approx([token.logprob for token in native.tokens], abs=0.05)
    assert [len(top.values) for top in logprobs.top_logprobs] == [2] * 5


def test_what_stopped_the_output_is_named(server, engine):
    (word,) = server.tokenize(" one")
    (by_token,) = generate(engine, logit_bias={word: 100}, stop_token_ids=[word])
    assert (by_token.complete.finish_reason, by_token.complete.matched_token_id) == ("stop", word)
    (by_text,) = generate(engine, logit_bias={word: 100}, stop=["e o"])
    assert (by_text.complete.matched_stop_str, by_text.complete.completion_tokens) == ("e o", 2)
    (by_itself,) = generate(engine, logit_bias={END: 100})
    assert (by_itself.complete.finish_reason, by_itself.complete.WhichOneof("matched_stop")) == ("stop", None)


def test_loads_count_a_request_until_abort_ends_it(server, engine):
    wait_until_idle(server)  # an earlier test's stop string ends its call before the worker hears of it
    call = generate(engine, stream=True, request_id="mine", ignore_eos=True)
    next(call)
    with paused(*server.worker_pids()):
        (load,) = engine.GetLoads(pb.GetLoadsRequest()).loads
        assert (load.num_running_reqs, load.num_total_reqs, load.max_total_num_tokens) == (1, 1, 2048 * 16)
        assert load.num_used_tokens >= len(PROMPT)
        engine.Abort(pb.AbortRequest(request_ids=["other"]))
        assert engine.GetServerInfo(pb.GetServerInfoRequest()).active_requests == 1
        engine.Abort(pb.AbortRequest(request_ids=["mine"]))
    assert list(call)[-1].complete.finish_reason == "abort"
    wait_until_idle(server)


def test_a_flush_empties_the_prefix_cache(engine):
    def cached():
        return next(generate(engine, max_tokens=1)).complete.cached_tokens

    cached()
    assert cached() == 32
    assert engine.FlushCache(common_pb2.FlushCacheRequest()).success
    assert [cached(), cached()] == [0, 32]


def test_a_gateway_can_discover_the_model(server, engine):
    assert engine.HealthCheck(pb.HealthCheckRequest()).healthy
    assert grpc_serving(server, "vllm.grpc.engine.VllmEngine")
    info = engine.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.served_model_name, info.model_type, info.max_context_length) == ("toy", "llama", 8192)
    assert (info.eos_token_ids, json.loads(info.default_sampling_params_json)["temperature"]) == ([END], 1)

    chunks = list(engine.GetTokenizer(common_pb2.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert [chunk.sha256 for chunk in chunks] == [""] * (len(chunks) - 1) + [hashlib.sha256(data).hexdigest()]
    archive = zipfile.ZipFile(io.BytesIO(data))
    assert Tokenizer.from_buffer(archive.read("tokenizer.json")).encode("a <think>").ids == server.tokenize("a <think>")
    assert b"<tool_call>" in archive.read("chat_template.jinja")


def test_what_is_not_supported_is_refused(engine):
    with refused("UNIMPLEMENTED"):
        engine.Embed(pb.EmbedRequest())
    with refused("INVALID_ARGUMENT", "mm_inputs is not supported"):
        list(engine.Generate(pb.GenerateRequest(text="a", mm_inputs={"im_token_id": 1})))
    with refused("INVALID_ARGUMENT", "logprobs must be from 0 to 20"):
        list(generate(engine, logprobs=-1))
    with refused("INVALID_ARGUMENT", "stop_token_ids has the token id"):
        list(generate(engine, stop_token_ids=[1 << 20]))
    with refused("INVALID_ARGUMENT", "n must be from 1 to 128"):
        list(generate(engine, n=2**32 - 1))


def test_all_but_the_health_check_need_the_key(start):
    with start("qwen3", "--api-key", "secret") as server:
        engine = VllmEngineStub(server.channel)
        assert engine.HealthCheck(pb.HealthCheckRequest()).healthy
        assert engine.GetLoads(pb.GetLoadsRequest(), metadata=[("authorization", "Bearer secret")]).loads
        for call in (
            lambda: list(generate(engine)),
            lambda: engine.Abort(pb.AbortRequest()),
            lambda: engine.FlushCache(common_pb2.FlushCacheRequest()),
            lambda: list(engine.GetTokenizer(common_pb2.GetTokenizerRequest())),
        ):
            with refused("UNAUTHENTICATED"):
                call()


def test_one_key_can_neither_abort_nor_flush_for_another(start):
    ann, bob = ({"metadata": [("authorization", f"Bearer {name}")]} for name in ("ann", "bob"))
    request = {"request_id": "ann's", "tokenized": {"input_ids": PROMPT}, "sampling_params": {"max_tokens": 1}}
    with start("qwen3", "--api-key", "ann", "bob") as server:
        engine = VllmEngineStub(server.channel)
        list(engine.Generate(pb.GenerateRequest(**request), **ann))
        engine.FlushCache(common_pb2.FlushCacheRequest(), **bob)
        with paused(*server.worker_pids()):
            call = engine.Generate(pb.GenerateRequest(**request), **ann)
            wait_for_metric(server, "vllm:num_requests_waiting", 1)
            engine.Abort(pb.AbortRequest(request_ids=["ann's"]), **bob)
        (reply,) = call
        assert (reply.complete.finish_reason != "abort", reply.complete.cached_tokens) == (True, 32)
