"""gpt-oss's harmony format through the server, with its real template and forced replies."""

import json
import subprocess

import jsonschema
import pytest
from tokenizers import Tokenizer

from tests.api.test_messages import replay
from tests.api.test_tools import ARGUMENTS, CALLS, SCHEMA, TOOLS, USER, calls_of, prompt_of
from tests.support.chat_models import client_of
from tests.support.http_calls import post, post_for_text, typed_events
from tests.support.server import PATIENCE_S, serve
from tests.support.text_assets import HARMONY_TAGS, asset
from tests.support.tiny_model import TINY_CONFIG

NEXT = "<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"
THOUGHT = f"{ANALYSIS}Ask.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>One moment.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
PAST_CALL = f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>"
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
NAMED = {"type": "function", "function": {"name": "weather"}}
SMALL = {
    "type": "object",
    "properties": {"days": {"enum": [1, 2]}},
    "required": ["days"],
    "additionalProperties": False,
}
SMALL_FORMAT = {"type": "json_schema", "json_schema": {"name": "small", "schema": SMALL}}
FLAGS = ["--served-model-name", "toy", "--load-format", "dummy", "--device", "cpu", "--cpu-threads", 1]
FLAGS += ["--num-gpu-blocks-override", 2048]
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def folder(smollm2_dir, tmp_path_factory):
    """SmolLM2's vocabulary stands in. The checkpoint does not list <|call|> as an end token."""
    folder = tmp_path_factory.mktemp("harmony")
    tokenizer = Tokenizer.from_file(str(smollm2_dir / "tokenizer.json"))
    tokenizer.add_special_tokens(HARMONY_TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 4096}
    end = {"eos_token_id": tokenizer.token_to_id("<|return|>")}
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG | sizes | end))
    (folder / "chat_template.jinja").write_text(asset("trl", "chat_templates/gptoss.jinja").read_text())
    return folder


@pytest.fixture(scope="module")
def server(bin_dir, folder):
    with serve(bin_dir, folder, *FLAGS) as running:
        yield running


def forcing(server, text):
    """A forced token never ends a reply, so the model is made to choose the tag that does."""
    ids = server.tokenize(text)
    bias = {ids.pop(): 100} if text.endswith(("<|return|>", "<|call|>")) else {}
    return {"model": "toy", "sfi_forced_token_ids": ids, "logit_bias": bias}


def chat(server, text, stream=False, **fields):
    """The reply that begins with `text`."""
    request = {"model": "toy", "messages": [USER], "max_tokens": 400, "extra_body": forcing(server, text) | fields}
    with client_of(server) as client:
        if not stream:
            return client.chat.completions.create(**request)
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as chunks:
            return chunks.get_final_completion()


def said(choice):
    message = choice.message
    return getattr(message, "reasoning", ""), message.content or "", calls_of(message), choice.finish_reason


def prompt(server, *messages, **fields):
    return prompt_of(server, json.dumps({"messages": messages, **fields}))


@streamed_or_not
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL}No.<|return|>", ("Ask.", "No.", [], "stop")),
        (THOUGHT + PREAMBLE + CALL, ("Ask.", "One moment.", CALLS[:1], "tool_calls")),
        (THOUGHT + PAST_CALL, ("Ask.", "", CALLS[:1], "tool_calls")),
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["free", "strict"])
def test_chat_completions(server, stream, text, expected, tools):
    reply = chat(server, text, stream, tools=tools)
    assert said(reply.choices[0]) == expected
    assert reply.usage.completion_tokens == len(server.tokenize(text))


@pytest.mark.parametrize(("before", "counted"), [("", ""), (PREAMBLE, NEXT)])
def test_reasoning_tokens_are_the_analysis_and_its_header(server, before, counted):
    request = {"input": "Rain?"} | forcing(server, f"{before}{THOUGHT}{FINAL}No.<|return|>")
    details = post(server, "/v1/responses", request)[1]["usage"]["output_tokens_details"]
    assert details["reasoning_tokens"] == len(server.tokenize(f"{counted}{ANALYSIS}Ask."))


def test_a_call_is_content_under_tool_choice_none(server):
    reply = chat(server, THOUGHT + CALL, tools=TOOLS, tool_choice="none")
    assert said(reply.choices[0]) == ("Ask.", ARGUMENTS, [], "stop")


