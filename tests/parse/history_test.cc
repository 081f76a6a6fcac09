#include "server/parse/history.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <string>

namespace sfi {
namespace {

using Json = nlohmann::ordered_json;

std::string MendedArguments(const std::string& arguments) {
  Json messages = Json::parse(R"([{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}])");
  const Json::json_pointer path("/0/tool_calls/0/function/arguments");
  messages[path] = arguments;
  return MendHistory(messages).value_or(messages)[path];
}

TEST(History, ArgumentsThatWereCutAnywhereBecomeAnObject) {
  const std::string whole = R"({"s": "a\"\ud83e\udd14", "list": [-1.50e3, true, {"k": null}], "o": {}})";
  for (size_t size = 1; size <= whole.size(); ++size) {
    const std::string mended = MendedArguments(whole.substr(0, size));
    EXPECT_TRUE(Json::accept(mended) && mended.starts_with(size > 7 ? R"({"s": ")" : "{")) << mended;
  }
  EXPECT_EQ(MendedArguments(whole), whole);
  EXPECT_EQ(MendedArguments(R"({"n": 1.50, "s": "ab)"), R"({"n": 1.50, "s": "ab"})");
}

TEST(History, OtherArgumentsAreKeptInsideAnObject) {
  EXPECT_EQ(MendedArguments(R"("{\"a\": 1}")"), R"({"a": 1})");
  EXPECT_EQ(MendedArguments("{'a': None}"), R"({"a": null})");
  for (const char* text : {"ls -l", "[1]", "{}{}"}) {
    EXPECT_EQ(Json::parse(MendedArguments(text)), (Json{{"raw_arguments", text}}));
  }
}

TEST(History, PartsOfOtherProtocolsAreRead) {
  const Json messages = Json::parse(R"([{"role": "assistant", "content": [{"type": "thinking", "thinking": "a"},
    {"type": "redacted_thinking", "data": "x"}, {"type": "thinking", "thinking": [{"type": "text", "text": "b"}]},
    {"type": "output_text", "text": "c"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
    {"role": "tool", "content": {"ok": true}}])");
  EXPECT_EQ(MendHistory(messages).value(), Json::parse(R"([{"role": "assistant",
    "content": [{"type": "text", "text": "c"}], "reasoning": "a\nb",
    "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": {}}}]},
    {"role": "tool", "content": "{\"ok\":true}"}])"));
}

TEST(History, CallsAndResultsInAnyFormKeepTheirDigits) {
  const std::string body = R"({"messages": [
    {"role": "assistant", "reasoning": [{"text": "a"}], "content": [{"type": "text", "text": null},
      {"type": "tool-call", "toolCallId": "1", "toolName": "f", "args": {"n": 1.10}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": {"n": 1e2}}, "Go on."]},
    {"role": "tool", "content": [{"id": 25000000000000000001}]}]})";
  Json messages = Json::parse(body)["messages"];
  RestoreArgumentsText(body, messages);
  EXPECT_EQ(MendHistory(messages).value(), Json::parse(R"([{"role": "assistant", "reasoning": "a", "content": [],
    "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"n\":1.10}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "{\"n\":1e2}"}, {"role": "user", "content": ["Go on."]},
    {"role": "tool", "content": "[{\"id\":25000000000000000001}]"}])"));
}

}  // namespace
}  // namespace sfi
