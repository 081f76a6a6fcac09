"""lm-evaluation-harness against the HTTP API, on a task that needs no download."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import serve

pytestmark = pytest.mark.full

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}
GENERATION = {
    "doc_to_target": "{{city}}",
    "output_type": "generate_until",
    "generation_kwargs": {"until": ["\n"], "max_gen_toks": 16, "do_sample": False},
    "filter_list": [
        {
            "name": "city",
            "filter": [{"function": "regex", "regex_pattern": "|".join(CAPITALS.values())}, {"function": "take_first"}],
        }
    ],
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
}


@pytest.fixture(scope="module")
def lm_eval(pytestconfig):
    """The program, in a venv of its own, because its pins clash with ours."""
    venv = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sfi" / "lm-eval"
    if not (venv / "bin/pip").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    requirements = pytestconfig.rootpath / "tests/requirements-lm-eval.txt"
    subprocess.run([venv / "bin/pip", "install", "--quiet", "--no-compile", "-r", requirements], check=True)
    return venv / "bin/lm_eval"


@pytest.fixture(scope="module")
def smollm2(bin_dir, smollm2_dir):
    with serve(
        bin_dir, smollm2_dir, "--device", "cpu", "--max-model-len", 512, "--served-model-name", "smol"
    ) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "route", "flags"),
    [
        ("local-completions", "completions", []),
        ("local-chat-completions", "chat/completions", ["--apply_chat_template"]),
    ],
    ids=["completions", "chat"],
)
def test_a_generation_task_is_scored(lm_eval, smollm2, tmp_path, model, route, flags):
    data = tmp_path / "capitals.jsonl"
    data.write_text("".join(json.dumps({"country": key, "city": city}) + "\n" for key, city in CAPITALS.items()))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    prompt = (
        "What is the capital of {{country}}?"
        if flags
        else "The capital of Spain is Madrid.\nThe capital of {{country}} is"
    )
    (tmp_path / "capitals.yaml").write_text(
        json.dumps({"task": "capitals", "doc_to_text": prompt} | source | GENERATION)
    )

    url = f"http://{smollm2.http_address}/v1/{route}"
    arguments = f"model=smol,base_url={url},num_concurrent=4,tokenizer_backend=None,tokenized_requests=False"
    command = [lm_eval, "--model", model, "--model_args", arguments, "--tasks", "capitals", *flags]
    command += ["--gen_kwargs", "sfi_policy=exact,temperature=0"]
    offline = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    before = smollm2.metric("sfi_decode_steps_total", policy="exact")
    subprocess.run(
        [*command, "--include_path", tmp_path, "--output_path", tmp_path], env=os.environ | offline, check=True
    )

    (results,) = tmp_path.rglob("results_*.json")
    assert json.loads(results.read_text())["results"]["capitals"]["exact_match,city"] >= 0.75
    assert smollm2.metric("sfi_decode_steps_total", policy="exact") > before
