// Loading, messages, errors and limits. The language itself is compared with Jinja in test_jinja.py.
#include "server/text/chat_template.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "base/status_macros.h"
#include "server/text/utf8.h"
#include "tests/text/text_testing.h"

namespace sfi {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kHello = R"([{"role": "user", "content": "hi "}])";

absl::StatusOr<std::string> Render(const std::string& source, const std::string& messages = kHello,
                                   const ChatRenderOptions& options = {}) {
  SFI_ASSIGN_OR_RETURN(const ChatTemplate chat, ChatTemplate::FromSource(source));
  SFI_ASSIGN_OR_RETURN(const TracedText prompt, chat.Render(Json::parse(messages), options));
  return prompt.text();
}

std::string RenderFolder(const TemporaryFolder& folder, const char* source = "", const char* tools = "[]") {
  const Json tools_json = Json::parse(tools);
  const std::optional<ChatTemplate> chat = ChatTemplate::Load(folder.path(), source).value();
  return chat ? chat->Render(Json::parse(kHello), {.tools = &tools_json}).value().text() : "no template";
}

absl::StatusOr<std::string> Normalized(const std::string& message) {
  return Render("{{ messages[0] | tojson }}", "[" + message + "]");
}

std::string Repeat(const std::string& text, int times) {
  std::string repeated;
  for (int i = 0; i < times; ++i) repeated += text;
  return repeated;
}

TEST(ChatTemplate, PrefersTheGivenSourceThenTheFileThenTheConfig) {
  const TemporaryFolder folder;
  EXPECT_EQ(RenderFolder(folder), "no template");
  folder.Write("special_tokens_map.json", R"({"bos_token": "old", "unk_token": "?"})");
  folder.Write("tokenizer_config.json", R"({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": null,
      "add_bos_token": true, "chat_template": "{{ bos_token ~ eos_token ~ unk_token ~ pad_token }}"})");
  EXPECT_EQ(RenderFolder(folder), "<s></s>?");
  folder.Write("chat_template.jinja", "\xEF\xBB\xBF{{ bos_token }}\r\nfile\r\n");
  EXPECT_EQ(RenderFolder(folder), "<s>\nfile");
  EXPECT_EQ(RenderFolder(folder, "given{{ eos_token }}"), "given</s>");
}

TEST(ChatTemplate, ChoosesAmongNamedTemplates) {
  const TemporaryFolder folder;
  folder.Write("tokenizer_config.json", R"({"chat_template": [{"name": "rag", "template": "{% unknown %}"},
      {"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]})");
  EXPECT_EQ(RenderFolder(folder), "plain");
  EXPECT_EQ(RenderFolder(folder, "", "[{}]"), "tools");
}

TEST(ChatTemplate, NamesABadConfig) {
  const TemporaryFolder folder;
  for (const char* config : {"{", "[]", R"({"chat_template": 1})", R"({"chat_template": [1]})"}) {
    folder.Write("tokenizer_config.json", config);
    EXPECT_TRUE(FailsWith(ChatTemplate::Load(folder.path()), "tokenizer_config.json")) << config;
  }
}

TEST(ChatTemplate, AnUnknownNameFailsOnlyWhenItIsReached) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{% include 'x' %}", "the tag 'include' is not supported"},
      {"{{ '1' | from_json }}", "the filter 'from_json' is not supported"},
      {"{{ messages | map('from_json') }}", "the filter 'from_json' is not supported"},
      {"{{ 1 is prime }}", "the test 'prime' is not supported"},
      {"{{ 1 is not near 2 }}", "the test 'near' is not supported"},
      {"{{ messages | selectattr('b', 'prime') }}", "the test 'prime' is not supported"},
      {"{{ messages.append(1) }}", "'append' is undefined"},
      {"{{ now() }}", "'now' is undefined"},
      {"{{ 1 | int(radix=2) }}", "'int' with the argument 'radix'"},
      {"{{ 'a'.strip('b', 1) }}", "'strip' with 2 arguments"},
  };
  for (const auto& [source, reason] : cases) {
    EXPECT_EQ(Render("{% if false %}" + source + "{% endif %}ok"), absl::StatusOr<std::string>("ok")) << source;
    EXPECT_TRUE(FailsWith(Render("{% if true %}\n" + source + "{% endif %}"), "line 2: " + reason));
  }
}

