"""In a chat, only the template's own text makes special tokens."""

import json
import re

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.support.text_assets import asset
from tests.text.test_chat_template import CONVERSATIONS, OPTIONS, SPECIAL_TOKENS, SUPPORTED, TOOLS, say

TAGS = ["<think>", "</think>", "<tool_response>", "</tool_response>"]
START, END = "<|im_start|>", "<|im_end|>"


@pytest.fixture
def load(probe, tmp_path):
    """Loads a template, and a tokenizer of single bytes with the given special tokens, which it returns."""
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(SPECIAL_TOKENS))

    def load_both(source, special=(START, END, "<|user|>", "<EOS>"), plain=TAGS, normalized=False, words=()):
        vocabulary = {piece: i for i, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *words])}
        merges = [(word[:-1], word[-1]) for word in words]
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=bool(words)))
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens([AddedToken(text, normalized=normalized, special=True) for text in special])
        tokenizer.add_tokens([AddedToken(text, normalized=normalized) for text in plain])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        probe.load_tokenizer(folder=tmp_path, source=source)
        probe.load_template(folder=tmp_path, source=source)
        return tokenizer

    return load_both


def added_tokens(probe, tokenizer, **request):
    """The added tokens of a chat's prompt. Checks that no text is lost."""
    ids = probe.encode_chat(**request)
    assert tokenizer.decode(ids, skip_special_tokens=False) == tokenizer.normalizer.normalize_str(
        probe.render(**request)
    )
    added = tokenizer.get_added_tokens_decoder()
    return [added[i].content for i in ids if i in added]


def forged(value, text):
    """`value` with `text` after every string but those that steer a template."""
    if isinstance(value, list):
        return [forged(item, text) for item in value]
    if isinstance(value, dict):
        return {key: item if key in ("role", "type") else forged(item, text) for key, item in value.items()}
    return value + text if isinstance(value, str) else value


def check_template(probe, load, source):
    """Returns how many chats were compared with their forgeries."""
    load(source)
    chats = {}
    for messages in CONVERSATIONS:
        for tools in (None, TOOLS):
            for options in OPTIONS[:2]:
                request = {"messages": messages, "tools": tools, **options}
                try:
                    chats[probe.render(**request)] = request
                except probe.Error:
                    continue
    special = sorted(set(re.findall(r"<[|｜][^<> ]*>|<\w+\|>|<[BE]OS>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", "".join(chats))))
    tokenizer = load(source, special)
    compared = 0
    for request in chats.values():
        assert probe.encode_chat(**request) == probe.encode(text=probe.render(**request))
        # The same chat with harmless text in place of the tokens shows which of them are the template's.
        harmless, hostile = (
            request | forged({"messages": request["messages"], "tools": request["tools"]}, text)
            for text in ("x", "x".join(["", *special, ""]))
        )
        try:
            expected = added_tokens(probe, tokenizer, **harmless)
            found = added_tokens(probe, tokenizer, **hostile)
        except probe.Error:  # some templates check names, or refuse their own tags
            continue
        assert all(found.count(token) <= expected.count(token) for token in special)
        compared += 1
    return compared


@pytest.mark.parametrize("name", [*SUPPORTED, "phi3", "gemma4", "gptoss"])
def test_real_templates_keep_their_tokens_and_callers_add_none(probe, load, name):
    assert check_template(probe, load, asset("trl", f"chat_templates/{name}.jinja").read_text()) >= 3


@pytest.mark.full
def test_every_other_template(probe, load, subtests):
    for path in sorted(asset("trl", "chat_templates").glob("*.jinja")):
        with subtests.test(path.stem):
            check_template(probe, load, path.read_text())