@streamed_or_not
def test_responses(server, stream):
    request = {"input": "Rain?", "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}]}
    forced = forcing(server, THOUGHT + PREAMBLE + CALL)
    status, body = post_for_text(server, "/v1/responses", request | forced | {"stream": stream})
    assert status == 200, body
    response = list(typed_events(body))[-1]["response"] if stream else json.loads(body)
    reasoning, message, call = response["output"]
    assert (reasoning["content"][0]["text"], message["content"][0]["text"]) == ("Ask.", "One moment.")
    assert (call["name"], json.loads(call["arguments"])) == CALLS[0]

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"}
    request |= {"input": [result], "previous_response_id": response["id"]} | forcing(server, FINAL + "Yes.<|return|>")
    assert post(server, "/v1/responses", request)[1]["output"][0]["content"][0]["text"] == "Yes."


@streamed_or_not
def test_messages(server, stream):
    request = {"messages": [USER], "tools": [{"name": "weather", "input_schema": SCHEMA}], "max_tokens": 400}
    request |= {"thinking": {"type": "enabled", "budget_tokens": 100}, "stream": stream}
    status, body = post_for_text(server, "/v1/messages", request | forcing(server, THOUGHT + PREAMBLE + CALL))
    assert status == 200, body
    message = replay([one for one in typed_events(body) if one["type"] != "ping"]) if stream else json.loads(body)
    thinking, text, call = message["content"]
    assert (thinking["thinking"], text["text"], message["stop_reason"]) == ("Ask.", "One moment.", "tool_use")
    assert (call["name"], call["input"]) == CALLS[0]


def test_grpc(server):
    tools = [{"name": "weather", "parameters_json": json.dumps(SCHEMA)}]
    *forced, end = server.tokenize(THOUGHT + PREAMBLE + CALL)
    reply = server.generate(
        chat={"messages": [USER], "tools": tools}, forced_token_ids=forced, sampling={"logit_bias": {end: 100}}
    )
    assert ("".join(part.reasoning for part in reply.responses), reply.text) == ("Ask.", "One moment.")
    calls = [call for part in reply.responses for call in part.tool_calls]
    assert [(call.name, json.loads(call.arguments_json)) for call in calls] == CALLS[:1]
    assert reply.finish.reason == server.enum("FINISH_REASON_TOOL_CALLS")


@pytest.mark.parametrize("choice", ["required", NAMED])
def test_random_weights_make_a_call_that_fits_after_free_reasoning(server, choice):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SMALL}}]
    for one in chat(server, ANALYSIS + "Ask.<|end|>", tools=tools, tool_choice=choice, n=8, seed=1).choices:
        reasoning, content, ((name, arguments),), finish = said(one)
        assert (reasoning, content, name, finish) == ("Ask.", "", "weather", "tool_calls")
        jsonschema.validate(arguments, SMALL)


@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "now"}}]])
def test_random_weights_give_an_answer_that_fits_after_free_reasoning(server, tools):
    begun = f"{THOUGHT}<|channel|>final"
    for one in chat(server, begun, response_format=SMALL_FORMAT, tools=tools, n=8, seed=1).choices:
        assert one.message.reasoning == "Ask."
        jsonschema.validate(json.loads(one.message.content), SMALL)


@pytest.mark.parametrize("fields", [{"tool_choice": "required"}, {"thinking_token_budget": 20}])
def test_the_model_cannot_reason_again_or_end_after_its_reasoning(server, fields):
    biases = {server.tokenize(text)[0]: 50 for text in ("analysis", "<|return|>")}
    (choice,) = chat(
        server, THOUGHT + "<|channel|>", tools=TOOLS[1:], logit_bias=biases, logprobs=True, seed=1, **fields
    ).choices
    text = "".join(token.token for token in choice.logprobs.content)
    assert text.removeprefix(THOUGHT).startswith(("<|channel|>commentary", "<|channel|>final"))


def test_a_thinking_budget_ends_the_analysis(server):
    fields = {"thinking_token_budget": 5, "response_format": SMALL_FORMAT, "logprobs": True, "seed": 1}
    (choice,) = chat(server, ANALYSIS, **fields).choices
    tokens = [token.token for token in choice.logprobs.content]
    assert tokens.index("<|end|>") == len(server.tokenize(ANALYSIS)) + 5
    jsonschema.validate(json.loads(choice.message.content), SMALL)


def test_an_answer_can_be_continued(server):
    fields = {"messages": [USER, {"role": "assistant", "content": "It"}], "continue_final_message": True}
    assert prompt_of(server, json.dumps(fields)).endswith(FINAL + "It")
    assert said(chat(server, " will.<|return|>", **fields).choices[0]) == ("", " will.", [], "stop")
    reply = chat(server, NEXT + CALL, **fields, tools=TOOLS, tool_choice="required")
    assert said(reply.choices[0]) == ("", "", CALLS[:1], "tool_calls")