TEST(ChatTemplate, RefusesBadSyntaxAtLoad) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{% do a %}", "the tag 'do' is not supported"},
      {"{% raw %}", "'raw' is not closed"},
      {"{% break %}", "'break' is outside a loop"},
      {"{% endfor %}", "the tag 'endfor' is out of place"},
      {"{% if a %}", "expected {% endif %}"},
      {"{{ a b }}", "expected the end of the tag, not 'b'"},
      {"{{ 'a }}", "a string is not closed"},
      {"{{ '\\ud800' }}", "an escape in a string"},
      {"{# a", "a tag is not closed"},
  };
  for (const auto& [source, reason] : cases) {
    EXPECT_TRUE(FailsWith(ChatTemplate::FromSource("{% if false %}\n" + source + "{% endif %}"), "line 2: " + reason));
  }
}

TEST(ChatTemplate, ReportsWhatTheTemplateRaises) {
  EXPECT_EQ(Render("{{ raise_exception('No.') }}").status(), absl::InvalidArgumentError("chat template: No."));
  EXPECT_TRUE(FailsWith(Render("\n{{ messages[0].tool.name }}"), "line 2: 'tool' is undefined"));
  EXPECT_TRUE(FailsWith(Render("{{ 2 ** 64 }}"), "too large"));
}

TEST(ChatTemplate, StopsAtItsLimits) {
  const auto grow = [](const std::string& first, const std::string& next) {
    return "{% set n = namespace(v=" + first + ") %}{% for i in range(999) %}{% set n.v = " + next + " %}{% endfor %}";
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{{ " + Repeat("(", 10000) + " }}", "levels of nesting"},
      {"{{ " + Repeat("not ", 10000) + " }}", "levels of nesting"},
      {"{{ " + Repeat("-", 10000) + " }}", "levels of nesting"},
      {"{{ 1" + Repeat(" + 1", 10000) + " }}", "levels of nesting"},
      {Repeat("{% if a %}", 10000), "levels of nesting"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "levels of nesting"},
      {grow("1", "[n.v]"), "levels of nesting"},
      {grow("1", "[n.v, n.v]"), "bytes in a value"},
      {grow("'a'", "n.v ~ n.v"), "bytes in a string"},
      {"{{ 'a' * 10 ** 12 }}", "bytes in a string"},
      {"{{ 'a'.center(10 ** 12) }}", "bytes in a string"},
      {"{{ 'a'.zfill(10 ** 12) }}", "bytes in a string"},
      {"{{ '%999999999999d' % 1 }}", "bytes in a string"},
      {"{{ '{:.{}f}'.format(1, 10 ** 12) }}", "bytes in a string"},
      {"{{ [1] | batch(10 ** 12, 0) }}", "template steps"},
      {"{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", "levels of nesting"},
      {"{{ range(10 ** 12) }}", "items in a range"},
      {"{% set a = 'a' * 10 ** 6 %}{% for i in range(999) %}{{ a }}{% endfor %}", "bytes of output"},
      {"{% set r = range(9999) %}{% for i in r %}{% for j in r %}" + Repeat("{{ '' }}", 20) +
           "{% endfor %}{% endfor %}",
       "template steps"},
  };
  for (const auto& [source, limit] : cases) {
    const absl::StatusOr<std::string> result = Render(source);
    EXPECT_TRUE(FailsWith(result, limit)) << source.substr(0, 80);
    EXPECT_TRUE(absl::IsResourceExhausted(result.status()));
  }
  const std::string deep = Repeat("[", 1000) + Repeat("]", 1000);
  EXPECT_TRUE(FailsWith(Render("", deep), "messages: over the limit"));
  EXPECT_TRUE(FailsWith(Normalized(R"({"role": "a", "tool_calls": [{"name": "f", "arguments": ")" + deep + "\"}]}"),
                        "arguments: over the limit"));
}

TEST(ChatTemplate, DamagedTemplatesGiveTextOrAStatus) {
  const std::string source =
      "{%- macro m(a, b=[1, {'é': 2.5}]) %}{{ a.content[::-1] | trim ~ b | tojson(indent=1) }}{% endmacro %}{# c #}"
      "{% for x in messages if x.role is string %}{{ m(x) + '\\u4e2d'.split('a')[-1] * (7 // 2) }}{% endfor %}";
  std::mt19937 random(1);
  int rendered = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string damaged = source;
    damaged.replace(random() % source.size(), random() % 4, source.substr(random() % source.size(), random() % 4));
    const absl::StatusOr<std::string> result = Render(damaged);
    ASSERT_TRUE(IsValidUtf8(result.ok() ? *result : std::string{result.status().message()})) << damaged;
    rendered += result.ok() ? 1 : 0;
  }
  EXPECT_GT(rendered, 300);
}

