"""Schemas as people and their libraries write them."""

import datetime
import decimal
import json
import re
import uuid
from typing import Literal

import pydantic
import pytest

from tests.schema.replies import CALL_FORMATS, XML_FORMATS, Constrained

TEXT = {"type": "string"}
CODE = 'import os\nprint("hi", 1 < 2)\t# \\ é 😀'
SAFE_INTEGER = {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"


def holding(schema):
    return {"properties": {"v": schema}, "required": ["v"]}


CONTACT = {
    "type": "object",
    "properties": {"email": TEXT, "phone": TEXT},
    "anyOf": [{"required": ["email"]}, {"required": ["phone"]}],
}
# A schema, values that it delivers, and values that it masks.
MASKED = [
    (CONTACT, [{"email": "a"}, {"phone": "1"}, {"email": "a", "phone": "1"}], [1234.555, {}, {"email": 1}]),
    ({"$ref": "#/$defs/n", "maximum": 9}, [9, -50], [50, 1.5]),
    ({"properties": {"a": {}}, "required": ["b"]}, [{"a": 1, "b": 2}, {"b": 2}], [{"a": 1}]),
    ({"properties": {"a": {}, "b": {}}}, [{"a": 1, "b": 2}], [{"b": 2, "a": 1}, {"c": 1}]),
    ({"type": "object"}, [{"any": [1, {"b": None}]}], [[]]),
    (TEXT | {"format": "uri", "pattern": "^https://.+$"}, ["https://a.org/?q=1"], ["ftp://example.org", "https://a b"]),
    ({"maximum": 9}, [9, 8.5, None, []], [50, 9.01]),
    ({"type": "integer", "enum": [1, "a", 2.5]}, [1], [2.5, 3]),
    ({"type": "object", "dependencies": {"a": ["b"]}}, [{}, {"b": 1, "a": 1}], [{"a": 1}]),
    ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, [0.01, 1e-07], [0, -1]),
    ({"type": "number", "minimum": 2e-6, "maximum": 1e30}, [1e-05, 2e-06, 6.02e23, 1e30], [1.9e-06, 1e-07, 1.1e30]),
    ({"type": "number", "exclusiveMaximum": -1e-5}, [-2e-05, -1e21], [-1e-05, 1e-05]),
    (TEXT | {"format": "time", "pattern": r"^\d\d:\d\d$"}, ["10:30"], ["10:30:00Z"]),
    ({"type": "number", "multipleOf": 0.01}, [0.07, 19.99, 3], [0.075]),
    ({"type": "array", "items": [TEXT, {"type": "null"}], "additionalItems": False}, [["a", None]], [["a", None, 1]]),
    (TEXT | {"pattern": "^https://"}, ["https://example.org/a"], ["http://a"]),
    (TEXT | {"pattern": r"\S"}, [" two words "], [""]),
    (TEXT | {"pattern": r"^[\p{L} ]+$"}, ["Zoë Ng"], ["R2D2"]),
    (TEXT | {"pattern": "^[a-z][a-z0-9_]*$", "maxLength": 30}, ["a" * 30], ["a" * 31, "_a"]),
    (TEXT | {"pattern": ZOD_EMAIL, "format": "email"}, ["a.b@example.org"], ["a..b@example.org", "a@b"]),
    (TEXT | {"minLength": 1}, [CODE], [""]),
    (TEXT | {"maxLength": len(CODE)}, [CODE, ""], ["\n" * (len(CODE) + 1)]),
    (TEXT | {"minLength": 100, "maxLength": 2000}, ['"' * 100, "ab " * 666 + "ab"], ["a" * 99, "a" * 2001]),
    (TEXT | {"pattern": "print"}, [CODE], []),
    (TEXT | {"format": "date-time"}, ["2024-02-29T10:00:00.5+01:00"], ["2023-02-29T10:00:00Z"]),
    (TEXT | {"format": "ipv6"}, ["::1", "fe80::1:10.0.0.1"], ["1::2::3"]),
    ({"type": "array", "minItems": 17, "maxItems": 300}, [[0] * 17, [0] * 256, [0] * 300], [[0] * 16, [0] * 301]),
    (SAFE_INTEGER, [2**53 - 1, -7], [2**53, 0.5]),
    ({"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}], [{"a": 1, "b": 1}, {}]),
]
# A schema, a value that it delivers, one that fails the request, and the keyword that the failure names.
CHECKED = [
    ({"type": "array", "uniqueItems": True}, [1, True], [1, 1.0], "uniqueItems"),
    ({"type": "array", "contains": {"const": 2}}, [1, 2], [1], "contains"),
    ({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 2}]}, 1, 2, "oneOf"),
    ({"type": "integer", "not": {"multipleOf": 2}}, 3, 4, "not"),
    (TEXT | {"pattern": r"^(\w)\1$"}, "aa", "ab", "pattern"),
    (TEXT | {"pattern": "(?i)^yes$"}, "YES", "no", "pattern"),
    (TEXT | {"pattern": r"(?i)^[\p{Letter}\s-']+$"}, "d'Or-é", "R2", "pattern"),
    (TEXT | {"pattern": r"(?i)^[\x{4e00}-\x{9fa5}]+$"}, "中文", "x", "pattern"),
]


