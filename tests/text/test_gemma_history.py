"""How Gemma 4's templates, in each revision that differs, get calls and results."""

import pytest

from tests.support.text_assets import asset

USER = {"role": "user", "content": "Rain?"}
CALLS = [
    {"id": "a", "function": {"name": "weather", "arguments": '{"zip": "1", "at": {"hours": [1.50, true]}}'}},
    {"id": "b", "function": {"name": "now", "arguments": ""}},
]
TURN = {"role": "assistant", "reasoning": "Ask.", "content": "One moment.", "tool_calls": CALLS}
RESULTS = [{"role": "tool", "tool_call_id": key, "content": key.upper()} for key in "ba"]
THOUGHT = "<|channel>thought\nAsk.\n<channel|>"
WRITTEN = (
    '<|tool_call>call:weather{at:{hours:[1.50,true]},zip:<|"|>1<|"|>}<tool_call|><|tool_call>call:now{}<tool_call|>'
)
ANSWERED = "".join(
    f'<|tool_response>response:{name}{{value:<|"|>{text}<|"|>}}<tool_response|>'
    for name, text in [("weather", "A"), ("now", "B")]
)


@pytest.fixture
def render(probe, tmp_path):
    def render_with(name, *messages, **kwargs):
        source = name if "{" in name else asset("trl", f"chat_templates/{name}.jinja").read_text()
        assert probe.load_template(folder=tmp_path, source=source)
        return probe.render(messages=messages, kwargs=kwargs, detect_calls=True)

    return render_with


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("gemma4_v2", ""),
        ("gemma4_v3", THOUGHT),
        ("gemma4_v9", THOUGHT),
        ("gemma4_v5", THOUGHT + "One moment."),
        ("gemma4_v10", THOUGHT + "One moment."),
    ],
)
def test_the_models_turn_stays_open_after_its_results(render, name, before):
    assert render(name, USER, TURN, *RESULTS).endswith(f"<|turn>model\n{before}{WRITTEN}{ANSWERED}")


def test_results_without_ids_answer_the_calls_in_order(render):
    results = [{"role": "tool", "content": text} for text in "AB"]
    assert render("gemma4_v10", USER, TURN, *results).endswith(ANSWERED)


def test_earlier_reasoning_is_kept_if_that_is_asked_for(render):
    chat = [USER, TURN, *RESULTS, {"role": "assistant", "content": "Yes."}, USER]
    assert f"<|turn>model\nOne moment.{WRITTEN}{ANSWERED}Yes.<turn|>" in render("gemma4_v10", *chat)
    assert THOUGHT in render("gemma4_v10", *chat, preserve_thinking=True)


def test_nothing_is_dropped_or_given_an_unknown_role(render):
    text = render("gemma4_v10", USER, RESULTS[0], {"role": "developer", "content": "Be brief."})
    assert "<|turn>user\nB<turn|>\n<|turn>system\nBe brief.<turn|>" in text


def test_calls_are_written_for_a_template_that_ignores_them(render):
    source = "{# <|tool_call> #}{% for m in messages %}{{ m.content }}|{% endfor %}"
    assert render(source, USER, TURN, *RESULTS) == f"Rain?|One moment.{WRITTEN}|B|A|"


def test_an_agents_long_history_is_within_the_limits(render):
    """The template looks through all later messages for each one."""
    turns = 1000
    text = render("gemma4_v10", USER, *[TURN | {"tool_calls": CALLS[1:]}, RESULTS[0]] * turns)
    assert text.count("response:now") == turns
