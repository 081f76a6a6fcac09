"""sfi-worker as a process, on a socket that the test holds the other end of."""

import contextlib
import json
import signal
import socket
import struct
import subprocess

import pytest

CONFIG = {
    "model_type": "qwen3",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "vocab_size": 64,
    "max_position_embeddings": 64,
    "rope_theta": 1e4,
}
# Numbers from proto/sfi/worker/v1/worker.proto.
AUTO, CUDA, CPU = 1, 2, 3
BF16 = 1
PROGRESS, LIMITS, START_FAILURE = 1, 2, 3


def nested(number, payload):
    assert 128 <= len(payload) < 128 * 128
    return bytes([number << 3 | 2, len(payload) % 128 | 128, len(payload) // 128]) + payload


@contextlib.contextmanager
def started_worker(bin_dir, device):
    """Yields the process, the stream, and the kind and bytes of the message that ends the handshake."""
    ours, theirs = socket.socketpair()
    ours.settimeout(60)
    command = ["sh", "-c", 'CUDA_VISIBLE_DEVICES= exec "$0" 3<&0', bin_dir / "sfi-worker"]
    with ours, theirs, subprocess.Popen(command, stdin=theirs, stderr=subprocess.PIPE, text=True) as process:
        theirs.close()
        try:
            # dummy_weights, device, num_workers, num_pages_override and kv_type, whose tag takes two bytes.
            numbers = bytes([3 << 3, 1, 4 << 3, device, 6 << 3, 1, 12 << 3, 8, 18 << 3, 1, BF16])
            options = nested(1, nested(2, json.dumps(CONFIG).encode()) + numbers)
            ours.sendall(struct.pack("=I", len(options)) + options)
            with ours.makefile("rb") as stream:
                kind = PROGRESS
                while kind == PROGRESS:
                    message = stream.read(*struct.unpack("=I", stream.read(4)))
                    kind = message[0] >> 3
            yield process, ours, kind, message
        finally:
            process.kill()


@pytest.mark.parametrize("arguments", [[], ["--help"]])
def test_says_what_it_is_when_started_by_hand(bin_dir, arguments):
    run = subprocess.run([bin_dir / "sfi-worker", *arguments], capture_output=True, text=True, timeout=60, check=False)
    assert run.returncode == 2
    assert "sfi serve" in run.stderr


def test_outlives_stop_signals_and_exits_when_the_stream_closes(bin_dir):
    with started_worker(bin_dir, CPU) as (process, stream, kind, _):
        assert kind == LIMITS
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGTERM)
        stream.close()
        assert process.wait(timeout=60) == 0


def test_auto_says_why_it_runs_on_the_cpu(bin_dir):
    with started_worker(bin_dir, AUTO) as (process, stream, kind, _):
        assert kind == LIMITS
        stream.close()
        assert "running on the CPU: " in process.communicate(timeout=60)[1]


def test_cuda_without_a_gpu_is_a_start_failure(bin_dir):
    with started_worker(bin_dir, CUDA) as (process, _, kind, message):
        assert kind == START_FAILURE
        assert b"--device cuda cannot be used: " in message
        assert process.wait(timeout=60) == 1
