"""The benchmark scripts: their arithmetic, and tiny runs on the CPU. No speed is checked."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import compare, cpu_against_llama_cpp, fp8_agreement, stream_clients, tables
from benchmarks.cases import DECODE_CASES, parse_case

TINY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 64}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.fixture
def script(pytestconfig, tmp_path):
    """Runs a script, and gives its process the saved JSON as `results`."""

    def run(name, *words, sfi="", vocabulary=128, status=0):
        command = [sys.executable, "-m", f"benchmarks.{name}", "--out", tmp_path, *words, "--", *sfi.split()]
        command += ["--device", "cpu", "--cpu-threads", "1"]
        command += ["--hf-overrides", json.dumps(TINY | {"vocab_size": vocabulary})]
        process = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False)
        assert process.returncode == status, process.stderr
        saved = tmp_path / f"{name}.json"
        process.results = json.loads(saved.read_text()) if saved.exists() else None
        return process

    return run


def planned(*sections):
    workers = compare.plan_workers(list(sections), DECODE_CASES, parse_case("Qwen3-0.6B:4x128K"))
    return [(*worker, " ".join(case.size for case in cases)) for worker, cases in workers.items()]


def test_sections_share_workers_and_prompts():
    assert planned(*compare.SECTIONS) == [
        ("default", "Qwen3-4B", "1x2K 32x2K 32x8K 12x32K maxx32K 3x128K"),
        ("default", "Qwen3-0.6B", "4x128K 8x128K"),
        ("one-stream", "Qwen3-0.6B", "4x128K"),
        ("fp8", "Qwen3-4B", "maxx32K"),
    ]
    assert planned("prefill") == [("default", "Qwen3-4B", "2x32K")]


def entry(rows, context, policy, tokens_per_s):
    figures = dict.fromkeys(["mean_step_ms", "p50_step_ms", "p99_step_ms", "prefill_s", "request_s"], 10.0)
    figures |= {"slow_share": 0.025, "floor_share": 0.5, "prefill_tokens_per_s": 900.0, "all_slow_step_ms": 12.0}
    return {"rows": rows, "context": context, "policy": policy, "tokens_per_s": tokens_per_s, **figures}


@pytest.fixture
def made_up_results():
    def report(pages, *entries):
        return {"Qwen3-4B": {"model": "Qwen3-4B", "device_name": "Card", "num_pages": pages, "results": list(entries)}}

    default = [entry(12, 32768, "fast", 2400), entry(12, 32768, "dense", 540), entry(20, 32768, "fast", 3000)]
    default += [entry(3, 131072, "fast", 700), entry(3, 131072, "dense", 150)]
    return {
        "sections": compare.SECTIONS,
        "cases": ["Qwen3-4B:12x32K", "Qwen3-4B:3x128K"],
        "sfi_flags": [],
        "sfi": {"default": report(100, *default), "fp8": report(190, entry(39, 32768, "fast", 3900))},
        "baseline_step_ms": {"Qwen3-4B:12x32K": 20.0, "Qwen3-4B:3x128K": 20.0},
        "prefill_reference": 1000.0,
        "errors": [],
    }


def test_ratios_are_to_the_baseline(made_up_results):
    lines = tables.format_comparison(made_up_results).splitlines()
    assert "| Qwen3-4B, 12 x 32K | 600 | 2,400 | 4.00x | 540 | 0.90x |" in lines
    assert "| Qwen3-4B, 3 x 128K | 150 | 700 | 4.67x | 150 | 1.00x |" in lines
    assert "| Qwen3-4B, 32K | 1,000 | 900 | 0.90x |" in lines
    assert "| Qwen3-4B, 3 x 128K | on | 10.00 | 12.00 | 1.20x | 700 |" in lines
    assert "| FP8 | 190 | - | 39 | 3,900 | 1.30x |" in lines


def test_the_load_chart_shows_each_servers_figures(pytestconfig, tmp_path):
    for name, rate in {"theirs": 1.25, "ours": 3.5}.items():
        turns = {"count": 9, "ttft_ms": {"p90": 4000 / rate}, "e2el_ms": {"p90": 9000}}
        (tmp_path / f"{name}.json").write_text(json.dumps({"results": [{"turns_per_s": rate, "all_turns": turns}]}))
    command = [sys.executable, "-m", "benchmarks.load_chart", *tmp_path.glob("*.json"), "--title", "Load"]
    subprocess.run([*command, "--out", tmp_path / "load.svg"], cwd=pytestconfig.rootpath, check=True)
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "load.svg").getroot().itertext()}
    assert {"Load", "theirs", "ours", "3.5", "3.2", "9.0"} <= texts


def test_the_chart_is_drawn_from_saved_results(script, made_up_results, tmp_path):
    (tmp_path / "saved.json").write_text(json.dumps(made_up_results))
    script("compare", "--from-json", tmp_path / "saved.json")
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "throughput.svg").getroot().itertext()}
    assert {"4.0×", "4.7×", "32K context", "12 at once", "128K context"} <= texts


def test_compare_runs_what_fits_and_names_the_rest(script):
    words = "--sections decode slow-step --cases Qwen3-4B:2x2400 Qwen3-4B:3x128K --slow-step-case Qwen3-4B:2x2400"
    run = script("compare", *words.split(), sfi="--steps 8 --warmup-steps 2 --num-gpu-blocks-override 600")
    assert not run.results["sfi"]["one-stream"]["Qwen3-4B"]["settings"]["overlap_selection"]
    assert run.stderr.count("prefilled 4800 tokens in") == 2
    assert "| Qwen3-4B, 2 x 2400 | on |" in run.stdout
    assert "| Qwen3-4B, 2 x 2400 | off |" in run.stdout
    assert "Skipped Qwen3-4B, 3 x 128K: needs" in run.stdout


def test_compare_reports_a_failed_worker_in_every_section(script):
    run = script("compare", "--sections", *compare.SECTIONS, sfi="--steps 0", status=1)
    assert run.stdout.count("Failed: sfi bench") == 4


def test_the_steady_rate_counts_only_the_time_when_all_streams_run():
    early = [(moment, 1) for moment in range(10)]
    late = [(moment, 2) for moment in range(3, 20)]
    assert stream_clients.steady_tokens_per_s([early, late], warmup_tokens=4) == 3
    assert stream_clients.steady_tokens_per_s([early, late[7:]], warmup_tokens=1) is None


def test_a_gap_counts_if_it_overlaps_the_interval():
    assert stream_clients.gaps_ms([0, 9, 10, 15, 16, 30], (11, 12)) == {"count": 1, "median": 5000, "longest": 5000}
    assert stream_clients.gaps_ms([0, 1], (2, 3)) is None


def test_grpc_clients_receive_every_token(script, smollm2_dir):
    words = "--streams 3 --processes 2 --rounds 2 --context 20 --steps 40 --warmup-steps 4 --text-tokens 5000"
    run = script("grpc_throughput", "--tokenizer", smollm2_dir / "tokenizer.json", *words.split(), vocabulary=49152)
    for name, has_text in (("ids", False), ("text", True)):
        rounds = run.results["rounds"][name]
        assert [(each["tokens"], each["characters"] > 0) for each in rounds] == [(3 * 45, has_text)] * 2
    assert run.results["tokenize"]["tokens"] == pytest.approx(5000, abs=2)
    assert "Tokenize RPC ms" in run.stdout


def test_llama_cpp_gets_its_best_setting_for_each_phase():
    def bench(kind, flash, flags):
        return {"prefill": 100 + 10 * (kind == "bf16") - flash, "decode": 20 + 2 * (kind == "f16") + flash}

    assert cpu_against_llama_cpp.measure_llama_cpp(bench, 7168, 1024) == {
        "prefill": {"weights": "bf16", "flash_attention": False, "tokens_per_s": 110},
        "decode": {"weights": "f16", "flash_attention": True, "tokens_per_s": 23},
    }


def test_passages_do_not_overlap():
    assert fp8_agreement.passages(list(range(11)), 2, 3) == [[0, 1], [3, 4], [6, 7]]
    with pytest.raises(ValueError, match="the text has 11 tokens, and 3 cases of 4 need 12"):
        fp8_agreement.passages(list(range(11)), 4, 3)


def test_agreement_is_counted_over_all_tokens():
    fp8 = [{"top_ids": [1, 2], "logprobs": [-1.0, -2.5], "fast_steps": 1}] * 2
    bf16 = [{"top_ids": [1, 2], "logprobs": [-1.5, -1.5]}, {"top_ids": [1, 3], "logprobs": [-1.0, -2.5]}]
    assert list(fp8_agreement.agreement(fp8, bf16).values()) == [2, 4, 2, 3, -0.125, 0.375]


def test_fp8_agreement_compares_two_servers(script, smollm2_dir, tmp_path):
    (tmp_path / "text").write_text(" ".join(f"Crate {number} is full." for number in range(800)))
    words = [smollm2_dir, tmp_path / "text", "--cases", "2", "--context", "2400", "--tokens", "8"]
    rows = script("fp8_agreement", *words, sfi="--load-format dummy", vocabulary=49152).results["agreement"]
    assert [(row["cases"], row["tokens"], row["fast_steps"]) for row in rows.values()] == [(2, 16, 0), (2, 16, 14)]
    assert all(row["mean_absolute_logprob_change"] > 0 for row in rows.values())


def test_scraping_is_measured_in_alternate_rounds(script):
    words = "--streams 2 --steps 30 --rounds 2 --scrapes 5"
    results = script("scrape_cost", *words.split()).results
    assert [(each["scraped"], each["tokens"]) for each in results["rounds"]] == [(False, 60), (True, 60)] * 2
    assert results["scrape"]["bytes"] > 0
