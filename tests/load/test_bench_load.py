"""`sfi bench load` against real servers, over both protocols. Counts and shares are checked; speed never is."""

import re
import signal
import socket
import subprocess

import pytest

from tests.support.certificates import write_certificate
from tests.support.server import PATIENCE_S, wait_until

ENDLESS = ["--output-tokens", 400_000]


@pytest.fixture(params=["grpc", "http"])
def target_of(request):
    def target(server, scheme="http"):
        return server.grpc_address if request.param == "grpc" else f"{scheme}://{server.http_address}"

    target.is_grpc = request.param == "grpc"
    return target


def test_each_policy_starts_cold_and_its_counts_are_the_servers(load, server, target_of):
    def steps():
        return [server.metric("sfi_decode_steps_total", policy="small", kind=kind) for kind in ("slow", "fast")]

    before = steps()
    flags = ["--conversations", 3, "--turns", 3, "--context", "1K", "--tool-tokens", 100, "--output-tokens", 400]
    run = load(target_of(server), *flags, "--policy", "small,dense", "--force-replies")
    slow, fast = (now - then for now, then in zip(steps(), before, strict=True))
    small, dense = run.results
    assert small["slow_share"] == pytest.approx(slow / (slow + fast))
    assert 0.022 < small["slow_share"] < 0.026  # one step in 40; unforced, it would be one in 64
    assert dense["slow_share"] == 1
    for result in run.results:
        first, later = result["first_turns"], result["later_turns"]
        assert (result["complete"], result["errors"], first["count"], later["count"]) == (True, {}, 3, 6)
        assert result["output_tokens"] == pytest.approx(result["output_tokens_per_s"] * result["seconds"]) == 9 * 400
        assert first["mean_prompt_tokens"] == pytest.approx(1024, abs=10)
        assert later["mean_prompt_tokens"] == pytest.approx(1024 + 1.5 * (400 + 100), abs=70)
        assert first["cached_share"] == 0
        assert 0.6 < later["cached_share"] < 1
        assert 0 < first["ttft_ms"]["max"] <= first["e2el_ms"]["max"] <= 1e3 * result["seconds"]
    assert run.report["model"] == "toy"
    assert re.search(r"^policy +small +dense\n(.*\n)+slow share +2\.\d% +100\.0%$", run.out, re.MULTILINE)


def test_a_shared_prefix_is_computed_once(load, server, target_of):
    flags = ["--conversations", 4, "--max-concurrency", 1, "--turns", 1, "--context", 1000, "--shared-prefix", 800]
    (result,) = load(target_of(server), *flags).results
    assert result["first_turns"]["cached_share"] == pytest.approx(3 / 4 * 800 / 1000, abs=0.02)


def test_hundreds_of_conversations_lose_nothing(load, server, target_of):
    (result,) = load(target_of(server), "--conversations", 300, "--context", 100, "--output-tokens", 8).results
    assert (result["errors"], result["output_tokens"]) == ({}, 300 * 2 * 8)


def test_a_conversation_that_outgrows_the_context_fails_there(load, serve_toy, target_of):
    with serve_toy("--max-model-len", 512) as server:
        run = load(target_of(server), "--turns", 4, "--tool-tokens", 200, status=1)
    ((kind, error),) = run.results[0]["errors"].items()
    assert (kind, error["count"]) == ("INVALID_ARGUMENT" if target_of.is_grpc else "HTTP 400", 2)
    assert "maximum context length" in error["first_message"]
    assert run.results[0]["later_turns"]["count"] == 2


def test_a_signal_cancels_the_streams(load, serve_toy, target_of):
    with serve_toy("--num-gpu-blocks-override", "64K") as server:
        process = load.start(target_of(server), *ENDLESS, "--policy", "dense", "fast")
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2, "both conversations run")
        process.send_signal(signal.SIGTERM)
        (result,) = load.finish(process, status=1).results
        assert (result["policy"], result["complete"], result["errors"]) == ("dense", False, {})
        wait_until(lambda: server.metric("vllm:request_success_total", finished_reason="abort") == 2, "both end")


def test_a_server_that_does_not_answer_times_out(load, target_of):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        run = load(address if target_of.is_grpc else f"http://{address}", "--timeout", 0.2, status=1)
    assert re.search("Deadline Exceeded|[Tt]imed out|[Tt]imeout", run.err)


def test_tls_and_a_key(load, tls_server, target_of, tmp_path):
    target, key = target_of(tls_server, "https"), ["--api-key", tls_server.key]
    run = load(target, "--cacert", tls_server.certificate, *key, "--force-replies")
    assert run.results[0]["output_tokens"] == 12
    assert tls_server.key not in run.out + run.err + str(run.report)
    assert "--api-key" in load(target, "--cacert", tls_server.certificate, status=1).err
    assert "--cacert" in load(target, "--tls", *key, status=1).err
    assert "--cacert" in load(target, "--cacert", write_certificate(tmp_path / "other")[0], *key, status=1).err


def test_chat_speaks_tls_too(bin_dir, tls_server):
    def chat(*flags):
        command = [bin_dir / "sfi", "chat", "--target", tls_server.grpc_address, "--api-key", tls_server.key, *flags]
        return subprocess.run(
            [*command, "--max-tokens", "4", "Hi"], capture_output=True, timeout=PATIENCE_S, check=False
        )

    assert b"; 4 tokens" in chat("--cacert", tls_server.certificate).stderr
    assert b"add --tls" in chat().stderr
    assert b"but got a URL" in chat("--target", f"https://{tls_server.http_address}").stderr


def test_refusals_name_their_cause_before_any_load(load, server, target_of, tmp_path):
    (tmp_path / "empty.pem").write_text("")
    for flags, status, cause in [
        (["--policy", "dense", "nameless"], 1, "nameless"),
        (["--model", "other"], 1, "other"),
        (["--shared-prefix", 201], 1, "--shared-prefix is a part of --context"),
        (["--conversations", 5000], 1, "need --max-concurrency"),
        (["--json", tmp_path / "no/folder.json"], 1, "--json: cannot write"),
        (["--turns", 0], 2, "--turns: expected a whole number from 1"),
        (["--policy", "dense,"], 2, "--policy: the value is empty"),
        (["--cacert", tmp_path / "empty.pem"], 2, "is not a regular file of PEM certificates"),
        (["--target", f"http://{server.http_address}", "--tls"], 2, "write https://"),
    ]:
        run = load(target_of(server), *flags, status=status)
        assert (run.out, run.err.count("\n")) == ("", 1), run.err
        assert cause in run.err
