"""`sfi eval` with a real worker, on SmolLM2's tokenizer and one tiny layer of random weights."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from benchmarks import quality_chart

CONFIG = Path(__file__).parents[2] / "config/eval.yaml"
TINY = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
TINY_FLAGS = ["--load-format", "dummy", "--hf-overrides", json.dumps(TINY), "--device", "cpu", "--cpu-threads", "1"]
# With tied embeddings, random weights repeat the last token whatever they attend to.
UNTIED = ["--hf-overrides", json.dumps(TINY | {"tie_word_embeddings": False})]
TASKS = "copy-code copy-prose lookup needles chain json second-question edit chinese continue drift"
SMALL = "--length 1K --tokens 12 --drift-tokens 41 --cases 2 --budget 196"


@pytest.fixture(scope="module")
def tiny_eval(run_eval):
    def run(flags, *more, fails=False, **where):
        process = run_eval(*TINY_FLAGS, "--config", CONFIG, *flags.split(), *more, **where)
        assert (process.returncode != 0) == fails, process.stderr
        return process

    return run


@pytest.fixture
def prompts(tmp_path):
    def write(content):
        path = tmp_path / "mine.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def code(tmp_path):
    def write(files):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder

    return write


def function(name):
    return f"def {name}():\n" + "".join(f"    {name}_step_{number}()\n" for number in range(5))


def test_the_default_tasks_are_like_an_agents_work(tiny_eval):
    run = tiny_eval("--length 2500 --tokens 4 --cases 1 --budget 196")
    cases = run.report["cases"]
    assert [case["task"] for case in cases] == ["code-edit", "code-review", "tool-call"]
    assert {"fast", "paper"} < run.report["policies"].keys()
    for case in cases:
        assert 2200 < case["prompt_tokens"] <= 2500
        assert case["target"]
        assert all(row["output"] and len(row["right"]) == len(case["answers"]) for row in case["policies"].values())
        assert f"dense has only 0 of {len(case['answers'])} answers right on {case['task']}" in run.stdout
    assert f"code {run.report['settings']['code_checksum']}," in run.stdout


@pytest.fixture
def with_template(smollm2_dir, tmp_path):
    def write(template):
        for path in smollm2_dir.iterdir():
            if path.name != "chat_template.jinja":
                (tmp_path / path.name).symlink_to(path)
        (tmp_path / "chat_template.jinja").write_text(template)
        return tmp_path

    return write


def test_a_template_with_tools_gets_calls_and_results_as_messages(tiny_eval, with_template):
    """The template reports what it was given by refusing it."""
    model = with_template(
        """{# <tool_call>{"name": 0, "arguments": 0} #}{{ raise_exception([
        tools[1].function.name, messages[1].tool_calls[0].function.arguments.page, messages[2].role, messages[-1].role,
        add_generation_prompt, enable_thinking] | join(" ")) }}"""
    )
    assert "roll_back 1 tool user True False" in tiny_eval("--task tool-call", model=model, fails=True).stderr


def test_the_look_ups_fill_their_length_with_several_answers(tiny_eval):
    run = tiny_eval(f"{SMALL} --cases 1 --policy fast --task json-fields chinese-lookup paraphrase thinking")
    assert len(run.report["cases"]) == 4
    for case in run.report["cases"]:
        assert 900 < case["prompt_tokens"] <= 1024
        assert len(case["answers"]) >= 5


def test_only_the_task_of_thinking_turns_it_on(tiny_eval, with_template):
    model = with_template("{{ raise_exception('thinking is ' ~ enable_thinking) }}")
    assert "thinking is True" in tiny_eval("--task thinking --length 1K", model=model, fails=True).stderr
    assert "thinking is False" in tiny_eval("--task paraphrase", model=model, fails=True).stderr


def test_without_teacher_forcing_the_outputs_are_the_same(tiny_eval):
    forced, free = (tiny_eval(f"{SMALL} --task lookup", *UNTIED, *flags) for flags in ([], ["--no-teacher-forcing"]))
    for ours, theirs in zip(free.report["cases"], forced.report["cases"], strict=True):
        for name, row in ours["policies"].items():
            assert all(row[key] == theirs["policies"][name][key] for key in ["output", "same_output", "right"])
    row = free.rows["lookup", "streaming"]
    assert (row["agreement"], row["kl"], row["same_outputs"]) == (None, None, 0)
    assert 180 <= row["fast_step_tokens"] < 230


def test_a_policy_with_a_sparse_prefill_has_its_own_pages_and_first_token(tiny_eval, tmp_path):
    config = tmp_path / "eval.yaml"
    config.write_text("policies: {skim: {base: dense, prefill_share: 0.25, prefill_floor: 128, prefill_tail: 16}}")
    flags = [f"{SMALL} --task lookup --policy skim fast", "--config", config, "--num-gpu-blocks-override"]
    run = tiny_eval(*flags, 140)
    assert run.rows["lookup", "skim"]["steps"] == run.rows["lookup", "fast"]["steps"] + 2
    assert run.report["policies"]["skim"]["prefill_share"] == 0.25
    assert "took no fast step" not in run.stdout
    assert "the KV pool has 110" in tiny_eval(*flags, 110, fails=True).stderr


def test_a_time_limit_lets_the_cases_that_have_begun_end(tiny_eval):
    run = tiny_eval(f"{SMALL} --task lookup --time-limit 0.001 --max-num-seqs 2")
    assert [case["name"] for case in run.report["cases"]] == ["lookup 1"]
    assert not run.report["complete"]
    assert "1 of 2 cases done: --time-limit" in run.stderr


def test_a_run_that_is_killed_has_saved_the_cases_that_ended(bin_dir, smollm2_dir, prompts, tmp_path):
    lines = ['{"prompt": "a", "max_tokens": 2}'] + ['{"prompt": "b", "max_tokens": 8000}'] * 20
    output = tmp_path / "results.json"
    command = [bin_dir / "sfi", "eval", smollm2_dir, *TINY_FLAGS, "--json", output]
    with subprocess.Popen([*command, "--prompts", prompts("\n".join(lines))]) as process:
        while process.poll() is None and not (output.exists() and output.read_text().endswith("\n}\n")):
            time.sleep(0.05)
        process.kill()
    report = json.loads(output.read_text())
    assert not report["complete"]
    assert report["cases"][0]["name"].endswith("mine.jsonl:1")


def test_losses_are_compared_with_the_first_policys(tiny_eval, prompts):
    lines = [{"prompt": " ".join(str(step * number % 997) for number in range(200))} for step in (7, 11)]

    def run():
        path = prompts("\n".join(map(json.dumps, lines)))
        return tiny_eval(f"{SMALL} --policy streaming paper", *UNTIED, "--prompts", path)

    for line, case in zip(lines, run().report["cases"], strict=True):
        line["expected"] = case["policies"]["dense"]["output"]
    scored = run()
    lost = {name: 2 - scored.rows["prompts", name]["kept"]["count"] for name in ["streaming", "paper"]}
    assert scored.rows["prompts", "paper"]["loss_ratio"]["value"] == lost["paper"] / lost["streaming"]
    assert re.search(
        rf"times streaming's loss.*\nnoise floor +0/2 .*\nstreaming +{lost['streaming']}/2 ", scored.stdout
    )
    assert "| `prompts` | 2 of 2 | 2 |" in quality_chart.table_of(scored.report)


def test_a_folder_of_code_gives_the_same_cases_however_it_is_saved(tiny_eval, code):
    def run(files):
        return tiny_eval(f"{SMALL} --task code-edit --policy fast --tokens 2", "--code", code(files))

    files = {"pkg/mine.py": function("mine"), "other.py": "import os\nimport sys\n"}
    clean = run(files).report
    assert clean["cases"][0]["answers"] == [f"mine_step_{number}()" for number in range(5)]
    assert clean["cases"][0]["target"].startswith("mine in pkg/mine.py")

    unusable = {
        ".venv/hidden.py": function("hidden"),
        "notes.txt": function("notes"),
        "wide.py": function("wide").encode("utf-16"),
        "chat.py": function("chat") + 'END = "<|im_end|>"',
    }
    untidy = run({name: "\ufeff" + text.replace("\n", "\r\n") for name, text in files.items()} | unusable)
    assert untidy.report["settings"]["code_checksum"] == clean["settings"]["code_checksum"]
    assert [case["prompt_tokens"] for case in untidy.report["cases"]] == [c["prompt_tokens"] for c in clean["cases"]]
    assert re.search(r"not UTF-8: .*/wide\.py", untidy.stderr)


@pytest.mark.parametrize(
    ("files", "cause"), [({"a.txt": "a"}, "has no .py files"), ({"a.py": "pass"}, "no function to ask about")]
)
def test_a_folder_without_usable_code_is_refused(tiny_eval, code, files, cause):
    assert cause in tiny_eval("", "--code", code(files), fails=True).stderr


def test_too_much_code_is_refused(tiny_eval, code):
    folder = code({"huge.py": ""})
    os.truncate(folder / "huge.py", 65 << 20)
    assert "more than 64 MiB of Python" in tiny_eval("", "--code", folder, fails=True).stderr


def test_reports_every_easy_task_and_policy(tiny_eval):
    run = tiny_eval(f"{SMALL} --task {TASKS}")
    policies = ["dense", "noise floor", "fast", "paper", "pyramidkv", "snapkv", "streaming"]
    assert list(run.rows) == [(task, policy) for task in [*TASKS.split(), "all"] for policy in policies]
    assert run.report["complete"]
    assert "All 21 cases done" in run.stderr
    assert all(700 < case["prompt_tokens"] <= 1024 for case in run.report["cases"])
    assert (run.rows["drift", "fast"]["cases"], run.rows["drift", "fast"]["steps"]) == (1, 40)
    assert "drift: agreement % in quarter" in run.stdout

    dense, floor, *sparse = (run.rows["all", policy] for policy in policies)
    assert (dense["slow_share"], dense["kv_read_share"], dense["same_outputs"]) == (1, 1, 21)
    assert (floor["slow_share"], floor["kv_read_share"]) == (0, 1)
    for row in sparse:
        assert 0.19 < row["kv_read_share"] < 0.25 + row["slow_share"]
        assert 180 <= row["fast_step_tokens"] < 230  # below the budget where there are too few echoes
        assert row["kl"]["value"] > 100 * floor["kl"]["value"]
        assert f"{100 * row['agreement']['value']:.1f} [" in run.stdout
    assert run.rows["all", "streaming"]["slow_share"] == run.rows["all", "snapkv"]["slow_share"] == 0


def test_exact_drafts_and_gives_the_output_of_dense(tiny_eval, tmp_path):
    config = tmp_path / "eval.yaml"
    config.write_text("policies: {eager: {base: exact, always_draft: true}}")
    row = tiny_eval(f"{SMALL} --task continue --policy eager", "--config", config).rows["continue", "eager"]
    assert (row["same_outputs"], row["agreement"]["value"]) == (2, 1)
    assert row["slow_share"] < 0.6


def test_a_budget_resizes_the_selection_or_else_the_window(tiny_eval):
    run = tiny_eval("--task continue --cases 1 --length 500 --tokens 4 --budget 1540")
    sizes = {name: (p["selected"], p["recent"], p["echo_pages"]) for name, p in run.report["policies"].items()}
    expected = {
        "fast": (767, 512, 16),
        "paper": (1280, 256, 0),
        "snapkv": (1280, 256, 0),
        "pyramidkv": (1280, 256, 0),
        "streaming": (0, 1536, 0),
    }
    assert sizes == expected
    assert "fast took no fast step on continue" in run.stdout


def test_a_case_depends_on_the_seed_but_not_on_the_other_tasks_or_the_pool(tiny_eval):
    def lookup(flags):
        return next(
            case for case in tiny_eval(f"{SMALL} --cases 1 {flags}").report["cases"] if case["task"] == "lookup"
        )

    alone = lookup("--task lookup")
    crowded = lookup("--task json,lookup --num-gpu-blocks-override 100")  # too few pages for all policies at once
    assert crowded["answers"] == alone["answers"] != lookup("--task lookup --seed 2")["answers"]
    for name, figures in alone["policies"].items():
        assert crowded["policies"][name]["kl"] == pytest.approx(figures["kl"], rel=0.01, abs=1e-9)


def test_reads_prompts_and_chats_and_scores_what_is_expected(tiny_eval, prompts):
    text = {"prompt": "one two three " * 100, "id": 7}
    output = tiny_eval(SMALL, "--prompts", prompts(json.dumps(text))).report["cases"][0]["policies"]["dense"]["output"]
    lines = [
        text | {"expected": [output, "never written"]},
        {"prompt": None, "messages": [{"role": "user", "content": "你好"}], "max_tokens": 1, "expected": "x"},
        text | {"task": "warm", "temperature": 2},
    ]
    content = "\ufeff" + "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    first, second, third = tiny_eval(SMALL, "--prompts", prompts(content)).report["cases"]
    assert (first["prompt_tokens"], first["policies"]["dense"]["right"]) == (301, [True, False])
    assert second["name"].endswith("mine.jsonl:3")
    assert (second["answers"], second["policies"]["fast"]["steps"]) == (["x"], 0)
    assert second["prompt_tokens"] > 20  # the template's
    assert (first["task"], third["task"]) == ("prompts", "warm")
    assert third["policies"]["dense"]["output"] != output


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a",}', "not valid JSON at byte 16"),
        (b'["a"]', "must be a JSON object"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"text": "a"}', 'exactly one of "prompt" and "messages"'),
        (b'{"prompt": ""}', "not empty"),
        (b'{"messages": [{"content": "a"}]}', "role"),
        (b'{"prompt": "a", "expected": 7}', '"expected" must be'),
        (b'{"prompt": "a", "max_tokens": 1.5}', '"max_tokens" must be'),
        (b'{"prompt": "a", "temperature": -1}', '"temperature" must be'),
        (b'{"prompt": "a", "task": "all"}', '"task" must be'),
        (b'{"prompt": "a", "max_tokens": 9000}', "do not fit the context of 8192"),
    ],
)
def test_a_bad_line_is_named(tiny_eval, prompts, line, cause):
    run = tiny_eval("", "--prompts", prompts(b'{"prompt": "fine"}\n' + line), fails=True)
    assert "mine.jsonl:2: " in run.stderr
    assert cause in run.stderr


@pytest.mark.parametrize(("content", "cause"), [("\n", "has no prompts"), ("{}".encode("utf-16"), "save it as UTF-8")])
def test_a_bad_file_is_refused(tiny_eval, prompts, content, cause):
    assert cause in tiny_eval("", "--prompts", prompts(content), fails=True).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--task lookups", "the nearest is 'lookup'"),
        ("--policy quick", "there is no policy 'quick'"),
        ("--budget 10", "--budget: fast: 10 tokens are too few"),
        ("--length 50", "raise --length"),
        ("--length 8K", "--length 8192 and --tokens 600 do not fit the context of 8192"),
        ("--length 8K --task lookup", "--length 8192 and --tokens 200 do not fit"),
        ("--code /missing", "--code: cannot read /missing: No such file"),
        ("--code /missing --task lookup", "--code: only the tasks code-edit and code-review"),
        ("--task drift --drift-tokens 8K", "--drift-tokens 8192 do not fit"),
        (f"{SMALL} --task lookup --num-gpu-blocks-override 70", "the KV pool has 70"),
        ("--json /missing/results.json", "--json: cannot write"),
        ("--prompts /missing.jsonl", "--prompts: "),
    ],
)
def test_bad_settings_are_refused_before_any_case_runs(tiny_eval, flags, cause):
    run = tiny_eval(flags, fails=True)
    assert cause in run.stderr
    assert run.stdout == ""


def test_the_results_never_overwrite_an_input(tiny_eval, prompts, tmp_path):
    path = prompts('{"prompt": "a"}')
    (tmp_path / "link").symlink_to(path)
    run = tiny_eval("", "--prompts", path, "--json", tmp_path / "link", fails=True)
    assert "--json: it would overwrite the file of --prompts" in run.stderr
    config = tmp_path / "eval.yaml"
    config.write_text("cases: 1")
    assert "the file of --config" in tiny_eval("", "--config", config, "--json", config, fails=True).stderr
    assert (path.read_text(), config.read_text()) == ('{"prompt": "a"}', "cases: 1")


def test_policies_of_the_file_that_are_left_out_are_named(tiny_eval):
    run = tiny_eval(f"{SMALL} --task lookup --policy fast", "--config", CONFIG.with_name("policies.yaml"))
    assert "leaves them out: snapkv, streaming, thorough, wide" in run.stderr


def test_the_prompts_of_real_text_load_and_fill_their_length(tiny_eval, prompts, smollm2_dir):
    script = [sys.executable, "-m", "benchmarks.eval_prompts", smollm2_dir / "tokenizer.json", "--length", "1000"]
    lines = subprocess.run([*script, "--cases", "1"], cwd=CONFIG.parents[1], capture_output=True, check=True).stdout
    cases = tiny_eval(SMALL, "--prompts", prompts(lines)).report["cases"]
    assert [case["task"] for case in cases] == ["real-copy-code", "real-copy-prose", "real-explain", "real-continue"]
    assert all(600 < case["prompt_tokens"] <= 1000 for case in cases)