def in_key_order(value, calls):
    return json.loads(json.dumps(value, sort_keys=True)) if calls == "gemma4" else value


def name_of(case):
    return json.dumps(case[0])[:70]


@pytest.mark.parametrize("calls", [None, *CALL_FORMATS])
@pytest.mark.parametrize("case", MASKED, ids=name_of)
def test_valid_values_are_delivered_and_others_masked(probe, calls, case):
    schema, valid, invalid = case
    constrained = Constrained(probe, holding(schema) | {"$defs": {"n": {"type": "integer"}}}, calls)
    assert [value for value in valid if not constrained.delivers({"v": in_key_order(value, calls)})] == []
    if calls in XML_FORMATS and "type" not in schema:
        return  # any text may be a string there
    assert [value for value in invalid if not constrained.masks({"v": value})] == []


@pytest.mark.parametrize("calls", [None, *CALL_FORMATS])
@pytest.mark.parametrize("case", CHECKED, ids=name_of)
def test_what_no_mask_can_hold_fails_by_name(probe, calls, case):
    schema, valid, invalid, keyword = case
    constrained = Constrained(probe, holding(schema), calls)
    assert constrained.delivers({"v": valid})
    assert f"breaks {keyword} at /v" in constrained.write({"v": invalid})["failure"]


def test_an_escape_counts_as_one_character(probe):
    for length in (3, 40):
        constrained = Constrained(probe, TEXT | {"minLength": length, "maxLength": length})
        assert constrained.delivers(("é😀\n" * 20)[:length], ensure_ascii=True)
        assert constrained.masks("\n" * (length - 1))


@pytest.mark.parametrize("calls", XML_FORMATS)
def test_the_schema_decides_between_the_readings_of_an_xml_value(probe, calls):
    properties = {
        "code": {"enum": ["7", 3]},
        "id": {"anyOf": [TEXT, {"type": "integer", "minimum": 10}]},
        "note": TEXT | {"maxLength": 100},
    }
    schema = {"properties": properties, "patternProperties": {"^n_": {"type": "integer"}}, "required": ["code"]}
    constrained = Constrained(probe, schema, calls)
    assert constrained.delivers({"code": "7", "id": "5", "note": "<b>a</b>", "n_1": 5})
    assert constrained.delivers({"code": 3, "id": 50})
    assert constrained.masks({"code": 3, "note": "short", "n_1": "five"})


