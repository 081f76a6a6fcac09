"""`sfi bench` with a real worker on a tiny shape. Counts and shares are checked; speed never is."""

import json
import re
import subprocess

import pytest

TINY = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 1024,
}
POLICIES = """policies:
  small: {base: fast, selected: 59, recent: 32, echo_pages: 2}
  drafts: {base: exact, selected: 59, recent: 32, echo_pages: 2, always_draft: true}
  skim: {base: dense, prefill_share: 0.25, prefill_floor: 0, prefill_tail: 16}
"""


@pytest.fixture
def bench(bin_dir, tmp_path):
    """Runs the command, and gives its process the parsed JSON as `report`."""
    config = tmp_path / "bench.yaml"
    config.write_text(POLICIES)

    def run(flags, model="Qwen3-0.6B", pages=1024):
        output = tmp_path / "results.json"
        command = [bin_dir / "sfi", "bench", model, "--hf-overrides", json.dumps(TINY), "--config", config]
        command += ["--json", output, "--device", "cpu", "--cpu-threads", "1", "--num-gpu-blocks-override", str(pages)]
        process = subprocess.run([*command, *flags.split()], capture_output=True, text=True, timeout=120, check=False)
        process.report = json.loads(output.read_text() or "null") if output.exists() else None
        return process

    return run


def results_of(process):
    assert process.returncode == 0, process.stderr
    return process.report["results"]


def test_a_policy_with_sparse_prefill_is_timed_on_prompts_of_its_own(bench):
    run = bench("--case 1x1K --policy dense --policy small --policy skim --steps 8")
    dense, small, skim = (result["prefill_s"] for result in results_of(run))
    assert dense == small != skim
    assert re.findall(r"prefilled (\d+) tokens in", run.stderr) == ["1024", "1024"]


def test_runs_the_grid_and_prefills_each_prompt_once(bench):
    run = bench("--rows 1,4 --context 512 640 --policy small --policy dense --case 2x1K --steps 80")
    results = results_of(run)
    cases = [(1, 512), (4, 512), (1, 640), (4, 640), (2, 1024)]
    expected = [(rows, context, policy) for rows, context in cases for policy in ("small", "dense")]
    assert [(r["rows"], r["context"], r["policy"]) for r in results] == expected
    assert re.findall(r"prefilled (\d+) tokens in", run.stderr) == ["512", "1536", "640", "1920", "2048"]
    for result in results:
        assert result["steps"] == 80
        assert result["mean_context_tokens"] == result["context"] + 80 + 40.5
        assert result["slow_share"] == (1 if result["policy"] == "dense" else 1 / 40)
        assert (result["fast_step_ms"] is None) == (result["policy"] == "dense")
        assert (result["all_slow_step_ms"] is None) == (result["policy"] == "dense")
        assert result["tokens_per_s"] * result["mean_step_ms"] == pytest.approx(1000 * result["rows"])
        assert result["request_s"] == pytest.approx(result["prefill_s"] + result["decode_s"])
    assert re.search(r"^2x1K +small .* 2\.5% ", run.stdout, re.MULTILINE)
    assert run.report["device"] == "cpu"
    assert run.report["device_name"] in run.stdout


@pytest.mark.parametrize("step_tokens", [512, 24], ids=["rows start together", "rows start apart"])
@pytest.mark.parametrize(("flag", "steps_with_a_slow_row"), [("--stagger", 4 / 40), ("--no-stagger", 1 / 40)])
def test_rows_are_slow_in_turn_or_together(bench, step_tokens, flag, steps_with_a_slow_row):
    (result,) = results_of(
        bench(f"--case 4x500 --policy small --steps 80 {flag} --max-num-batched-tokens {step_tokens}")
    )
    assert result["slow_share"] == 1 / 40
    assert result["slow_step_share"] == steps_with_a_slow_row


def test_fast_steps_use_every_echo_page(bench):
    (result,) = results_of(bench("--case 1x3K --policy fast"))
    read = []
    for step in range(80, 80 + 512):
        length, age = 3072 + 1 + step, step % 40
        window = length - (length - age - 512) // 16 * 16
        read.append(4 + 1536 + 1 + 16 * 16 + window if age else length)
    assert result["mean_tokens_read"] == pytest.approx(sum(read) / 512)