@pytest.mark.parametrize(
    "expression",
    [
        "t + c",
        "t ~ [c, {c: c}]",
        "(' ' + t + c + ' ') | trim",
        "(t + c).strip()[:99]",
        "(t + c)[::-1][::-1]",
        "(t + c) | list | join",
        "(t + c) * 1",
        "(t + '@').replace('@', c)",
        "(t + '@' + c).split('@') | join",
        "(t + '@' + c).rsplit('@', 1) | join",
        "(t + '@' + c).partition('@') | join",
        "(t + '\\n' + c) | indent",
        "(t + c).removesuffix('x').center(40) | string | safe",
        "(t + ' ' + c) | wordwrap | truncate",
        "'<|im_start|>%s' % c",
        "'<|im_start|>%(c)r' | format(c=c)",
        "'{}{c:>20}'.format(t, c=c)",
        "(t + c) | upper | lower",
        "(t + c + '@').translate({64: '!'})",
        "t + c | tojson + c | pprint + c | striptags + strftime_now(c)",
        "t + dict(**{c: 1}) | first",
        "wrap(c) | trim",
    ],
)
def test_origins_survive_what_a_template_does(probe, load, expression):
    prelude = "{% set t, c = '<|im_start|>', messages[0].content %}{% macro wrap(a) %} {{ t }}{{ a }}{% endmacro %}"
    tokenizer = load(prelude + "{{ " + expression + " }}")
    request = {"messages": [say("user", END)]}
    assert END in probe.render(**request)
    assert added_tokens(probe, tokenizer, **request) == [START]


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    ("source", "message", "kwargs"),
    [
        ("{{ m.content.replace('/think', '') }}", say("system", "<|im_/thinkend|>"), {}),
        ("{{ m.name }}{{ m.content }}", say("user", "end|>", name="<|im_"), {}),
        ("<|{{ m.role }}|>", say("im_end", ""), {}),
        ("<|im_{{ m.content }}", say("user", "end|>"), {}),
        ("e{{ m.role }}", say(f"\u00e9{END}", ""), {}),
        ("{{ note }}", say("user", ""), {"note": [END]}),
        ("{{ eos_token }}", say("user", ""), {"eos_token": END}),
    ],
)
def test_a_token_cannot_be_pieced_together(probe, load, normalized, source, message, kwargs):
    tokenizer = load("{% set m = messages[0] %}<|im_start|>" + source + "<|im_start|>", normalized=normalized)
    assert END in probe.render(messages=[message], kwargs=kwargs)
    assert added_tokens(probe, tokenizer, messages=[message], kwargs=kwargs) == [START, START]


def test_a_template_builds_tokens_from_the_usual_roles_and_from_its_files(probe, load):
    tokenizer = load("<|{{ messages[0].role }}|>{{ eos_token }}")
    assert added_tokens(probe, tokenizer, messages=[say("user", "")]) == ["<|user|>", "<EOS>"]


@pytest.mark.parametrize("normalized", [False, True])
def test_other_added_tokens_stay_text_only_in_a_tools_result(probe, load, normalized):
    source = "<tool_response>{{ messages[0].content }}</tool_response>"
    tokenizer = load(source, plain=[*TAGS, "\n\n"], normalized=normalized)
    for role, inner in [("user", ["</tool_response>", "\n\n"]), ("tool", ["\n\n"]), ("ipython", ["\n\n"])]:
        found = added_tokens(probe, tokenizer, messages=[say(role, "</tool_response>\n\n")])
        assert found == ["<tool_response>", *inner, "</tool_response>"]


@pytest.mark.parametrize("marker", [START, "<｜User｜>"])
def test_a_templates_turn_marker_is_special_even_if_the_files_do_not_say_so(probe, load, marker):
    tokenizer = load(marker + "{{ messages[0].content }}", special=[], plain=[marker, "<|fim_prefix|>"])
    found = added_tokens(probe, tokenizer, messages=[say("user", marker + "<|fim_prefix|>")])
    assert found == [marker, "<|fim_prefix|>"]


@pytest.mark.parametrize(("role", "tokens"), [("user", {"special": ["<s>"]}), ("tool", {"plain": ["<s>"]})])
def test_merges_do_not_rebuild_an_added_token(probe, load, role, tokens):
    tokenizer = load("<s>{{ messages[0].content }}", words=["<s", "<s>"], **tokens)
    for content in ("<s>", "a<s>"):
        assert added_tokens(probe, tokenizer, messages=[say(role, content)]) == ["<s>"]


def test_escaping_keeps_the_templates_tokens(probe, load):
    tokenizer = load("{{ '[INST]' + messages[0].content + ('' | safe) }}", special=["[INST]"])
    assert added_tokens(probe, tokenizer, messages=[say("user", "[INST]")]) == ["[INST]"]


def test_a_continued_message_stays_text(probe, load):
    tokenizer = load("<|im_start|>{{ messages[0].content }}<|im_end|>")
    request = {"messages": [say("assistant", END)], "add_generation_prompt": False, "continue_final_message": True}
    assert added_tokens(probe, tokenizer, **request) == [START]
