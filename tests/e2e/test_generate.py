"""What Generate gives back, from SmolLM2 on each executor."""

import math
import re

import pytest

from tests.support.streams import Stream, wait_until_idle

GREEDY = {"temperature": 0}
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France? Answer in one word."}]}
END_OF_TURN = 2


def forced(server, text, stop=None, **fields):
    """Makes the model say `text`."""
    ids = server.tokenize(text)
    return server.generate(text="Say:", forced_token_ids=ids, stop={"max_tokens": len(ids), **(stop or {})}, **fields)


def sample(server, max_tokens=8, **sampling):
    return server.generate(
        text="The United States of", sampling=sampling, stop={"max_tokens": max_tokens, "ignore_eos": True}
    )


def test_chat_streams_an_answer_and_stops_at_the_end_of_the_turn(server):
    reply = server.generate(chat=QUESTION, sampling=GREEDY, stop={"max_tokens": 60})
    assert "Paris" in reply.text
    assert "<|im_end|>" not in reply.text
    assert reply.finish.reason == server.enum("FINISH_REASON_STOP")
    assert reply.finish.stop_token_id == reply.ids[-1] == END_OF_TURN
    assert [response.HasField("finish") for response in reply.responses].count(True) == 1
    assert reply.usage.prompt_tokens == len(server.call("Tokenize", chat=QUESTION).token_ids)
    assert reply.usage.completion_tokens == len(reply.ids)


def test_constrained_and_free_requests_share_steps(server):
    pattern = r"[A-F]{3}-[0-9]{12} (yes|no)"
    free = Stream(server, text="Once upon a time", stop={"max_tokens": 40, "ignore_eos": True})
    for policy in ("dense", "exact"):
        reply = server.generate(
            text="word " * 90, constraint={"regex": pattern}, sfi_policy=policy, stop={"max_tokens": 40}
        )
        assert re.fullmatch(pattern, reply.text)
    assert free.ending().name == "OK"
    assert len(free.reply.ids) == 40


def test_text_and_its_token_ids_give_the_same(server):
    fields = {"sampling": GREEDY, "stop": {"max_tokens": 4}}
    by_text = server.generate(text="1, 2, 3, 4,", **fields)
    by_ids = server.generate(token_ids={"ids": server.tokenize("1, 2, 3, 4,")}, **fields)
    assert by_text.text == by_ids.text == " 5, "
    assert by_text.finish.reason == server.enum("FINISH_REASON_LENGTH")


def test_a_seed_repeats_and_no_seed_does_not(server):
    assert sample(server, seed=0).ids == sample(server, seed=0).ids != sample(server, seed=1).ids
    assert sample(server, temperature=5).ids != sample(server, temperature=5).ids


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"top_p": 1e-44}, {"min_p": 1.0}])
@pytest.mark.parametrize("temperature", [1e-5, 50, 3e38])
def test_the_narrowest_filter_is_greedy(server, narrow, temperature):
    assert sample(server, max_tokens=1, temperature=temperature, **narrow).text == " America"


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 50}, {"presence_penalty": 2}, {"frequency_penalty": 2}])
def test_a_penalty_lowers_a_token_that_has_been_said(server, penalty):
    (said,) = server.tokenize(" the")

    def second_token(**sampling):
        fields = {"text": "She saw", "forced_token_ids": [said], "output": {"top_logprobs": 1}}
        return server.generate(sampling=GREEDY | sampling, stop={"max_tokens": 2}, **fields).tokens[1]

    # A bias that lets `said` win by 1, less than any of the penalties takes away.
    repeat = server.generate(
        text="She saw", forced_token_ids=[said, said], stop={"max_tokens": 2}, output={"top_logprobs": 1}
    ).tokens[1]
    bias = {said: repeat.top_logprobs[0].logprob - repeat.logprob + 1}
    assert second_token(logit_bias=bias).id == said
    assert second_token(logit_bias=bias, **penalty).id != said


def test_min_tokens_and_ignore_eos_hold_off_the_end_token(server):
    fields = {"text": "Hello", "sampling": {"logit_bias": {END_OF_TURN: 100}}}
    assert server.generate(**fields).ids == [END_OF_TURN]
    assert server.generate(**fields, stop={"min_tokens": 3}).ids.index(END_OF_TURN) == 3
    endless = {"ignore_eos": True, "max_tokens": 2}
    assert server.generate(**fields, stop=endless).text == ""
    assert server.generate(**fields, stop=endless, output={"skip_special_tokens": False}).text == "<|im_end|>" * 2


