"""Tool calls and reasoning, with real chat templates and forced tokens."""

import itertools
import json

import pytest

from tests.support import http_calls
from tests.support.chat_models import END, client_of, saying

USER = {"role": "user", "content": "Will it rain?"}
SCHEMA = {
    "type": "object",
    "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}, "si": {"type": "boolean"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "A forecast", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now", "description": "The time", "parameters": {"type": "object"}}},
]
CALLS = [("weather", {"zip": "10115", "days": 2, "si": True}), ("now", {})]
ARGUMENTS = json.dumps(CALLS[0][1])
HERMES = (
    f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
)
XML = (
    "<tool_call>\n<function=weather>\n<parameter=zip>\n10115\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "<parameter=si>\nTrue\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>"
)
LLAMA = f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}; {{"name": "now", "parameters": {{}}}}'


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def post(server, path, body):
    status, reply = http_calls.post(server, path, body.encode())
    assert status == 200, reply
    return reply


def prompt_of(server, body):
    return server.call("Detokenize", token_ids=post(server, "/tokenize", body)["tokens"]).text


@pytest.mark.parametrize("template", ["qwen3_5_think", "gemma3"])
def test_further_system_messages_reach_a_template_that_allows_only_one(start, template):
    def prompt(*turns):
        return prompt_of(server, json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}))

    with start(template) as server:
        assert prompt(("system", "a"), ("developer", "b"), ("user", "c")) == prompt(("system", "a\n\nb"), ("user", "c"))
        past = [("user", "a"), ("assistant", "b")]
        assert prompt(*past, ("system", "c"), ("user", "d")) == prompt(*past, ("user", "c\n\nd"))


def prompt_after(server, turn):
    """The prompt of a chat that has this turn of the assistant's, and then a tool's result."""
    messages = [USER, {"role": "assistant"} | turn, {"role": "tool", "content": "Rain"}]
    return prompt_of(server, json.dumps({"messages": messages, "tools": TOOLS}))


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content"),
    [
        ("qwen3", f"<think>\nAsk.\n</think>\n\nOne moment.\n{HERMES}", "Ask.", "One moment."),
        ("qwen3_thinking_2507", f"Ask.\n</think>\n\n{HERMES}", "Ask.", ""),
        ("qwen3_coder", f"One moment.\n\n{XML}", "", "One moment."),
        ("llama3_1", LLAMA, "", ""),
        ("qwen3", f"<think>\nAsk.\n{HERMES}", "Ask.", ""),
        ("qwen3_coder", "One moment.\n" + XML.removeprefix("<tool_call>"), "", "One moment."),
    ],
    ids=["qwen3", "thinking", "coder", "llama", "unclosed reasoning", "no opening tag"],
)
def test_the_templates_format_is_parsed_on_every_api(server_with, template, text, reasoning, content):
    server = server_with(template)
    fields = saying(server, text) | {"messages": [USER], "tools": TOOLS}
    with client_of(server) as client:
        replies = [client.chat.completions.create(**fields)]
        with client.chat.completions.stream(**fields) as stream:
            replies.append(stream.get_final_completion())
    for (choice,) in (reply.choices for reply in replies):
        message = choice.message
        assert (getattr(message, "reasoning", ""), message.content or "") == (reasoning, content)
        assert (calls_of(message), choice.finish_reason) == (CALLS, "tool_calls")
        assert len({call.id for call in message.tool_calls}) == 2

    tools = [{"name": "weather", "parameters_json": json.dumps(SCHEMA)}, {"name": "now", "parameters_json": "{}"}]
    native = server.generate(
        chat={"messages": [USER], "tools": tools},
        forced_token_ids=server.tokenize(text),
        sampling={"logit_bias": {END: 100}},
    )
    assert ("".join(part.reasoning for part in native.responses), native.text) == (reasoning, content)
    calls = [call for part in native.responses for call in part.tool_calls]
    assert [(call.name, json.loads(call.arguments_json)) for call in calls] == CALLS
    assert native.finish.reason == server.enum("FINISH_REASON_TOOL_CALLS")


