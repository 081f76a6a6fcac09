"""Seeded schemas and values, judged both by us and by Python's jsonschema."""

import collections
import json
import random

import pytest

from tests.schema.conftest import TAGS, small_vocabulary
from tests.schema.generated import CHECKED_AFTERWARDS, TYPES, key_orders, oracle, random_schema, random_value
from tests.schema.replies import CALL_FORMATS, FURTHER_CALL_FORMATS, XML_FORMATS, Constrained


def compare(probe, seed, calls, seen):
    rng = random.Random(seed)
    kind = "object" if calls else rng.choice([*TYPES[2:], "string", "object"])
    schema = random_schema(rng, kind)
    is_valid = oracle(schema).is_valid
    values = [random_value(rng, 0, [kind] if calls or index % 5 else TYPES) for index in range(150)]
    valid = [value for value in values if is_valid(value)][:12]
    invalid = [value for value in values if not is_valid(value)][:12]
    context = f"seed {seed}: {json.dumps(schema)}"
    try:
        constrained = Constrained(probe, schema, calls)
    except probe.Error as error:
        assert "fits it" in str(error), context
        assert not valid, context
        return

    # XML has no quotes, so the client may get a value of another type that fits too.
    is_xml = calls in XML_FORMATS
    for value in valid:
        style = rng.choice([{}, {"indent": 2}, {"separators": (",", ":")}])
        passes = (lambda form: not constrained.masks(form)) if is_xml else constrained.delivers
        assert any(passes(form, **({} if is_xml else style)) for form in key_orders(value)), (context, value)
        seen["valid"] += 1
    for value in invalid:
        outcome = constrained.write(value)
        assert "json" not in outcome or (is_xml and is_valid(json.loads(outcome["json"]))), (context, value)
        seen["invalid", "masked" if "masked_at" in outcome else "checked"] += 1

    for outcome in filter(None, (probe.sample(seed=rng.getrandbits(32)) for _ in range(6))):
        if "json" in outcome:
            assert is_valid(json.loads(outcome["json"])), (context, outcome)
            seen["sampled"] += 1
        elif not calls:
            value = json.loads(outcome["text"])
            # Python reads 1e400 as infinity, so it cannot tell that this is a multiple of 2.
            assert "Infinity" in json.dumps(value) or not is_valid(value), (context, outcome)
        if not any(f'"{keyword}"' in context for keyword in CHECKED_AFTERWARDS):
            seen["plain", "json" in outcome] += 1


@pytest.mark.parametrize(
    "calls", [None, *CALL_FORMATS, *(pytest.param(calls, marks=pytest.mark.full) for calls in FURTHER_CALL_FORMATS)]
)
@pytest.mark.parametrize("batch", [0, *(pytest.param(batch, marks=pytest.mark.full) for batch in range(1, 10))])
def test_no_valid_value_is_masked_and_no_invalid_one_delivered(probe, calls, batch):
    schemas = {None: 200, "hermes": 20, "llama3_json": 20}.get(calls, 60)
    vocabulary = small_vocabulary(calls) if calls in TAGS else small_vocabulary()
    probe.vocabulary(hex_tokens=[token.hex() for token in vocabulary])
    seen = collections.Counter()
    for index in range(schemas):
        compare(probe, f"{calls} {batch} {index}", calls, seen)
    assert min(seen["valid"], seen["invalid", "masked"], seen["sampled"]) > schemas, seen
    # The check of the finished output is the last resort, so the masks must do nearly all the work.
    assert seen["plain", False] < 0.1 * seen["plain", True], seen


def test_a_token_is_not_masked_for_containing_a_masked_one(probe):
    tokens = [*(bytes([byte]) for byte in range(256)), b"ab", b"acab"]
    probe.vocabulary(hex_tokens=[token.hex() for token in tokens])
    probe.constrain(structural_tag={"format": {"type": "const_string", "value": "acab"}})
    assert "masked_at" not in probe.write(text="acab")
