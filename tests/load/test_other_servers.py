"""`sfi bench load` against a mock of another server: what it sends, and what it makes of each way to fail."""

import re
import signal
import threading
import time

import pytest

from tests.load.mock_openai import KNOWN_FIELDS, delta, event, mock_openai, usual_reply
from tests.support.server import PATIENCE_S


@pytest.fixture
def mock():
    with mock_openai() as server:
        yield server


def conversation_of(request):
    return int(re.search(r"Log (\d+):", request["messages"][0]["content"])[1])


def test_it_sends_only_what_vllm_knows_and_shows_what_is_not_reported(load, mock):
    run = load(mock.url + "/v1/", "--turns", 3, "--temperature", 0.5)
    assert set().union(*mock.probes, *mock.turns) == KNOWN_FIELDS
    assert {(turn["model"], turn["temperature"], turn["ignore_eos"]) for turn in mock.turns} == {("theirs", 0.5, True)}
    first, second, third = (turn["messages"] for turn in mock.turns if conversation_of(turn) == 1)
    assert (third[:1], third[:3]) == (first, second)
    assert [message["role"] for message in third] == ["user", "assistant"] * 2 + ["user"]
    assert third[1]["content"] == " word word end"

    (result,) = run.results
    assert result["first_turns"]["mean_prompt_tokens"] == pytest.approx(200, abs=10)
    assert (result["policy"], result["slow_share"], result["later_turns"]["cached_share"]) == (None, None, None)
    assert re.search(r"^slow share +-$", run.out, re.MULTILINE)


def test_a_seed_gives_the_same_text_under_a_new_salt(load, mock):
    def turns(seed):
        mock.turns.clear()
        load(mock.url, "--seed", seed, "--max-concurrency", 1)
        return [turn["messages"][-1]["content"] for turn in mock.turns], {turn["cache_salt"] for turn in mock.turns}

    (text, salts), (same_text, new_salts), (other_text, _) = turns(5), turns(5), turns(6)
    assert text == same_text
    assert len({*text, *other_text}) == 8
    assert len(salts | new_salts) == 4
    assert [conversation_of(turn) for turn in mock.turns] == [0, 0, 1, 1]


@pytest.mark.parametrize("flags", [["--policy", "fast"], ["--force-replies"]])
def test_what_only_sfi_can_do_is_refused(load, mock, flags):
    assert f"{flags[0]} needs an sfi server" in load(mock.url, *flags, status=1).err
    assert not mock.turns


def test_errors_are_counted_by_kind_and_end_their_conversations(load, mock):
    replies = [
        (429, '{"error": {"message": "the queue is full"}}'),
        (429, '{"object": "error", "message": "the queue is full"}'),
        (502, "<h1>Bad\nGateway</h1>"),
        [delta(content="a"), event({"error": {"message": "the worker died"}})],
        [delta(content="a"), None],
        [delta(content="a")],
        ["data: {not JSON\n\n"],
        [delta("length", content="a")],
    ]
    mock.reply = lambda request: (*replies, usual_reply(request))[conversation_of(request)]
    run = load(mock.url, "--conversations", len(replies) + 1, status=1)
    (result,) = run.results
    counts = {kind: error["count"] for kind, error in result["errors"].items()}
    assert counts == {"HTTP 429": 2, "HTTP 502": 1, "error event": 1, "cut off": 2, "bad reply": 2}
    assert (result["first_turns"]["count"], result["later_turns"]["count"], result["output_tokens"]) == (1, 1, 6)
    for line in ("HTTP 429: the queue is full", "<h1>Bad Gateway</h1>", "1 x error event, first: the worker died"):
        assert line + "\n" in run.out
    assert run.err.endswith("sfi: 8 of the turns failed\n")


def test_hundreds_of_streams_are_open_at_once(load, mock):
    everyone = threading.Barrier(400, timeout=PATIENCE_S)

    def reply_together(request):
        everyone.wait()
        return usual_reply(request)

    mock.reply = reply_together
    (result,) = load(mock.url, "--conversations", 400, "--turns", 1).results
    assert result["first_turns"]["count"] == 400


def test_pauses_and_starts_are_waited_for_and_the_first_token_is_timed(load, mock):
    """Only lower bounds, which no machine can beat."""
    mock.reply = lambda request: time.sleep(0.05) or usual_reply(request)
    (paused,) = load(mock.url, "--conversations", 1, "--turns", 5, "--pause", 0.1).results
    assert paused["seconds"] >= 5 * 0.05 + 4 * 0.05
    assert min(paused[turns]["ttft_ms"]["p50"] for turns in ("first_turns", "later_turns")) >= 50
    mock.reply = usual_reply
    (spread,) = load(mock.url, "--conversations", 50, "--turns", 1, "--conversation-rate", 100).results
    assert spread["seconds"] >= 0.3


def test_progress_is_shown_and_a_signal_keeps_the_figures_so_far(load, mock):
    def hang_in_later_turns(request):
        if len(request["messages"]) > 1:
            mock.ended.wait(PATIENCE_S)
        return usual_reply(request)

    mock.reply = hang_in_later_turns
    process = load.start(mock.url)
    next(line for line in process.stderr if line.endswith(" s, 2 of 4 turns done, 0 failed, 2 in flight\n"))
    process.send_signal(signal.SIGINT)
    run = load.finish(process, status=1)
    (result,) = run.results
    assert (result["complete"], result["first_turns"]["count"], result["errors"]) == (False, 2, {})
    assert "default (stopped)" in run.out