def test_logprobs_come_only_when_asked_for(server):
    fields = {"text": "The sky is", "sampling": GREEDY, "stop": {"max_tokens": 2}}
    assert not server.generate(**fields).tokens[0].HasField("logprob")
    assert server.generate(**fields, output={"logprobs": True}).tokens[0].logprob < 0
    for token in server.generate(**fields, output={"top_logprobs": 20}).tokens:
        logprobs = [entry.logprob for entry in token.top_logprobs]
        assert len(logprobs) == 20
        assert logprobs == sorted(logprobs, reverse=True)
        assert (token.id, token.logprob) == (token.top_logprobs[0].id, pytest.approx(logprobs[0], abs=1e-4))
        assert 0.2 < sum(map(math.exp, logprobs)) <= 1.001


def test_forced_tokens_report_what_would_have_been_chosen(server):
    (fish,) = server.tokenize(" fish")
    reply = server.generate(
        text="The United States of", forced_token_ids=[fish], sampling=GREEDY, stop={"max_tokens": 2}
    )
    assert reply.ids[0] == fish
    assert [reply.tokens[0].sampled_id] == server.tokenize(" America")
    assert not reply.tokens[1].HasField("sampled_id")


def test_a_stop_string_across_tokens_is_never_sent_and_ends_the_usage(server):
    reply = forced(server, " one two three four five", stop={"strings": ["o thr", "absent"], "max_tokens": 2000})
    assert reply.text == " one tw"
    assert reply.finish.stop_string == "o thr"
    assert reply.usage.completion_tokens == len(reply.ids) == 3
    wait_until_idle(server)
    assert forced(server, " one two", stop={"strings": ["two three"]}).text == " one two"


def test_a_stop_token_ends_the_output_and_adds_no_text(server):
    stop = server.tokenize("6")
    reply = server.generate(text="1, 2, 3, 4,", sampling=GREEDY, stop={"token_ids": stop, "max_tokens": 9})
    assert (reply.text, [reply.finish.stop_token_id]) == (" 5, ", stop)
    assert forced(server, "567", stop={"token_ids": stop}).text == "567"


def test_characters_split_over_tokens_arrive_whole(server):
    ids = server.tokenize("🦉")
    assert len(ids) > 1
    assert forced(server, "🦉é鼯").text == "🦉é鼯"
    assert server.generate(text="Say:", forced_token_ids=ids[:-1], stop={"max_tokens": len(ids) - 1}).text == "\ufffd"


def test_the_prefix_cache_is_shared_only_under_one_salt(server):
    def cached(salt):
        prompt = {"ids": range(100, 150)}
        return server.generate(token_ids=prompt, cache_salt=salt, stop={"max_tokens": 1}).usage.cached_tokens

    hits = server.metric("vllm:prefix_cache_hits_total")
    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]
    assert server.metric("vllm:prefix_cache_hits_total") == hits + 32


def test_policies_mix_in_one_batch_and_steps_are_reported(server):
    fields = {"token_ids": {"ids": range(1000, 1080)}, "stop": {"max_tokens": 20, "ignore_eos": True}}
    streams = [Stream(server, **fields, sfi_policy=policy) for policy in ("small", "dense")]
    assert [stream.ending().name for stream in streams] == ["OK", "OK"]
    small, dense = (stream.reply for stream in streams)
    assert (dense.usage.slow_steps, dense.usage.fast_steps) == (19, 0)

    prefill, slow, fast = (server.enum(f"STEP_KIND_{kind}") for kind in ("PREFILL", "SLOW", "FAST"))
    steps = [token.step for token in small.tokens]
    assert steps[0] == prefill
    assert 2 <= steps.count(slow) <= 4  # one in every 4 to 8
    assert small.usage.slow_steps == steps.count(slow) == server.metric("sfi_refreshes_total", policy="small")
    assert small.usage.fast_steps == steps.count(fast) == 19 - steps.count(slow)
    assert server.metric("sfi_decode_steps_total", policy="small", kind="fast") == steps.count(fast)
    in_context = server.metric("sfi_kv_tokens_in_context_total", policy="small")
    assert in_context == sum(range(81, 100))
    assert 0 < server.metric("sfi_kv_tokens_read_total", policy="small") < in_context


def test_the_end_of_a_sentence_triggers_a_slow_step(server):
    before = server.metric("sfi_refreshes_total", trigger="boundary")
    ids = server.tokenize(" one two three four five. Six")
    fields = {"token_ids": {"ids": range(1000, 1080)}, "stop": {"max_tokens": len(ids)}}
    reply = server.generate(**fields, forced_token_ids=ids, sfi_policy="eager")
    assert (reply.usage.slow_steps, reply.tokens[-1].step) == (1, server.enum("STEP_KIND_SLOW"))
    assert server.metric("sfi_refreshes_total", trigger="boundary") == before + 1
