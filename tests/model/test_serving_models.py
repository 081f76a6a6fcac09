"""Ranks, loading and refusals, on real servers."""

import ctypes
import json
import math
import os
import re
import signal
import struct
import subprocess
from pathlib import Path

import grpc
import pytest

from tests.cli.mock_hub import MODEL, MockHub
from tests.support.server import PATIENCE_S, serve, wait_until
from tests.support.streams import ENDLESS, Stream, lasting
from tests.support.tiny_model import TINY_CONFIG

TINY_SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "head_dim": 64,
    "num_experts": 16,
    "moe_intermediate_size": 64,
    "vocab_size": 256,
}
SMALL_POOL = ["--device", "cpu", "--num-gpu-blocks-override", 64]


def serve_tiny_experts(bin_dir, ranks):
    flags = ["--load-format", "dummy", "--hf-overrides", json.dumps(TINY_SHAPE), "-tp", ranks]
    sizes = ["--max-model-len", "512K", "--num-gpu-blocks-override", "32K"]
    return serve(bin_dir, "Qwen3-235B-A22B-FP8", *flags, "--device", "cpu", *sizes)


def refusal(bin_dir, *arguments, env=None):
    command = [bin_dir / "sfi", "serve", *map(str, arguments), "--port", "0", "--grpc-port", "0"]
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert run.returncode == 1, run.stderr
    return run.stderr.splitlines()[-1]


def test_a_ranks_failure_restarts_its_whole_worker(bin_dir):
    with serve_tiny_experts(bin_dir, ranks=8) as server:
        request = lasting(12) | {"sampling": {"seed": 1}}
        before = server.generate(**request).ids
        assert len(before) == 12
        stream = Stream(server, **ENDLESS).started()

        (worker,) = server.worker_pids()
        threads = Path(f"/proc/{worker}/task").iterdir()
        rank = next(thread for thread in threads if (thread / "comm").read_text() == "sfi-rank-5\n")
        assert ctypes.CDLL(None).tgkill(worker, int(rank.name), signal.SIGUSR1) == 0  # fatal, with no core
        assert stream.ending() == grpc.StatusCode.UNAVAILABLE

        wait_until(lambda: server.worker_pids() != [worker], "the worker is restarted")
        server.wait_ready()
        assert server.generate(**request).ids == before
        assert server.metric("sfi_worker_restarts_total") == 1


@pytest.mark.parametrize("name", ["GLM-4.5-Air-AWQ", "Devstral-Small-FP8"])
def test_a_cached_prompt_under_exact_continues_as_under_dense(bin_dir, name):
    shape = {key: size for key, size in TINY_SHAPE.items() if key != "num_experts"} | {"intermediate_size": 128}
    flags = ["--load-format", "dummy", "--hf-overrides", json.dumps(shape), "-tp", 2]
    with serve(bin_dir, name, *flags, *SMALL_POOL) as server:
        request = lasting(24) | {"token_ids": {"ids": list(range(10, 60)) * 3}, "sampling": {"seed": 1}}
        dense = server.generate(**request)
        exact = server.generate(**request | {"sfi_policy": "exact"})
        assert len(dense.ids) == 24
        assert exact.ids == dense.ids
        assert exact.usage.cached_tokens >= 128


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("Qwen3.5-35B-A3B", {"linear_num_key_heads": 2, "linear_num_value_heads": 4}),
        ("Gemma-3-27B", {"num_experts": None, "num_key_value_heads": 2, "intermediate_size": 64, "sliding_window": 50}),
        (
            "Gemma-4-26B-A4B",
            {"top_k_experts": 2, "num_key_value_heads": 2, "intermediate_size": 64, "sliding_window": 50},
        ),
    ],
)
def test_a_next_turn_resumes_from_a_snapshot_and_its_pages_in_host_memory(bin_dir, device, name, keys):
    shape = TINY_SHAPE | {"num_hidden_layers": 6} | keys
    flags = ["--load-format", "dummy", "--hf-overrides", json.dumps(shape), "--device", device]
    with serve(bin_dir, name, *flags, "--num-gpu-blocks-override", 40, "--kv-offloading-size", 0.1) as server:

        def generate(prompt, policy="exact", salt=""):
            fields = {"token_ids": {"ids": prompt}, "sampling": {"seed": 1}, "sfi_policy": policy, "cache_salt": salt}
            return server.generate(**lasting(24) | fields)

        first = list(range(10, 90)) * 5
        second = first + generate(first).ids + [7] * 30
        generate([5] * 590)  # takes the whole pool
        warm = generate(second)
        assert warm.usage.cached_tokens == 384
        assert warm.ids == generate(second, "dense", salt="cold").ids


def test_a_size_that_does_not_divide_is_refused(bin_dir):
    line = refusal(bin_dir, "Qwen3-30B-A3B", "--load-format", "dummy", "--device", "cpu", "-tp", 3)
    assert "does not divide 32 attention heads; these sizes can: 1, 2, 4, 8" in line


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_fetched(bin_dir, tmp_path, smollm2_dir):
    petabyte = TINY_CONFIG | {
        "hidden_size": 1 << 20,
        "intermediate_size": 1 << 22,
        "num_hidden_layers": 40,
        "head_dim": 64,
    }
    with MockHub() as hub:
        hub.publish({"config.json": petabyte, "tokenizer.json": {}, "model.safetensors": b"weights"})
        env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.endpoint, "CUDA_VISIBLE_DEVICES": ""}
        env["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
        line = refusal(bin_dir, MODEL, env=env)
        assert re.search(r"on the CPU .* weights take \d+\.\d GiB, and .* GiB of RAM .* --device cuda", line)
        assert hub.downloads("model.safetensors") == []

        fitting = [MODEL, *SMALL_POOL, "--hf-overrides", json.dumps(TINY_CONFIG)]
        assert "tokenizer.json" in refusal(bin_dir, *fitting, env=env)
        assert hub.downloads("model.safetensors") == []

        assert "model.safetensors" in refusal(bin_dir, *fitting, "--tokenizer", smollm2_dir, env=env)
        assert hub.downloads("model.safetensors") == [0]


def write_zeros(folder, layers=12, hidden=1024, width=2048):
    """A Llama checkpoint of zeros, as a sparse file. Gives its size."""
    config = TINY_CONFIG | {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width}
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 2, "head_dim": 64}))
    shapes = {"model.embed_tokens": [256, hidden], "lm_head": [256, hidden], "model.norm": [hidden]}
    layer = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    layer |= {"self_attn.q_proj": [128, hidden], "self_attn.o_proj": [hidden, 128]}
    layer |= {"self_attn.k_proj": [64, hidden], "self_attn.v_proj": [64, hidden]}
    layer |= {"mlp.gate_proj": [width, hidden], "mlp.up_proj": [width, hidden], "mlp.down_proj": [hidden, width]}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    entries, size = {}, 0
    for name, shape in shapes.items():
        end = size + 2 * math.prod(shape)
        entries[name + ".weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, end]}
        size = end
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + size)
    return size


@pytest.mark.parametrize("ranks", [1, 2])
def test_loading_does_not_keep_the_checkpoint_in_memory(bin_dir, tmp_path, ranks):
    def peak_bytes(load_format):
        with serve(bin_dir, tmp_path, *SMALL_POOL, "-tp", ranks, "--load-format", load_format) as server:
            status = Path(f"/proc/{server.worker_pids()[0]}/status").read_text()
            return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])

    size = write_zeros(tmp_path)
    assert peak_bytes("safetensors") - peak_bytes("dummy") < size / 3
