"""The `policies` key."""

import pytest

NEVER = 2**31 - 1


def test_each_field_is_set(settings):
    fields = {
        "sink": 1,
        "selected": 2,
        "recent": 16,
        "echo_pages": 64,
        "anchored": False,
        "summary": True,
        "min_gap": 5,
        "max_gap": 6,
        "prior_clip": 0.25,
        "nms": 0.75,
        "reach": 256,
        "exclusivity": 1.5,
        "memory": 0.125,
        "trail": False,
        "allocation": "adaptive",
        "layer_cap": 3,
        "max_drafts": 0,
        "prefill_share": 0.5,
        "prefill_floor": 7,
        "prefill_tail": 17,
    }
    assert settings("tiny", *settings.file(f"policies: {{mine: {fields}}}"))["policies"]["mine"] == fields | {
        "sparse": True,
        "always_draft": False,
    }


def test_the_default_gives_the_models_own_output(settings):
    assert settings("tiny")["default_policy"] == "exact"
    assert settings("tiny", "--policy", "fast")["default_policy"] == "fast"


def test_no_example_approximates_by_default(settings, pytestconfig):
    examples = list((pytestconfig.rootpath / "config").glob("*.yaml"))
    assert examples
    for example in examples:
        result = settings("tiny", "--config", example)
        assert result["policies"][result["default_policy"]]["max_drafts"] > 0, example


def test_a_policy_starts_from_its_base(settings):
    file = settings.file("""
policy: a
policies:
  a: {base: z, min-gap: never, max_gap: never}
  z: {base: paper, selected: 1K}
  plain: {}
  brief: {base: exact, max_drafts: 3}
  keen: {base: exact, always_draft: true}
  longest: {max_drafts: 31, always-draft: true}
  full: {base: dense}
  skim: {base: dense, prefill_share: 0.25}
""")
    result = settings("tiny", *file)
    policies = result["policies"]
    assert result["default_policy"] == "a"
    assert policies["a"] == policies["paper"] | {"selected": 1024, "min_gap": NEVER, "max_gap": NEVER}
    assert policies["plain"] == policies["fast"] != policies["paper"]
    assert policies["exact"] == policies["fast"] | {"max_drafts": 31}
    assert policies["brief"] == policies["fast"] | {"max_drafts": 3}
    assert policies["keen"] == policies["longest"] == policies["exact"] | {"always_draft": True} != policies["exact"]
    assert policies["full"] == policies["dense"]
    assert policies["skim"] == policies["dense"] | {"prefill_share": 0.25}


@pytest.mark.parametrize("name", ["policies.yaml", "eval.yaml"])
def test_the_example_baselines_have_none_of_our_additions(settings, pytestconfig, name):
    policies = settings("tiny", "--config", pytestconfig.rootpath / "config" / name)["policies"]
    for baseline in (policies["streaming"], policies["snapkv"]):
        assert (baseline["summary"], baseline["echo_pages"], baseline["max_gap"]) == (False, 0, NEVER)


def test_the_largest_values_cannot_overflow(settings):
    file = settings.file("policies: {huge: {sink: 16M, selected: 16M, recent: 16M, echo_pages: 64, max_gap: 16M}}")
    huge = settings("tiny", *file)["policies"]["huge"]
    assert huge["sink"] + huge["selected"] + huge["recent"] + 16 * huge["echo_pages"] + huge["max_gap"] < 2**30


@pytest.mark.parametrize(
    ("policies", "cause"),
    [
        ("a: {selcted: 1}", "sfi.yaml:1: policies: a: unknown key 'selcted'; the nearest is 'selected'"),
        ("a: {recent: 15}", "a: recent: expected a whole number from 16 to"),
        ("a: {allocation: piramid}", "a: allocation: unknown allocation 'piramid'; the nearest is 'pyramid'"),
        ("a: {allocation: adaptive, selected: 16M, layer_cap: 16}", "a layer could select 268435456 tokens"),
        ("a: {layer_cap: 2}", "a: layer_cap has no meaning unless allocation is adaptive"),
        ("a: {allocation: adaptive, layer_cap: 0}", "a: layer_cap: expected"),
        ("a: {selected: -1}", "a: selected: expected"),
        ("a: {selected: 2147483647}", "a: selected: expected"),
        ("a: {selected: never}", "a: selected: expected"),
        ("a: {selected: }", "a: selected: expected"),
        ("a: {echo_pages: 65}", "from 0 to 64"),
        ("a: {reach: 257}", "from 0 to 256"),
        ("a: {max_gap: 0}", "'never' is allowed too"),
        ("a: {prior_clip: 1.5}", "from 0 to 1,"),
        ("a: {memory: 2}", "a: memory: expected"),
        ("a: {nms: .nan}", "a: nms: expected"),
        ("a: {anchored: sometimes}", "true or false"),
        ("a: {min_gap: 1, min-gap: 2}", "'min_gap' is given twice"),
        ("a: {}, a: {}", "'a' is given twice"),
        ("a: {base: exakt}", "a: base: there is no policy 'exakt'"),
        ("a: {max_drafts: 32}", "from 0 to 31"),
        ("a: {always_draft: true}", "always_draft has no meaning unless max_drafts is above 0"),
        ("a: {base: exact, always_draft: often}", "a: always_draft: expected"),
        ("a: {base: exact, max_gap: 8}", "no meaning with max_drafts"),
        ("a: {base: dense, selected: 1}", "selected has no meaning for a dense base"),
        ("a: {prefill_share: 1.5}", "a: prefill_share: expected"),
        ("a: {prefill_share: 0.5, prefill_tail: 15}", "a: prefill_tail: expected"),
        ("a: {prefill_floor: 4K}", "no meaning unless prefill_share is below 1"),
        ("a: {base: b}, b: {base: a}", "its own base"),
        ("a: fast", "a: expected a mapping"),
        ("fast: {selected: 1}", "fast: the name is reserved"),
        ("exact: {}", "exact: the name is reserved"),
        ("'a b': {}", "a name is 1 to 64"),
    ],
)
def test_bad_policies(settings, policies, cause):
    assert cause in settings.error("tiny", *settings.file(f"policies: {{{policies}}}"))