LONG = 'print("中")\n' * 40
LONG_ARGUMENTS = json.dumps({"zip": LONG}, ensure_ascii=False)
LONG_CALLS = {
    "qwen3": f'<tool_call>\n{{"name": "weather", "arguments": {LONG_ARGUMENTS}}}\n</tool_call>',
    "qwen3_coder": f"<tool_call>\n<function=weather>\n<parameter=zip>\n{LONG}\n</parameter>\n</function>\n</tool_call>",
    "llama3_1": f'{{"name": "weather", "parameters": {LONG_ARGUMENTS}}}',
}


@pytest.mark.parametrize("template", LONG_CALLS)
def test_a_long_calls_arguments_are_sent_before_it_ends(server_with, template):
    server, text = server_with(template), LONG_CALLS[template]
    fields = saying(server, text) | {"messages": [USER], "tools": TOOLS}
    with client_of(server) as client:
        whole = client.chat.completions.create(**fields).choices[0].message
        with client.chat.completions.stream(**fields) as stream:
            joined = stream.get_final_completion().choices[0].message
        assert calls_of(whole) == calls_of(joined) == [("weather", {"zip": LONG})]

        # A call that never ends can have sent its arguments only on the way.
        cut_off = fields | saying(server, text[:-60])
        chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**cut_off, stream=True)]
        assert client.chat.completions.create(**cut_off).choices[0].message.tool_calls is None
    parts = [part for chunk in chunks for part in chunk.delta.tool_calls or []]
    assert [(part.index, part.function.name) for part in parts] == [(0, "weather")] + [(0, None)] * (len(parts) - 1)
    sent = "".join(part.function.arguments for part in parts)
    assert len(sent) > 400
    assert whole.tool_calls[0].function.arguments.startswith(sent)
    assert ("".join(chunk.delta.content or "" for chunk in chunks), chunks[-1].finish_reason) == ("", "stop")
    assert LONG[:8] in prompt_after(
        server, {"tool_calls": [{"function": {"name": "weather", "arguments": sent}}]}
    ).replace("\\", "")

    native = server.generate(
        chat={"messages": [USER], "tools": [{"name": "weather", "parameters_json": json.dumps(SCHEMA)}]},
        forced_token_ids=server.tokenize(text),
        sampling={"logit_bias": {END: 100}},
    )
    (call,) = (call for response in native.responses for call in response.tool_calls)
    for field in ("id", "name", "arguments_json"):
        parts = [getattr(part, field) for response in native.responses for part in response.tool_call_parts]
        assert "".join(parts) == getattr(call, field) != ""


@pytest.mark.parametrize(
    ("text", "options", "content", "calls"),
    [
        (HERMES, {"tool_choice": "none"}, HERMES, []),
        (HERMES, {"tools": []}, HERMES, []),
        (HERMES, {"parallel_tool_calls": False}, None, CALLS[:1]),
        ('<tool_call>\n{"name": now}\n</tool_call>', {}, '<tool_call>\n{"name": now}\n</tool_call>', []),
    ],
    ids=["none", "no tools", "single", "malformed"],
)
def test_what_is_not_a_call(server, client, text, options, content, calls):
    (choice,) = client.chat.completions.create(
        **saying(server, text) | {"tools": TOOLS} | options, messages=[USER]
    ).choices
    assert (choice.message.content, calls_of(choice.message)) == (content, calls)
    assert choice.finish_reason == ("tool_calls" if calls else "stop")


def test_a_call_in_reasoning_that_was_cut_short_is_not_made(server, client):
    text = f"<think>\nPerhaps\n{HERMES}"
    fields = saying(server, text) | {"messages": [USER], "tools": TOOLS, "max_tokens": len(server.tokenize(text))}
    (choice,) = client.chat.completions.create(**fields).choices
    assert (choice.message.reasoning, calls_of(choice.message)) == (f"Perhaps\n{HERMES}", [])