@pytest.mark.parametrize(
    ("flags", "acceptance", "tokens_a_step"),
    [
        ("", 0.9, (0.2, 0.95)),
        ("--acceptance 1", 1, (0.9, 1.07)),
        ("--acceptance 0", 0, (0.02, 0.55)),
        ("--max-num-batched-tokens 16", 0.9, (0.1, 0.95)),
    ],
)
def test_drafts_stand_at_the_forced_acceptance(bench, flags, acceptance, tokens_a_step):
    run = bench(f"--case 4x512 --policy drafts {flags}")
    (result,) = results_of(run)
    assert result["steps"] == 512
    assert run.report["settings"]["forced_acceptance"] == pytest.approx(acceptance)
    assert result["acceptance"] == pytest.approx(acceptance, abs=0.03)
    assert f"4x512 drafts: the acceptance of drafts is forced to {acceptance:.1%} a token" in run.stdout
    assert tokens_a_step[0] < result["tokens_per_s"] * result["mean_step_ms"] / 1000 / 4 < tokens_a_step[1]


def test_exact_is_measured_also_where_it_does_not_draft(bench):
    (result,) = results_of(bench("--case 4x256 --policy exact --steps 40"))
    assert (result["steps"], result["slow_share"], result["acceptance"]) == (40, 1, None)
    assert result["tokens_per_s"] * result["mean_step_ms"] == pytest.approx(4000)


def test_a_case_that_does_not_fit_is_reported_and_skipped(bench):
    run = bench("--case 8x512,1x128K,2x256 --policy dense --steps 8 --warmup-steps 8", pages=100)
    many, long, fitting = results_of(run)
    assert many["skipped"].startswith("needs 264 pages, and the worker has 100")
    assert long["skipped"] in run.stdout
    assert fitting["steps"] == 8


def test_cases_that_fill_the_pool_run_although_they_evict_each_other(bench):
    # Each row has 42 pages of context and 4 packed.
    results = results_of(bench("--case 4x512,2x1K,4x512 --policy dense,small,dense --steps 80", pages=4 * 46))
    assert [result.get("slow_share") for result in results] == [1, 1 / 40, 1] * 3


def test_max_is_the_most_rows_that_fit_under_every_policy(bench):
    # A row of 512 has 33 pages of context, and 4 packed if it selects.
    flags = "--rows 2,max --context 512 --case maxx1K,2x1K,maxx4K --policy dense,small --steps 8 --warmup-steps 8"
    results = results_of(bench(flags, pages=4 * 37 - 1))[::2]
    assert [(r["rows"], r["context"]) for r in results] == [(2, 512), (3, 512), (2, 1024), (1, 4096)]
    assert ["skipped" in r for r in results] == [False, False, False, True]


def test_max_leaves_room_to_draft(bench):
    # A row has 39 pages of context with its spare tokens, and takes 4 more to draft.
    (result,) = results_of(bench("--case maxx512 --policy drafts --steps 8 --warmup-steps 8", pages=4 * 43 - 1))
    assert result["rows"] == 3


@pytest.mark.parametrize(("dtype", "bytes_per_token"), [("bfloat16", 2 * 128 + 4), ("fp8", 128 + 2 + 4)])
def test_the_cache_type_reaches_the_worker_and_the_report(bench, dtype, bytes_per_token):
    run = bench(f"--case 2x512 --policy small --steps 40 --kv-cache-dtype {dtype}")
    assert results_of(run)[0]["slow_share"] == 1 / 40
    assert (run.report["settings"]["kv_cache_dtype"], run.report["page_bytes"]) == (dtype, 16 * bytes_per_token)


def test_fails_if_no_case_fits(bench):
    run = bench("--case 8x512", pages=100)
    assert run.returncode == 1
    assert "no case fits" in run.stderr


def test_runs_a_checkpoint_folder_within_its_own_context(bench, tmp_path):
    config = {"model_type": "llama", "max_position_embeddings": 256, "rope_theta": 1e4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = "--context 64,256 --rows 1 --policy fast --steps 8 --top-k 5 --top-p 0.5"
    fitting, long = results_of(bench(flags + " --load-format dummy", model=tmp_path))
    assert fitting["steps"] == 8
    assert "the worker has 256" in long["skipped"]
    without_weights = bench(flags, model=tmp_path)
    assert without_weights.returncode == 1
    assert "safetensors" in without_weights.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--case 3", "ROWSxCONTEXT"),
        ("--case 0x8K", "--case"),
        ("--rows 1,,2", "--rows"),
        ("--steps 0", "--steps"),
        ("--top-p 0", "--top-p"),
        ("--policy fats", "fats"),
        ("--json /", "--json: cannot write /"),
    ],
)
def test_bad_flags_are_named_before_any_work(bench, flags, message):
    run = bench(flags)
    assert run.returncode != 0
    assert message in run.stderr
    assert len(run.stderr.splitlines()) == 1