@pytest.mark.parametrize("calls", [None, *CALL_FORMATS])
def test_what_pydantic_writes_is_served(probe, calls):
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        friends: list["Cat"] = []

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]

    class Form(pydantic.BaseModel):
        url: pydantic.HttpUrl
        tags: set[str]
        slug: str = pydantic.Field(pattern=r"^[a-z]+(-[a-z]+)*$", max_length=40)
        pet: Cat | Dog = pydantic.Field(discriminator="kind")
        at: datetime.datetime
        wait: datetime.timedelta
        id: uuid.UUID
        price: decimal.Decimal = pydantic.Field(max_digits=6, decimal_places=2)
        pair: tuple[int, float]
        scores: dict[str, pydantic.PositiveInt]
        note: str | None = pydantic.Field(None, min_length=1, max_length=500)

    value = {
        "url": "https://example.org/a?b=c",
        "tags": ["a", "b"],
        "slug": "a-b",
        "pet": {"kind": "cat", "friends": [{"kind": "cat"}]},
        "at": "2025-01-01T00:00:00Z",
        "wait": "P1DT2H",
        "id": str(uuid.UUID(int=7)),
        "price": 12.5,
        "pair": [1, 2.5],
        "scores": {"a b": 3},
        "note": CODE,
    }
    Form.model_validate(value)
    value = in_key_order(value, calls)
    constrained = Constrained(probe, Form.model_json_schema(), calls)
    assert constrained.delivers(value)
    for wrong in ({"url": "nowhere"}, {"tags": ["a", "a"]}, {"slug": "a" * 41}, {"scores": {"a": 0}}):
        assert "json" not in constrained.write(value | wrong), wrong


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "dict"}, 'type is not valid: "dict"'),
        ({"pattern": "("}, "pattern is not valid"),
        ({"minLength": -1}, "minLength is not valid"),
        ({"$ref": "https://example.org/a.json"}, "$ref points to no schema"),
        ({"$ref": "#/properties/v/type", "type": {}}, "type is not valid"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no object fits it"),
        ({"enum": []}, "no object fits it"),
    ],
)
def test_a_bad_schema_is_refused_only_if_its_tool_is_strict(probe, schema, words):
    with pytest.raises(probe.Error, match=f"the tool 'f' cannot be enforced: {re.escape(words)}"):
        Constrained(probe, holding(schema), "hermes")
    assert Constrained(probe, holding(schema), "hermes", strict=False).delivers({"v": 1})


def test_what_is_too_costly_to_mask_is_still_checked(probe):
    words = {f"w{i}": TEXT | {"pattern": f"the word {i}"} for i in range(20)}
    numbers = {f"n{i}": {"type": "integer", "multipleOf": 991 + i} for i in range(8)}
    constrained = Constrained(probe, {"properties": words | numbers})
    assert constrained.delivers({"w19": "here is the word 19", "n7": 998})
    assert "breaks pattern at /w19" in constrained.write({"w19": "other"})["failure"]
    assert "breaks multipleOf at /n7" in constrained.write({"n7": 5})["failure"]
    assert "masked_at" in probe.write(text='{"n7": 0998}')


def test_a_union_that_refers_to_itself_is_checked_at_any_depth(probe):
    tree = {"anyOf": [*({"$ref": f"#/$defs/{name}"} for name in "abcd"), {"type": "number"}]}
    nodes = {name: {"type": "object", "properties": {"left": tree, "op": {"const": name}}} for name in "abcd"}
    value = 1
    for _ in range(30):
        value = {"left": value, "op": "d"}
    assert Constrained(probe, tree | {"$defs": nodes}).delivers(value)


@pytest.mark.parametrize("calls", XML_FORMATS)
def test_an_enforced_xml_string_may_hold_the_other_closing_tags(probe, calls):
    assert Constrained(probe, holding(TEXT), calls).delivers(
        {"v": "End with </function>\n</tool_call>\n<tool_call><arg_key>k</arg_key><arg_value>"}
    )


