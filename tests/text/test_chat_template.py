"""Real chat templates, byte for byte against transformers."""

import copy
import json

import jinja2
import pytest
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.text_assets import asset

SPECIAL_TOKENS = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
WEATHER = {
    "name": "get_weather",
    "description": "Is a<b & 中 \"so\"?\nIt's 'two' lines. ",
    "parameters": {
        "type": "object",
        "properties": {
            "where": {"type": "string", "description": "A city", "enum": ["Zürich", "O'Hare"], "default": None},
            "days": {"type": ["integer", "null"], "minimum": -1, "maximum": 2**64 - 1, "multipleOf": 0.5},
            "at": {"type": "array", "items": {"type": "number", "maximum": 1e21}, "description": "Hours"},
            "unit": {"type": "object", "properties": {"si": {"type": "boolean"}}, "additionalProperties": False},
        },
        "required": ["where"],
    },
}
CLOCK = {"name": "now", "description": "The time", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]
ARGUMENTS = {"where": "a<b & 中\n", "days": 3, "at": [1.0, 2.5e-7], "unit": {"si": True, "other": None}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, arguments):
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}


SYSTEM = say("system", " Be brief.\n")
USER = say("user", "Héllo, 世界 <b>\n")
RESULT = say("tool", '{"sky": "clear"}', tool_call_id="call00001", name="get_weather")
CALLS = [call("get_weather", ARGUMENTS), call("now", {})]
THOUGHT = {"reasoning": "\nLet me see.\n", "reasoning_content": "\nLet me see.\n"}
CONVERSATIONS = [
    [USER],
    [SYSTEM, USER, say("assistant", "<think>\nHm.\n</think>\n\nHi! "), USER],
    [USER, say("assistant", "One", **THOUGHT), USER, say("assistant", "Two ", **THOUGHT)],
    [SYSTEM, USER, say("assistant", "", tool_calls=CALLS[:1]), RESULT, say("assistant", "Clear."), USER],
    [USER, say("assistant", "Both.", tool_calls=CALLS, **THOUGHT), RESULT, RESULT],
]
OPTIONS = [
    {"add_generation_prompt": True},
    {"add_generation_prompt": True, "kwargs": {"enable_thinking": False}},
    {"add_generation_prompt": False, "kwargs": {"enable_thinking": True, "builtin_tools": ["search"]}},
    {"add_generation_prompt": False, "continue_final_message": True},
]
SUPPORTED = [
    "deepseek_r1_distill",
    "llama3",
    "llama3_1",
    "llama3_2",
    "qwen2",
    "qwen2_5",
    "qwen3",
    "qwen3_coder",
    "qwen3_coder_v2",
    "qwen3_instruct_2507",
    "qwen3_thinking_2507",
    "qwen3_training",  # has `generation` blocks
    "smollm2",
]


def render_in_python(source, messages, tools, kwargs=None, **options):
    """None where the template refuses."""
    messages = [dict(message) for message in messages]  # transformers marks the last one, and any alias with it
    try:
        rendered, _ = render_jinja_template(
            [messages], tools=tools, chat_template=source, **options, **SPECIAL_TOKENS, **(kwargs or {})
        )
    except (jinja2.TemplateError, TypeError, ValueError, AttributeError):
        return None
    return rendered[0]


def compare(probe, source):
    """Returns how many cases rendered. The others must fail on both sides."""
    rendered = 0
    for messages in CONVERSATIONS:
        for tools in (None, TOOLS):
            for options in OPTIONS:
                before = render_in_python(source, messages, tools, **options)
                try:
                    ours = probe.render(messages=messages, tools=tools, **options)
                except probe.Error as error:
                    assert before is None, error
                    continue
                if ours != before:  # the date may have changed between the two
                    assert ours == render_in_python(source, messages, tools, **options), (messages, options)
                rendered += 1
    return rendered


@pytest.fixture
def load(probe, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(SPECIAL_TOKENS))

    def load_template(name):
        source = asset("trl", f"chat_templates/{name}.jinja").read_text()
        assert probe.load_template(folder=tmp_path, source=source)
        return source

    return load_template


@pytest.mark.parametrize("name", SUPPORTED)
def test_templates_of_supported_models(probe, load, name):
    assert compare(probe, load(name)) >= 24


def test_the_template_of_gpt_oss(probe, load):
    """It refuses more of the samples than the others do, until the server mends them."""
    assert compare(probe, load("gptoss")) >= 19


@pytest.mark.parametrize("name", ["gemma4", *(f"gemma4_v{revision}" for revision in range(2, 11))])
def test_the_templates_of_gemma_4(probe, load, name):
    assert compare(probe, load(name)) >= 36


@pytest.mark.full
def test_every_other_template(probe, load, subtests):
    for path in sorted(asset("trl", "chat_templates").glob("*.jinja")):
        with subtests.test(path.stem):
            compare(probe, load(path.stem))


def test_smollm2_from_its_folder(probe, smollm2_dir):
    tokenizer = AutoTokenizer.from_pretrained(smollm2_dir)
    assert probe.load_template(folder=smollm2_dir)
    probe.load_tokenizer(folder=smollm2_dir)
    for messages in CONVERSATIONS:
        text = probe.render(messages=messages)
        assert text == tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        assert probe.encode_chat(messages=messages) == ids


def test_smollm3s_template(probe, smollm3_dir):
    assert probe.load_template(folder=smollm3_dir)
    assert compare(probe, (smollm3_dir / "chat_template.jinja").read_text()) == 40


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_1"])
def test_openai_forms_render_as_the_plain_form(probe, load, name):
    source = load(name)
    plain = [SYSTEM, say("user", "a\nb"), say("assistant", "", tool_calls=CALLS[:1], **THOUGHT), RESULT]
    loose = [
        say("developer", SYSTEM["content"], name=None),
        say("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], tool_calls=None),
        say("assistant", None, tool_calls=[call("get_weather", json.dumps(ARGUMENTS))], reasoning=THOUGHT["reasoning"]),
        {**RESULT, "tool_calls": []},
    ]
    tools = copy.deepcopy(TOOLS)
    tools[0]["function"]["strict"] = None
    expected = render_in_python(source, plain, TOOLS, add_generation_prompt=True)
    assert "a<b & 中" in expected
    assert probe.render(messages=loose, tools=tools) == expected