// It names the call of the server's sample, so that it does not count as a template that ignores calls.
constexpr const char* kShowTurn =
    "[{{ m.role }}:{{ m.content }}{{ m.tool_call_id }}"
    "{% for c in m.tool_calls %}{{ c.id if c.id != 'call00001' else c.function.name }}{% endfor %}]";

TEST(ChatMessages, TakeEveryShapeThatTheTemplateNeedsAndNoOther) {
  const auto shown = [](const std::string& refused) {
    return Render(
               "{% for m in messages %}{% if " + refused + " %}{{ raise_exception('No') }}{% endif %}" + kShowTurn +
                   "{% endfor %}",
               R"([{"role": "assistant", "content": "a", "tool_calls": [{"id": "1", "name": "f"}, {"id": "2", "name": "f"}]},
                      {"role": "tool", "tool_call_id": "2"}, {"role": "tool", "tool_call_id": "1"},
                      {"role": "system", "content": "s"}])",
               {.tool_format = ToolFormat::kHermes})
        .value_or("refused");
  };
  const std::string parallel = "m.tool_calls | length > 1";
  const std::string words = "m.tool_calls and m.content";
  const std::string after_result = "m.role == 'system' and not loop.first and loop.previtem.role == 'tool'";
  EXPECT_EQ(shown("false"), "[assistant:a12][tool:2][tool:1][system:s]");
  EXPECT_EQ(shown(parallel), "[assistant:a1][tool:1][assistant:2][tool:2][system:s]");
  EXPECT_EQ(shown(words), "[assistant:12][tool:2][tool:1][system:s]");
  EXPECT_EQ(shown(after_result), "[assistant:a12][tool:2][tool:s1]");
  EXPECT_EQ(shown(parallel + " or " + words + " or " + after_result), "[assistant:1][tool:1][assistant:2][tool:s2]");
  EXPECT_EQ(shown("m.tool_calls"), "refused");
}

TEST(ChatMessages, KeepSystemMessagesThatTheTemplateWouldDrop) {
  const std::string source = std::string("{% for m in messages %}{% if m.role != 'system' or loop.first %}") +
                             kShowTurn + "{% endif %}{% endfor %}";
  EXPECT_EQ(Render(source, R"([{"role": "system", "content": "a"}, {"role": "developer", "content": "b"},
      {"role": "user", "content": "c"}, {"role": "user", "content": "d"}, {"role": "system", "content": "e"},
      {"role": "user", "content": "f"}, {"role": "assistant"}, {"role": "system", "content": "g"}])")
                .value(),
            "[system:a\n\nb][user:c][user:d\n\ne\n\nf][assistant:][user:g]");
}

TEST(ChatMessages, TakeTheFormThatTemplatesExpect) {
  EXPECT_EQ(Normalized(R"({"content": null, "role": "developer", "name": null, "tool_calls": []})").value(),
            R"({"content": "", "role": "system"})");
  EXPECT_EQ(Normalized(R"({"role": "a", "reasoning_content": "r"})").value(),
            R"({"role": "a", "reasoning_content": "r", "content": "", "reasoning": "r"})");
  EXPECT_EQ(Render("{{ messages[0].role == 'developer' }}", R"([{"role": "developer"}])").value(), "True");
  EXPECT_EQ(Render("{{ messages[0].tool_calls | map(attribute='function.arguments') | list }}",
                   R"([{"role": "a", "tool_calls": [{"function": {"name": "f", "arguments": "{\"z\": 1, \"a\": null}"}},
                       {"function": {"name": "f", "arguments": ""}}, {"function": {"name": "f"}}]}])")
                .value(),
            "[{'z': 1, 'a': None}, {}, {}]");
}