def test_gemmas_keys_are_sorted_as_its_template_sorts_them(probe):
    schema = {"properties": {"path": TEXT, "Mode": {"const": {"z": 1, "y": "a"}}, "end": {}}}
    constrained = Constrained(probe, schema, "gemma4")
    assert constrained.delivers({"end": 1, "Mode": {"y": "a", "z": 1}, "path": "<tool_call|>\\n<|"})
    assert constrained.masks({"path": "a", "end": 1})


def test_gemmas_quote_ends_a_string_and_encloses_an_odd_key(probe):
    for text in (TEXT, TEXT | {"maxLength": 50}):
        assert Constrained(probe, holding(text), "gemma4").masks({"v": 'a<|"|>b'})
    Constrained(probe, {"properties": {"a,b": {}}}, "gemma4")
    assert probe.write(text='<|tool_call>call:f{<|"|>a,b<|"|>:1}<tool_call|>')["json"] == '{"a,b":1}'


def test_an_enforced_mistral_call_may_have_an_id_or_none(probe):
    Constrained(probe, holding(TEXT), "mistral")
    for call in ('f[CALL_ID]a1B2c3D4e[ARGS]{"v":"x"}', '[{"name": "f", "arguments": {"v":"x"}}]'):
        assert probe.write(text="[TOOL_CALLS]" + call)["json"] == '{"v":"x"}'
    # The probe allows no parallel calls.
    first = '[TOOL_CALLS][{"name": "f", "arguments": {"v":"x"}}'
    assert probe.write(text=first + ', {"name": "f", "arguments": {"v":"x"}}]')["masked_at"] <= len(first)


@pytest.mark.parametrize(("keyword", "value"), [("unevaluatedProperties", {"a": "x"}), ("unevaluatedItems", ["x"])])
def test_a_nested_unevaluated_keyword_leaves_nothing_for_the_outer_one(probe, keyword, value):
    assert Constrained(probe, {keyword: {"type": "null"}, "allOf": [{keyword: TEXT}]}).delivers(value)


def test_an_enum_may_be_long(probe):
    constrained = Constrained(probe, {"enum": [f"place_{i}" for i in range(5000)]})
    assert constrained.delivers("place_4999")
    assert constrained.masks("place_5000")


def doubling(keyword, levels):
    """A schema in which each level refers twice to the next."""
    parts = {f"d{i}": {keyword: [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(levels)}
    return {"$defs": parts | {f"d{levels}": {"type": "integer"}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (doubling("allOf", 50), 1),
        (doubling("anyOf", 50), 1),
        ({"$ref": "#"}, 1),
        (TEXT | {"pattern": r"^(a+)+\1$"}, "a" * 60 + "b"),
    ],
    ids=["allOf", "anyOf", "itself", "backtracking"],
)
def test_a_schema_cannot_cause_endless_work(probe, schema, value):
    assert "takes too much work to check" in Constrained(probe, schema).write(value)["failure"]


def test_a_structural_tags_schemas_are_masked_in_full_or_refused(probe):
    def tag(schema):
        content = {"type": "json_schema", "json_schema": schema}
        return {"format": {"type": "tag", "begin": "<n>", "content": content, "end": "</n>"}}

    probe.constrain(structural_tag=tag(CONTACT))
    assert "json" in probe.write(text='<n>{"phone": "1"}</n>')
    assert "masked_at" in probe.write(text="<n>{}</n>")
    with pytest.raises(probe.Error, match="uniqueItems is not supported within a structural tag"):
        probe.constrain(structural_tag=tag({"uniqueItems": True}))


def test_a_grammar_never_gets_the_cached_masks_of_another(probe):
    for letters in ("O-j", "D-|"):  # these have the same hash in xgrammar's own source
        probe.constrain(structural_tag={"format": {"type": "grammar", "grammar": f"root ::= [{letters}]"}})
        assert "json" in probe.write(text=letters[0])
