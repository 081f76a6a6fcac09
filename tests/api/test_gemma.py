"""Gemma 4's calls and thoughts through the server, with its real template and forced replies."""

import json

import jsonschema
import pytest
from tokenizers import AddedToken

from tests.api.test_harmony import FLAGS, NAMED, SMALL, SMALL_FORMAT, STRICT, prompt, said, streamed_or_not
from tests.api.test_messages import replay
from tests.api.test_tools import CALLS, LONG, SCHEMA, TOOLS, USER
from tests.support.chat_models import client_of
from tests.support.http_calls import post, post_for_text, typed_events
from tests.support.server import serve
from tests.support.text_assets import GEMMA4_TAGS, asset, gemma_style_tokenizer
from tests.support.tiny_model import TINY_CONFIG

OPEN = "<|channel>thought\n"
THOUGHT = f"{OPEN}Ask.\n<channel|>"
WEATHER = '<|tool_call>call:weather{days:2,si:true,zip:<|"|>10115<|"|>}<tool_call|>'
NOW = "<|tool_call>call:now{}<tool_call|>"
END, AWAIT = "<turn|>", "<|tool_response>"
REPLY = f"{THOUGHT}One moment.{WEATHER}{NOW}{AWAIT}"
THINKING_OFF = {"reasoning_effort": "none"}


def write_model(folder, special=True):
    """Mistral's vocabulary stands in. The checkpoint lists no tag as an end token."""
    tokenizer = gemma_style_tokenizer()
    tokenizer.add_tokens([AddedToken(tag, normalized=False, special=special) for tag in GEMMA4_TAGS])
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 4096, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG | sizes))
    (folder / "chat_template.jinja").write_text(asset("trl", "chat_templates/gemma4_v10.jinja").read_text())
    return folder


@pytest.fixture(scope="module")
def server(bin_dir, tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("gemma"))
    with serve(bin_dir, folder, *FLAGS, "--default-chat-template-kwargs", '{"enable_thinking": true}') as running:
        yield running


def ids_of(server, text):
    return post(server, "/tokenize", {"prompt": text, "add_special_tokens": False})[1]["tokens"]


def forcing(server, text):
    """A forced token never ends a reply, so the model is made to choose the tag that does."""
    ids = ids_of(server, text)
    bias = {ids.pop(): 100} if text.endswith((END, AWAIT)) else {}
    return {"model": "toy", "sfi_forced_token_ids": ids, "logit_bias": bias}


def chat(server, text, stream=False, **fields):
    """The choices of the reply that begins with `text`."""
    request = {"model": "toy", "messages": [USER], "max_tokens": 800, "extra_body": forcing(server, text) | fields}
    with client_of(server) as client:
        if not stream:
            return client.chat.completions.create(**request).choices
        with client.chat.completions.stream(**request) as chunks:
            return chunks.get_final_completion().choices


@streamed_or_not
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}No.{END}", ("Ask.", "No.", [], "stop")),
        (REPLY, ("Ask.", "One moment.", CALLS, "tool_calls")),
        (WEATHER + AWAIT, ("", "", CALLS[:1], "tool_calls")),
        (
            WEATHER.replace("10115", LONG) + AWAIT,
            ("", "", [("weather", CALLS[0][1] | {"zip": LONG})], "tool_calls"),
        ),
    ],
    ids=["answer", "calls", "no thought", "long"],
)
@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["free", "strict"])
def test_chat_completions(server, stream, text, expected, tools):
    assert said(chat(server, text, stream, tools=tools)[0]) == expected


@pytest.mark.parametrize("text", [f"{OPEN}Ask.{WEATHER}", THOUGHT + WEATHER.removeprefix("<|tool_call>")])
def test_a_misplaced_call_is_recovered(server, text):
    assert said(chat(server, text + AWAIT, tools=TOOLS)[0]) == ("Ask.", "", CALLS[:1], "tool_calls")