TEST(ChatMessages, PastCallsGoIntoTheContentIfTheTemplateIgnoresThem) {
  const std::string chat = R"([{"role": "assistant", "content": "Wait.", "tool_calls": [
      {"function": {"name": "f", "arguments": "{\"a\": \"中\\n\", \"b\": [true]}"}}, {"name": "g"}]},
      {"role": "assistant", "tool_calls": [{"function": {"name": "g"}}]}])";
  // The word in the comment would mislead a search of the source.
  const std::string ignoring = "{# tool_calls #}{% for m in messages %}[{{ m.content }}]{% endfor %}";
  EXPECT_EQ(Render(ignoring, chat, {.tool_format = ToolFormat::kHermes}).value(),
            "[Wait.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"中\\n\", \"b\": [true]}}\n</tool_call>\n"
            "<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>]"
            "[<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>]");
  EXPECT_EQ(
      Render(ignoring, chat, {.tool_format = ToolFormat::kQwenXml}).value(),
      "[Wait.\n<tool_call>\n<function=f>\n<parameter=a>\n中\n\n</parameter>\n<parameter=b>\n[true]\n</parameter>\n"
      "</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>]"
      "[<tool_call>\n<function=g>\n</function>\n</tool_call>]");
  EXPECT_EQ(Render(ignoring, chat, {.tool_format = ToolFormat::kLlama3}).value(),
            "[Wait.\n{\"name\": \"f\", \"parameters\": {\"a\": \"中\\n\", \"b\": [true]}}; "
            "{\"name\": \"g\", \"parameters\": {}}][{\"name\": \"g\", \"parameters\": {}}]");
  EXPECT_EQ(Render(ignoring, chat, {.tool_format = ToolFormat::kMistral}).value(),
            R"([Wait.[TOOL_CALLS][{"name": "f", "arguments": {"a": "中\n", "b": [true]}}, )"
            R"({"name": "g", "arguments": {}}]][[TOOL_CALLS][{"name": "g", "arguments": {}}]])");
  EXPECT_EQ(Render(ignoring, chat, {.tool_format = ToolFormat::kGlm}).value(),
            "[Wait.<tool_call>f<arg_key>a</arg_key><arg_value>中\n</arg_value><arg_key>b</arg_key><arg_value>[true]"
            "</arg_value></tool_call><tool_call>g</tool_call>][<tool_call>g</tool_call>]");

  const std::string showing = "{{ messages }}";
  EXPECT_EQ(Render(showing, chat, {.tool_format = ToolFormat::kHermes}), Render(showing, chat));
}

TEST(ChatMessages, ErrorsNameTheField) {
  EXPECT_TRUE(FailsWith(Render("", "{}"), "messages must be an array"));
  EXPECT_TRUE(FailsWith(Render("", "[]"), "messages must not be empty"));
  EXPECT_TRUE(FailsWith(Normalized("1"), "messages[0] must be an object"));
  EXPECT_TRUE(FailsWith(Normalized("{}"), "messages[0].role"));
  EXPECT_TRUE(FailsWith(Normalized(R"({"role": "a", "content": 1})"), "messages[0].content"));
  EXPECT_TRUE(FailsWith(Normalized(R"({"role": "a", "content": [{"type": "image_url"}]})"), "content[0].type"));
  EXPECT_TRUE(FailsWith(Normalized(R"({"role": "a", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]})"),
                        "messages[0].tool_calls[0].function.arguments: not valid JSON"));

  EXPECT_TRUE(FailsWith(Normalized(R"({"role": "a", "tool_calls": [{"name": "f", "arguments": "{}\u0000 lost"}]})"),
                        "arguments: not valid JSON at byte 3"));

  Json messages = Json::parse(kHello);
  messages[0]["content"] = "\xFF";
  EXPECT_TRUE(FailsWith(ChatTemplate::FromSource("")->Render(messages, {}), "messages: a string is not valid UTF-8"));
  const Json object = Json::parse(R"({"messages": []})");
  EXPECT_TRUE(FailsWith(Render("", kHello, {.tools = &object}), "tools must be an array"));
  EXPECT_TRUE(FailsWith(Render("", kHello, {.kwargs = &object}), "cannot set messages"));
}

TEST(ChatMessages, TheFinalOneCanBeContinued) {
  const ChatRenderOptions options{.add_generation_prompt = false, .continue_final_message = true};
  EXPECT_EQ(Render("<{{ messages[0].content }}>", kHello, options).value(), "<hi ");
  EXPECT_EQ(Render("<{{ messages[0].content | trim }}>", kHello, options).value(), "<hi");
  EXPECT_TRUE(FailsWith(Render("<>", kHello, options), "drops or changes"));
  EXPECT_TRUE(FailsWith(Render("{{ messages[0].content | upper }}", kHello, options), "drops or changes"));
  EXPECT_TRUE(FailsWith(Render("", kHello, {.continue_final_message = true}), "add_generation_prompt"));
}

}  // namespace
}  // namespace sfi
