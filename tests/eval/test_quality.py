"""On SmolLM2-135M, with a short context and a budget to match, `fast` holds up where the others do not."""

import json
from pathlib import Path

import pytest

CONFIG = Path(__file__).parents[2] / "config/eval.yaml"
# Continuation is left out: it takes thousands of steps to tell the policies apart there.
TASKS = ["copy-code", "copy-prose", "lookup"]
RIVALS = ["paper", "streaming", "snapkv", "pyramidkv"]
FLAGS = "--length 640 --budget 196 --tokens 48 --cases 2 --seed 3 --gpu-memory-utilization 0.3"


@pytest.fixture(scope="module")
def rows(run_eval, device, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "eval.yaml"
    config.write_text(CONFIG.read_text() + f"  no-echo: {json.dumps({'base': 'fast', 'echo_pages': 0})}\n")
    run = run_eval("--config", config, "--device", device, *FLAGS.split(), "--task", *TASKS)
    assert run.returncode == 0, run.stderr
    print(run.stdout)
    return run.rows


def shortcomings(rows, policy):
    def agreement(task, of):
        return rows[task, of]["agreement"]["value"]

    found = [f"{rival} on {t}" for t in TASKS for rival in RIVALS if agreement(t, rival) >= agreement(t, policy)]
    # A selection can hold most of so short a passage, so look-ups depend on echo pages more than copies do.
    if rows["lookup", policy]["kept"]["value"] < 0.5:
        found.append("ids")
    if rows["all", policy]["kept"]["value"] < 0.75:
        found.append("answers")
    return found


def test_fast_beats_the_rivals_and_keeps_what_dense_gets_right(rows):
    assert rows["all", "dense"]["right"]["count"] >= 12
    assert rows["all", "fast"]["kv_read_share"] < 0.4
    assert shortcomings(rows, "fast") == []


def test_without_echo_pages_it_does_not(rows):
    assert {"ids", "answers"} <= set(shortcomings(rows, "no-echo"))


def test_the_noise_floor_is_far_below_any_policy(rows):
    assert rows["all", "noise floor"]["agreement"]["value"] > 0.95
    assert rows["all", "noise floor"]["kl"]["value"] < rows["all", "fast"]["kl"]["value"] / 10
