#include <gtest/gtest.h>

#include <string>

#include "tests/parse/reply_checks.h"

namespace sfi {
namespace {

ReplyRules Harmony() { return Rules(ToolFormat::kHarmony); }
std::string InChannel(const std::string& header, const std::string& body) {
  return "<|channel|>" + header + "<|message|>" + body;
}
std::string Then(const std::string& header, const std::string& body) {
  return "<|end|><|start|>assistant" + InChannel(header, body);
}

TEST(Harmony, ChannelsDecideWhatIsReasoning) {
  Expect(Harmony(), InChannel("final", " Hi\n"), {"", " Hi\n"});
  Expect(Harmony(), InChannel("analysis", "中 < 1") + Then("final", "Hi"), {"中 < 1", "Hi"});
  Expect(Harmony(), InChannel("analysis", "") + Then("final <|constrain|>JSON", "{}"), {"", "{}"});
  Expect(Harmony(), InChannel("analysis", "a") + Then("commentary", "b") + Then("analysis", "c") + Then("final", "d"),
         {"a\n\nc", "b\n\nd"});
}

TEST(Harmony, TheRecipientMayBeAnywhereInTheHeader) {
  for (const std::string header :
       {"<|channel|>commentary to=functions.f", "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json", "<|channel|>analysis to=functions.f code",
        " to=functions.f<|channel|>commentary json", " to=functions.f<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.f<|channel|>commentary", "<|channel|>commentary to=f"}) {
    const std::string call = header + R"(<|message|>{"i": 1.10})";
    Expect(Harmony(), call, {"", "", {{"f", R"({"i":1.10})"}}});
    Expect(Harmony(), InChannel("analysis", "a") + Then("commentary", "b") + "<|end|><|start|>assistant" + call,
           {"a", "b", {{"f", R"({"i":1.10})"}}});
  }
}

TEST(Harmony, AMessageToABuiltInToolGoesByItsChannel) {
  Expect(Harmony(), InChannel("analysis to=python code", "1") + Then("commentary to=browser.open", "{}"), {"1", "{}"});
}

TEST(Harmony, ACallIsContentIfNoneMayBeMade) {
  Expect({.harmony = HarmonyStart::kInHeader}, InChannel("analysis to=functions.f", "{}"), {"", "{}"});
}

TEST(Harmony, SlipsInACallOfAnOfferedToolAreRepaired) {
  Expect(Harmony(), InChannel("commentary to=functions.f", "{'b': True,}}\n"), {"", "", {{"f", R"({"b":true})"}}});
  Expect(Harmony(), InChannel("commentary to=functions.now", ""), {"", "", {{"now", "{}"}}});
  Expect(Harmony(), InChannel("commentary to=functions.other", "{}"), {"", "", {{"other", "{}"}}});
  Expect(Harmony(), InChannel("commentary to=functions.other", "{'b': 1}"), {"", "{'b': 1}"});
}

TEST(Harmony, AMalformedCallIsContentWithoutItsHeader) {
  for (const std::string body : {R"({"i": )", "[1]", "words", R"({"i": 1} words)"}) {
    Expect(Harmony(), InChannel("commentary to=functions.f", body), {"", body});
  }
}

TEST(Harmony, ABodyMayQuoteTags) {
  Expect(Harmony(), InChannel("final", "<|end|> or <|message|> <|en"), {"", "<|end|> or <|message|> <|en"});
  const std::string arguments = R"({"s":")" + Then("final", "x") + "\"}";
  Expect(Harmony(), InChannel("commentary to=functions.f", arguments), {"", "", {{"f", arguments}}});
}

TEST(Harmony, MissingTagsDoNoHarm) {
  for (const std::string between : {"", "<|end|>", "<|start|>assistant", "<|return|><|start|>assistant"}) {
    Expect(Harmony(), InChannel("analysis", "a") + between + InChannel("final", "b<|end|>"), {"a", "b"});
  }
  Expect(Harmony(), "Plain words", {"", "Plain words"});
  Expect(Harmony(), "<|channel|>final Hi", {"", "Hi"});
  Expect(Harmony(), "<|channel|>final " + Long(), {"", Long()});
}

TEST(Harmony, AReplyThatIsCutOffShowsNoHeader) {
  std::string text = InChannel("analysis", "a");
  for (const char* token : {"<|end|>", "<|start|>", "assistant", "<|channel|>", "comment", "ary", " to", "=functions",
                            ".now", " ", "<|constrain|>", "json", "<|message|>"}) {
    text += token;
    EXPECT_EQ(Join(Harmony(), {text}, /*stopped_by_itself=*/false), ReplyFields{"a"}) << text;
  }
}

TEST(Harmony, AContinuedAnswerHasNoHeader) { Expect({.harmony = HarmonyStart::kInAnswer}, " to=me", {"", " to=me"}); }

TEST(Harmony, ALongCallIsStreamed) {
  const std::string sent = R"({"s": ")" + Long();
  const std::string begun = InChannel("commentary to=functions.f", sent);
  EXPECT_EQ(Join(Harmony(), {begun}), (ReplyFields{"", "", {}, {{"f", sent}}}));
  Expect(Harmony(), begun + "\"}", {"", "", {{"f", sent + "\"}"}}});
}

TEST(Harmony, CallsAfterTheFirstCanBeDropped) {
  const std::string text = InChannel("commentary to=functions.f", "{}") + Then("commentary to=functions.now", "{}");
  ReplyRules rules = Harmony();
  Expect(rules, text, {"", "", {{"f", "{}"}, {"now", "{}"}}});
  rules.parallel_tool_calls = false;
  Expect(rules, text, {"", "", {{"f", "{}"}}});
}

}  // namespace
}  // namespace sfi
