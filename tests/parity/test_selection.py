"""Scores, selection and echo pages against the oracle, on identical inputs."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import sfi_oracle as oracle
from tests.support.parity_probe import FAST, PAPER
from tests.support.random_models import repetitive_tokens

SMALL = replace(FAST, selected=50, recent=16)
EXTREME = replace(SMALL, sink=21, reach=256, prior_clip=1.0, nms=1.0, exclusivity=1.0)
PLAIN = replace(SMALL, sink=0, reach=0, prior_clip=0.0, nms=0.0)

# Scores are logarithms, so this is a relative error in what they stand for.
FLOAT_TOLERANCE = 2e-3


def candidates_of(policy, length):
    return slice(policy.sink, max(oracle.window_start(length, policy.recent), policy.sink))


def assert_matches_oracle(policy, selection, logits, key_norms):
    scores, positions = selection
    candidates = candidates_of(policy, logits.shape[-1])
    assert scores.shape == key_norms[:, candidates].shape
    if scores.size:
        settings = (policy.prior_clip, policy.reach, policy.nms, policy.exclusivity)
        expected = oracle.scores(
            logits[..., candidates].astype(float), key_norms[:, candidates].astype(float), *settings
        )
        np.testing.assert_allclose(scores, expected, rtol=0, atol=FLOAT_TOLERANCE)
    sink = np.tile(np.arange(policy.sink), (len(scores), 1))
    np.testing.assert_array_equal(positions, np.hstack([sink, policy.sink + oracle.top_k(scores, policy.selected)]))


def random_inputs(kv_heads, group, length, spread=3.0):
    random = np.random.default_rng(length)
    logits = spread * random.standard_normal((kv_heads, group, length), np.float32)
    logits += random.uniform(-30, 30, (kv_heads, group, 1)).astype(np.float32)
    logits = (logits / np.log(2)).astype(np.float16) * np.float32(np.log(2))  # as a GPU records them
    return logits, random.lognormal(2, 0.5, (kv_heads, length)).astype(np.float32)


@pytest.mark.parametrize(
    ("policy", "kv_heads", "group", "length"),
    [
        pytest.param(SMALL, 2, 3, 31, id="no_candidates"),
        pytest.param(replace(SMALL, sink=15), 2, 3, 32, id="one_candidate"),
        pytest.param(replace(SMALL, sink=14, exclusivity=0.35), 2, 3, 47, id="two_candidates"),
        pytest.param(SMALL, 3, 1, 70, id="fewer_than_selected"),
        pytest.param(replace(SMALL, selected=60), 3, 1, 80, id="as_many_as_selected"),
        pytest.param(replace(SMALL, selected=59), 3, 1, 95, id="one_more_than_selected"),
        pytest.param(replace(SMALL, selected=0), 2, 4, 300, id="none_selected"),
        pytest.param(replace(SMALL, selected=1), 1, 20, 997, id="one_selected"),
        pytest.param(PLAIN, 2, 7, 1054, id="plain"),
        pytest.param(EXTREME, 4, 2, 4133, id="extreme"),
        pytest.param(FAST, 5, 3, 7001, id="fast"),
        pytest.param(PAPER, 8, 4, 9973, id="paper"),
        pytest.param(FAST, 2, 4, 131072, id="fast_128k"),
        pytest.param(PAPER, 3, 2, 131071, id="paper_128k"),
    ],
)
def test_selection_from_logits(probe, policy, kv_heads, group, length):
    logits, key_norms = random_inputs(kv_heads, group, length)
    assert_matches_oracle(policy, probe.select_from_logits(policy, logits, key_norms), logits, key_norms)


@pytest.mark.parametrize("spread", [0.0, 0.1, 40.0])
@pytest.mark.parametrize("policy", [SMALL, replace(EXTREME, prior_clip=0.5), PLAIN], ids=["small", "extreme", "plain"])
def test_flat_and_peaked_attention(probe, policy, spread):
    logits, key_norms = random_inputs(2, 3, 2500, spread)
    assert_matches_oracle(policy, probe.select_from_logits(policy, logits, key_norms), logits, key_norms)


def test_what_lies_outside_the_candidates_has_no_say(probe):
    logits, key_norms = random_inputs(2, 3, 1000)
    logits[..., : SMALL.sink] += 200
    logits[..., candidates_of(SMALL, 1000).stop :] += 200
    key_norms[:, 500] = 0
    assert_matches_oracle(SMALL, probe.select_from_logits(SMALL, logits, key_norms), logits, key_norms)


@pytest.mark.parametrize(("length", "levels"), [(500, 1), (5000, 3), (70001, 2)])
def test_ties_go_to_the_lower_index(probe, length, levels):
    policy = replace(PLAIN, selected=length // 5 if length < 10000 else 2048)
    logits = np.random.default_rng(levels).integers(levels, size=(2, 1, length)).astype(np.float32) * np.float32(
        np.log(2)
    )
    key_norms = np.ones((2, length), np.float32)
    scores, _ = selection = probe.select_from_logits(policy, logits, key_norms)
    ranked = -np.sort(-scores)
    assert (ranked[:, policy.selected - 1] == ranked[:, policy.selected]).all(), "the cut must fall inside a tie"
    assert_matches_oracle(policy, selection, logits, key_norms)


@pytest.mark.parametrize(
    ("policy", "kv_heads", "group", "head_dim", "length"),
    [
        pytest.param(SMALL, 2, 3, 64, 29, id="no_candidates"),
        pytest.param(replace(SMALL, sink=15), 1, 1, 128, 40, id="one_candidate"),
        pytest.param(SMALL, 3, 1, 64, 70, id="fewer_than_selected"),
        pytest.param(EXTREME, 2, 7, 128, 997, id="extreme"),
        pytest.param(SMALL, 1, 20, 64, 1500, id="wide_group"),
        pytest.param(SMALL, 1, 8, 512, 700, id="large_heads"),
        pytest.param(FAST, 5, 3, 64, 7001, id="fast"),
        pytest.param(PAPER, 4, 4, 128, 5003, id="paper"),
        pytest.param(FAST, 1, 2, 64, 131072, id="fast_128k"),
        pytest.param(PAPER, 2, 4, 128, 131071, id="paper_128k", marks=pytest.mark.full),
    ],
)
def test_selection_from_prompt(probe, policy, kv_heads, group, head_dim, length):
    random = np.random.default_rng(length)

    def exact_in_bf16(values):
        return (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)

    queries = exact_in_bf16(2 * random.standard_normal((16, kv_heads, group, head_dim)))
    keys = random.standard_normal((length, kv_heads, head_dim), np.float32)
    keys = exact_in_bf16(keys * random.uniform(0.5, 1.5, (length, kv_heads, 1)))
    rows = queries.transpose(1, 0, 2, 3).reshape(kv_heads, -1, head_dim).astype(float)
    logits = rows @ keys.transpose(1, 2, 0) / np.sqrt(head_dim)
    key_norms = np.linalg.norm(keys, axis=-1).T
    assert_matches_oracle(policy, probe.select_from_prompt(policy, queries, keys), logits, key_norms)


@pytest.mark.parametrize("trail", [False, True])
def test_echo_pages(probe, trail):
    passage = list(range(100, 150))
    cases = [
        (list(range(100)), 64, 4),  # no match
        ([5] * 20, 0, 4),  # nothing before the window
        ([5] * 100, 64, 0),
        ([5] * 3000, 2976, 16),  # every position matches
        ([5] * 3000, 2976, 64),
        ([9, *range(10, 60), 9], 32, 4),  # a match at the first token
        ([*range(31), 99, *range(40, 70), 99], 32, 4),  # a match at the last token before the limit
        ([*range(32), 99, *range(40, 70), 99], 32, 4),  # and one just past it
        ([*passage, *[0] * 50, *passage[18:], *[1] * 50, *passage], 176, 1),  # matches of 32 and more are equal
        ([*passage, *[0] * 50, *passage[19:], *[1] * 50, *passage], 176, 1),  # but one of 31 is shorter
    ]
    random = np.random.default_rng(0)
    for seed, length in enumerate([*random.integers(40, 3000, 120).tolist(), 32768, 131071, 131072]):
        tokens = repetitive_tokens(length, seed, vocab_size=[3, 50, 1000][seed % 3])
        cases.append((tokens, oracle.window_start(length, [16, 100][seed % 2]), [1, 2, 16, 64, 7][seed % 5]))
    expected = [oracle.echo_pages(*case, trail) for case in cases]
    assert sum(map(bool, expected)) > 80
    assert probe.echo_pages(cases, trail) == expected


def test_the_trail_holds_a_record_after_the_tokens_have_stopped_matching_it(probe):
    field = [1, 2, 3]
    records = [token for name in range(100, 700, 3) for token in (name, name + 1, name + 2, *field, 4, 5)]
    case = ([*records, 250, 251, 252, 9, *field], len(records), 4)
    page = records.index(252) // oracle.PAGE
    assert probe.echo_pages([case], trail=True)[0][:2] == [page, page + 1]
    assert page not in probe.echo_pages([case], trail=False)[0]
