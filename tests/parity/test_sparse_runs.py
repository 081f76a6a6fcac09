"""Whole Slow-Fast runs with forced tokens, against transformers under the oracle's masks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from tests.support import slow_fast_reference
from tests.support.parity_probe import DENSE, FAST, PAPER, Job
from tests.support.random_models import VOCAB_SIZE, relative_errors, repetitive_tokens

BOUNDARY_TOKENS = set(range(0, VOCAB_SIZE, 13))
NEVER = 2**31 - 1
SMALL_FAST = replace(
    FAST, summary=False, memory=0.0, selected=90, recent=32, echo_pages=4, min_gap=6, max_gap=14, reach=8
)
SMALL_PAPER = replace(PAPER, selected=107, recent=24, max_gap=20)
SUMMARISING = replace(SMALL_FAST, summary=True)

# A policy, the prompt's length, and the kinds of step that the run must show after its prefill.
CASES = {
    "fast": (SMALL_FAST, 613, {"fast", "boundary", "max_gap"}),
    "paper": (SMALL_PAPER, 500, {"fast", "boundary", "max_gap"}),
    "crossing_in_decode": (replace(SMALL_FAST, selected=40), 130, {"dense", "first", "fast", "boundary", "max_gap"}),
    "one_selection": (replace(SMALL_FAST, min_gap=NEVER, max_gap=NEVER, echo_pages=0), 411, {"fast"}),
    "streaming": (replace(SMALL_PAPER, selected=0, min_gap=NEVER, max_gap=NEVER), 333, {"fast"}),
    "echo_over_sink": (replace(SMALL_FAST, sink=41, selected=0), 290, {"fast", "boundary", "max_gap"}),
    "no_sink": (replace(SMALL_FAST, sink=0, selected=0, anchored=False), 301, {"fast", "boundary", "max_gap"}),
    "sink_inside_window": (replace(SMALL_PAPER, selected=0, min_gap=NEVER, max_gap=NEVER), 29, {"fast"}),
    "summary": (SUMMARISING, 613, {"fast", "boundary", "max_gap"}),
    "memory": (replace(SUMMARISING, memory=0.5), 613, {"fast", "boundary", "max_gap"}),
    "memory_with_exclusivity": (replace(SMALL_PAPER, memory=1.0), 500, {"fast", "boundary", "max_gap"}),
    "summary_of_every_candidate": (replace(SUMMARISING, selected=0), 150, {"fast", "boundary", "max_gap"}),
    "summary_on_its_own_page": (replace(SMALL_PAPER, summary=True, selected=44), 500, {"fast", "boundary", "max_gap"}),
}


def make_job(policy, prompt_length, decoded, seed=3):
    tokens = repetitive_tokens(prompt_length + decoded, seed)
    return Job(tokens[:prompt_length], tokens[prompt_length:], policy)


def assert_matches_reference(probe, run, model_dir, job, boundary_tokens, sparsity_shows, cpu_share=0.25):
    expected = slow_fast_reference.run(model_dir, job, boundary_tokens, torch.float32)
    assert run.steps == expected.steps

    fast = np.array([step.kind == "fast" for step in run.steps])
    ours = relative_errors(run.logits, expected.logits)
    rounded = slow_fast_reference.run(model_dir, job, boundary_tokens, torch.bfloat16)
    theirs = relative_errors(rounded.logits, expected.logits)
    dense = slow_fast_reference.run(model_dir, replace(job, policy=DENSE), boundary_tokens, torch.float32)
    gap = np.median(relative_errors(dense.logits, expected.logits)[fast])
    # The CPU executor's activations are floats, as the reference's are.
    tolerance = (cpu_share if probe.device == "cpu" else 2) * np.median(theirs[fast])
    print(
        f"median error {np.median(ours[fast]):.4f} of {tolerance:.4f} allowed, dense {gap:.4f}; "
        f"worst {ours.max():.4f} against {theirs.max():.4f}"
    )
    assert gap > sparsity_shows * tolerance, "dense attention would nearly pass this test"
    assert np.median(ours[fast]) <= tolerance
    assert ours[~fast].mean() <= 1.5 * theirs.mean()
    # Rounding can swap the picks next to the last selected score, which moves the few steps that attend to them.
    assert ours.max() <= (max(gap / 2, 2 * theirs.max()) if job.policy.selected else 1.5 * theirs.max())


@pytest.mark.parametrize("name", ["qwen3", "llama", pytest.param("qwen3_yarn_sharded", marks=pytest.mark.full)])
@pytest.mark.parametrize("case", CASES)
def test_random_checkpoint(probe, checkpoint, name, case):
    policy, prompt_length, kinds = CASES[case]
    job = make_job(policy, prompt_length, decoded=120)
    (run,) = probe.generate(checkpoint(name), [job], sorted(BOUNDARY_TOKENS))
    assert {step.kind for step in run.steps[1:]} == kinds
    assert_matches_reference(probe, run, checkpoint(name), job, BOUNDARY_TOKENS, sparsity_shows=5)


@pytest.mark.parametrize(("allocation", "cap"), [("pyramid", 4), ("adaptive", 4), ("adaptive", 2)])
def test_sizes_that_differ_by_layer(probe, checkpoint, allocation, cap):
    even = make_job(replace(SUMMARISING, memory=0.5), 613, decoded=70)
    job = replace(even, policy=replace(even.policy, allocation=allocation, layer_cap=cap))
    run, beside = probe.generate(checkpoint("smollm3"), [job, even], sorted(BOUNDARY_TOKENS))
    assert_matches_reference(probe, run, checkpoint("smollm3"), job, BOUNDARY_TOKENS, sparsity_shows=5)
    assert_matches_reference(probe, beside, checkpoint("smollm3"), even, BOUNDARY_TOKENS, sparsity_shows=5)
    assert np.median(relative_errors(run.logits, beside.logits)) > 0.1, "even sizes would nearly pass this test"


def test_a_summary_brings_fast_steps_nearer_to_dense(probe, checkpoint):
    jobs = [make_job(policy, 613, decoded=120) for policy in (DENSE, SMALL_FAST, SUMMARISING)]
    dense, *runs = probe.generate(checkpoint("llama"), jobs, sorted(BOUNDARY_TOKENS))
    without, with_one = (np.median(relative_errors(run.logits, dense.logits)) for run in runs)
    print(f"median error {with_one:.4f}, and {without:.4f} without a summary")
    assert with_one < without


@pytest.mark.parametrize("case", ["fast", "paper", "crossing_in_decode", "no_sink"])
def test_coverage(probe, checkpoint, case):
    policy, prompt_length, _ = CASES[case]
    job = make_job(policy, prompt_length, decoded=120)
    (run,) = probe.generate(checkpoint("qwen3"), [job], sorted(BOUNDARY_TOKENS))
    expected = slow_fast_reference.run(checkpoint("qwen3"), job, BOUNDARY_TOKENS, torch.float32)
    assert [share is None for share in run.coverage] == [share is None for share in expected.coverage]
    ours, theirs = (np.array([share for share in each.coverage if share is not None]) for each in (run, expected))
    print(f"mean coverage {theirs.mean():.3f}, median error {np.median(abs(ours - theirs)):.5f}")
    assert np.median(abs(ours - theirs)) <= (0.001 if probe.device == "cpu" else 0.015)


@pytest.mark.parametrize("name", ["qwen3", "llama"])
@pytest.mark.parametrize(
    "policy", [DENSE, SMALL_FAST, SMALL_PAPER, SUMMARISING], ids=["dense", "fast", "paper", "summary"]
)
def test_fp8_cache(probe, checkpoint, name, policy):
    job = make_job(policy, 420, decoded=60)
    (run,) = replace(probe, fp8=True).generate(checkpoint(name), [job], sorted(BOUNDARY_TOKENS))

    def reference(dtype, fp8):
        return slow_fast_reference.run(checkpoint(name), job, BOUNDARY_TOKENS, dtype, fp8)

    expected = reference(torch.float32, fp8=True)
    assert run.steps == expected.steps
    # Floats must be far nearer than a bf16 cache would be. bf16 activations tip many elements to the next FP8 number.
    share, other = (0.1, (torch.float32, False)) if probe.device == "cpu" else (2, (torch.bfloat16, True))
    ours, theirs = (np.median(relative_errors(each.logits, expected.logits)) for each in (run, reference(*other)))
    print(f"median error {ours:.4f} of {share * theirs:.4f} allowed")
    assert ours <= share * theirs


@pytest.mark.full
@pytest.mark.parametrize("policy", [FAST, PAPER], ids=["fast", "paper"])
def test_named_policies_at_their_own_sizes(probe, checkpoint, policy):
    job = make_job(policy, 6001, decoded=150)
    (run,) = probe.generate(checkpoint("qwen3"), [job], sorted(BOUNDARY_TOKENS), batched_tokens=2048)
    assert_matches_reference(probe, run, checkpoint("qwen3"), job, BOUNDARY_TOKENS, sparsity_shows=2)


@pytest.mark.full
def test_smollm2(probe, smollm2_dir):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_dir)
    random = np.random.default_rng(4)
    lines = [f"Crate {random.integers(1000, 9999)} weighs {random.integers(10, 999)} kg.\n" for _ in range(50)]
    policy = replace(SMALL_FAST, selected=48, echo_pages=2)
    job = Job(tokenizer.encode("".join(lines)), tokenizer.encode("".join(lines[20:26])), policy)
    boundary_tokens = set(tokenizer.encode(".") + tokenizer.encode("\n"))
    (run,) = probe.generate(smollm2_dir, [job], sorted(boundary_tokens))
    # Over 30 layers, the rounding of the cache alone is enough to swap picks.
    assert_matches_reference(probe, run, smollm2_dir, job, boundary_tokens, sparsity_shows=2, cpu_share=1)