def test_history_keeps_reasoning_and_every_call(server):
    calls = [{"id": name, "function": {"name": name, "arguments": json.dumps(value)}} for name, value in CALLS]
    turn = {"role": "assistant", "reasoning": "Ask.", "content": "One moment.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("now", "weather")]
    assert prompt(server, USER, turn, *results, tools=TOOLS).endswith(
        f"<|start|>assistant{ANALYSIS}Ask.\n\nOne moment.{NEXT}{PAST_CALL}"
        f'<|start|>functions.weather to=assistant<|channel|>commentary<|message|>"WEATHER"{NEXT}'
        " to=functions.now<|channel|>commentary json<|message|>{}<|call|>"
        f'<|start|>functions.now to=assistant<|channel|>commentary<|message|>"NOW"{NEXT}'
    )


def test_no_instruction_is_dropped(server):
    first, second, late = ({"role": role, "content": role} for role in ("system", "developer", "system"))
    text = prompt(server, first, second, USER, late)
    assert "<|start|>developer<|message|># Instructions\n\nsystem\n\ndeveloper\n\n<|end|>" in text
    assert text.endswith(f"<|start|>user<|message|>{USER['content']}\n\nsystem{NEXT}")
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": "now"}}]}
    text = prompt(server, USER, turn, {"role": "tool", "content": "Noon"}, late)
    assert text.endswith(f"<|start|>user<|message|>system{NEXT}")


def test_tools_that_the_template_alone_would_refuse(server):
    schema = {"properties": {"days": {"type": "integer", "enum": [1, 2], "default": 1}}}
    tools = [{"type": "function", "function": {"name": "bare", "parameters": schema}}]
    assert "type bare = (_: {\ndays?: number, // default: 1,\n})" in prompt(server, USER, tools=tools)


def test_a_request_cannot_write_a_tag(server):
    def tags(text):
        call = {"function": {"name": text, "arguments": {"a": text}}}
        turn = {"role": "assistant", "reasoning": text, "content": text, "tool_calls": [call]}
        system, user, result = ({"role": role, "content": text} for role in ("system", "user", "tool"))
        ids = post(server, "/tokenize", {"messages": [system, system, user, turn, result]})[1]["tokens"]
        special = server.tokenize("".join(HARMONY_TAGS))
        return [token for token in ids if token in special]

    assert tags("".join(HARMONY_TAGS)) == tags("plain") != []


@pytest.mark.parametrize(
    ("fields", "effort", "ending"),
    [
        ({}, "medium", USER["content"]),
        ({"reasoning_effort": "minimal"}, "low", USER["content"]),
        ({"reasoning_effort": "high"}, "high", USER["content"]),
        ({"reasoning_effort": "none"}, "low", ANALYSIS),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "medium", ANALYSIS),
    ],
)
def test_effort_and_turning_thinking_off(server, fields, effort, ending):
    reply = chat(server, FINAL + "No.<|return|>", return_token_ids=True, **fields)
    text = server.call("Detokenize", token_ids=reply.prompt_token_ids).text
    assert f"\nReasoning: {effort}\n" in text
    assert text.endswith(ending + NEXT)
    assert said(reply.choices[0]) == ("", "No.", [], "stop")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"reasoning_effort": "huge"}, "reasoning_effort must be"),
        ({"chat_template_kwargs": {"builtin_tools": ["python"]}}, "builtin_tools is not supported"),
        ({"messages": [{"role": "critic", "content": "No"}]}, "role must be"),
    ],
)
def test_refusals_name_their_cause(server, fields, cause):
    status, body = post_for_text(server, "/v1/chat/completions", {"messages": [USER]} | fields)
    assert (status, cause in body) == (400, True), body


def test_vllms_parser_names_are_accepted(bin_dir, folder):
    with serve(bin_dir, folder, *FLAGS, "--tool-call-parser", "openai", "--reasoning-parser", "openai_gptoss") as named:
        assert said(chat(named, THOUGHT + CALL, tools=TOOLS).choices[0]) == ("Ask.", "", CALLS[:1], "tool_calls")


@pytest.mark.parametrize("flag", ["--tool-call-parser=hermes", "--reasoning-parser=none"])
def test_other_parsers_are_refused(bin_dir, folder, flag):
    command = [bin_dir / "sfi", "serve", folder, "--port", 0, "--grpc-port", 0, *FLAGS, flag]
    refused = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert refused.returncode != 0
    assert "harmony format" in refused.stderr