@pytest.mark.parametrize("template", LONG_CALLS)
def test_history_keeps_numbers_as_written_and_may_have_parallel_calls(server_with, template):
    server = server_with(template)
    numbers = ["25000000000000000001", "0.12345678901234567890", "1.10", "1E3"]
    arguments = f'{{"a": {numbers[0]}, "b": [{", ".join(numbers[1:])}]}}'
    calls = [{"function": {"name": "weather", "arguments": "ARGUMENTS"}}, {"function": {"name": "now"}}]
    body = json.dumps({"messages": [USER, {"role": "assistant", "tool_calls": calls}]})
    prompts = [prompt_of(server, body.replace('"ARGUMENTS"', form)) for form in (arguments, json.dumps(arguments))]
    native = [{"name": "weather", "arguments_json": arguments}, {"name": "now"}]
    ids = server.call("Tokenize", chat={"messages": [USER, {"role": "assistant", "tool_calls": native}]}).token_ids
    prompts.append(server.call("Detokenize", token_ids=ids).text)
    assert all(word in prompt for prompt in prompts for word in [*numbers, "now"]), prompts


def test_history_may_have_thinking_parts_and_half_an_emoji(server):
    parts = [{"type": "thinking", "thinking": "Ask."}, {"type": "text", "text": "Cut \ud83e"}]
    assert "<think>\nAsk.\n</think>\n\nCut \ufffd" in prompt_after(server, {"content": parts})


@pytest.mark.parametrize(("template", "opening"), [("qwen3", "<think>"), ("qwen3_thinking_2507", "")])
@pytest.mark.parametrize("extra", [{}, {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}])
def test_a_thinking_budget_closes_the_reasoning(server_with, template, opening, extra):
    server = server_with(template)
    bias = {server.tokenize("a")[0]: 100, server.tokenize("<")[0]: 50}  # which could begin to spell the closing tag
    fields = saying(server, opening, thinking_token_budget=5) | {"logit_bias": bias}
    with client_of(server) as client:
        message = client.chat.completions.create(**fields, **extra, messages=[USER], max_tokens=20).choices[0].message
    assert message.reasoning == "a" * 5
    assert set(message.content) == {"a"}


def test_a_top_p_of_0_is_greedy(client):
    texts = [
        client.completions.create(model="toy", prompt="a", **options).choices[0].text
        for options in ({"temperature": 0}, {"temperature": 2, "top_p": 0})
    ]
    assert texts[0] == texts[1]


@pytest.mark.parametrize("off", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}])
def test_thinking_can_be_turned_off(server, client, off):
    on, without = (
        client.chat.completions.create(**saying(server, "Yes", **extra), messages=[USER]) for extra in ({}, off)
    )
    assert without.usage.prompt_tokens - on.usage.prompt_tokens == len(server.tokenize("<think>\n\n</think>\n\n"))
    assert without.choices[0].message.content == "Yes"


@pytest.mark.parametrize("policy", ["small", "dense"])
def test_each_turn_prefills_only_what_is_new_and_never_reuses_sparse_kv(server, client, policy):
    messages, usages = [USER], []
    for turn in range(10):
        fields = saying(server, HERMES, sfi_policy=policy, cache_salt=policy)
        reply = client.chat.completions.create(**fields, messages=messages, tools=TOOLS)
        usages.append(reply.usage)
        messages.append(reply.choices[0].message)
        for call in reply.choices[0].message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Result {turn}"})

    for before, after in itertools.pairwise(usages):
        cached = after.prompt_tokens_details.cached_tokens
        assert cached >= before.prompt_tokens - 2 * 16
        if policy == "small":  # its first decode step is fast
            assert before.sfi["fast_steps"] > 2 * 16
            assert cached <= before.prompt_tokens
        else:  # the control: the same pages are reused when they are exact
            assert cached > before.prompt_tokens + 2 * 16