@streamed_or_not
def test_responses(server, stream):
    request = {"input": "Rain?", "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}]}
    forced = forcing(server, f"{THOUGHT}One moment.{WEATHER}{AWAIT}")
    status, body = post_for_text(server, "/v1/responses", request | forced | {"stream": stream})
    assert status == 200, body
    response = list(typed_events(body))[-1]["response"] if stream else json.loads(body)
    reasoning, message, call = response["output"]
    assert (reasoning["content"][0]["text"], message["content"][0]["text"]) == ("Ask.", "One moment.")
    assert (call["name"], json.loads(call["arguments"])) == CALLS[0]

    # After a result, the prompt opens the thought.
    request |= {"input": [{"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"}]}
    request |= {"previous_response_id": response["id"]} | forcing(server, f"So.<channel|>Yes.{END}")
    output = post(server, "/v1/responses", request)[1]["output"]
    assert [item["content"][0]["text"] for item in output] == ["So.", "Yes."]


@streamed_or_not
def test_messages(server, stream):
    request = {"messages": [USER], "tools": [{"name": "weather", "input_schema": SCHEMA}], "max_tokens": 400}
    request |= {"thinking": {"type": "enabled", "budget_tokens": 100}, "stream": stream}
    status, body = post_for_text(server, "/v1/messages", request | forcing(server, REPLY))
    assert status == 200, body
    message = replay([one for one in typed_events(body) if one["type"] != "ping"]) if stream else json.loads(body)
    thinking, text, *calls = message["content"]
    assert (thinking["thinking"], text["text"], message["stop_reason"]) == ("Ask.", "One moment.", "tool_use")
    assert [(call["name"], call["input"]) for call in calls] == CALLS


def test_grpc(server):
    tools = [{"name": "weather", "parameters_json": json.dumps(SCHEMA)}]
    *forced, end = ids_of(server, REPLY)
    reply = server.generate(
        chat={"messages": [USER], "tools": tools}, forced_token_ids=forced, sampling={"logit_bias": {end: 100}}
    )
    assert ("".join(part.reasoning for part in reply.responses), reply.text) == ("Ask.", "One moment.")
    calls = [call for part in reply.responses for call in part.tool_calls]
    assert [(call.name, json.loads(call.arguments_json)) for call in calls] == CALLS
    assert reply.finish.reason == server.enum("FINISH_REASON_TOOL_CALLS")


def test_a_reply_that_is_sent_back_is_what_the_model_wrote(server):
    turn = chat(server, REPLY, tools=TOOLS)[0].message.model_dump()
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Rain"} for call in turn["tool_calls"]]
    assert prompt(server, USER, turn, *results, tools=TOOLS).startswith(prompt(server, USER, tools=TOOLS) + REPLY)


@pytest.mark.parametrize("choice", ["required", NAMED])
def test_random_weights_make_calls_that_fit_after_a_free_thought(server, choice):
    properties = {"zip": {"type": "string", "maxLength": 3}, "at": {"type": "array", "items": SMALL, "maxItems": 2}}
    schema = {"properties": properties, "required": ["zip", "at"]}
    fields = {"tools": [{"type": "function", "function": {"name": "weather", "parameters": schema}}]}
    for one in chat(server, THOUGHT, **fields, tool_choice=choice, parallel_tool_calls=False, n=8, seed=1):
        reasoning, content, ((name, arguments),), finish = said(one)
        assert (reasoning, content, name, finish) == ("Ask.", "", "weather", "tool_calls")
        jsonschema.validate(arguments, schema)


def test_a_budget_ends_the_thought_and_the_answer_then_fits(server):
    (choice,) = chat(server, OPEN, thinking_token_budget=5, response_format=SMALL_FORMAT, logprobs=True, seed=1)
    assert [token.token for token in choice.logprobs.content].index("<channel|>") == len(ids_of(server, OPEN[:-1])) + 5
    jsonschema.validate(json.loads(choice.message.content), SMALL)


def test_with_thinking_off_a_thought_is_still_split_unless_a_constraint_forbids_it(server):
    assert prompt(server, USER, **THINKING_OFF).endswith(f"<|turn>model\n{OPEN}<channel|>")
    assert said(chat(server, f"{THOUGHT}No.{END}", **THINKING_OFF)[0]) == ("Ask.", "No.", [], "stop")
    bias = {ids_of(server, OPEN)[0]: 100}
    (choice,) = chat(server, "", **THINKING_OFF, response_format=SMALL_FORMAT, logit_bias=bias, seed=1)
    jsonschema.validate(json.loads(choice.message.content), SMALL)


def tags_in_a_chat_of(server, text):
    call = {"function": {"name": text, "arguments": {text: [text]}}}
    turn = {"role": "assistant", "reasoning": text, "content": "a" + text, "tool_calls": [call]}
    system, user, result = ({"role": role, "content": text} for role in ("system", "user", "tool"))
    tool = {"name": "f", "description": text, "parameters": {"properties": {text: {"type": "string", "enum": [text]}}}}
    request = {"messages": [system, system, user, turn, result], "tools": [{"type": "function", "function": tool}]}
    tags = ids_of(server, "".join(GEMMA4_TAGS))
    return [token for token in post(server, "/tokenize", request)[1]["tokens"] if token in tags]


def test_a_request_cannot_write_a_tag(server):
    assert tags_in_a_chat_of(server, "".join(GEMMA4_TAGS)) == tags_in_a_chat_of(server, "plain") != []


def test_vllms_parser_names_and_tags_that_are_not_marked_special(bin_dir, tmp_path):
    flags = ["--tool-call-parser", "gemma4", "--reasoning-parser", "gemma4"]
    with serve(bin_dir, write_model(tmp_path, special=False), *FLAGS, *flags) as named:
        assert said(chat(named, REPLY, tools=TOOLS)[0]) == ("Ask.", "One moment.", CALLS, "tool_calls")
        assert tags_in_a_chat_of(named, "".join(GEMMA4_TAGS)) == tags_in_a_chat_of(named, "plain")
