#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "tests/parse/reply_checks.h"

namespace sfi {
namespace {

ReplyRules Gemma(ReasoningStart start = ReasoningStart::kAtTag) { return Rules(ToolFormat::kGemma, start); }

// A tilde stands for Gemma's quote.
std::string WithQuotes(const std::string& text) { return absl::StrReplaceAll(text, {{"~", "<|\"|>"}}); }

std::string GemmaCallOf(const std::string& body) { return "<|tool_call>call:" + WithQuotes(body) + "<tool_call|>"; }

TEST(Gemma, ReadsAThoughtWordsAndParallelCalls) {
  const std::string calls =
      GemmaCallOf("f{b:true,i:25000000000000000001,maybe:null,o:{k:[1.10,-1e+21,~7~,[],{}]},s:~~}") +
      GemmaCallOf("now{}") + GemmaCallOf("mcp:other-tool{k:~v~}");
  const ToolCall first = {
      "f", R"({"b":true,"i":25000000000000000001,"maybe":null,"o":{"k":[1.10,-1e+21,"7",[],{}]},"s":""})"};
  Expect(Gemma(), "<|channel>thought\nSo <c\n<channel|>I call <|t." + calls,
         {"So <c", "I call <|t.", {first, {"now", "{}"}, {"mcp:other-tool", R"({"k":"v"})"}}});
}

TEST(Gemma, AThoughtMayBeEmptyOrOpenedByThePrompt) {
  Expect(Gemma(), "<|channel>thought\n<channel|>Yes", {"", "Yes"});
  Expect(Gemma(), "thought of <think>it</think>", {"", "thought of <think>it</think>"});
  Expect(Gemma(ReasoningStart::kAtOnce), "So\n<channel|>Yes", {"So", "Yes"});
  Expect(Gemma(ReasoningStart::kAtOnce), "<|channel>thought\nSo<channel|>Yes", {"So", "Yes"});
}

TEST(Gemma, AStringHasNoEscapesAndMayQuoteTags) {
  Expect(Gemma(), GemmaCallOf("f{s:~C:\\new \"a\",b:}\n\t中<|\"<<|tool_call>call:now{}<tool_call|><~}"),
         {"", "", {{"f", R"({"s":"C:\\new \"a\",b:}\n\t中<|\"<<|tool_call>call:now{}<tool_call|><"})"}}});
}

TEST(Gemma, AKeyMayHoldMarks) {
  Expect(Gemma(), GemmaCallOf("other{a[b]:1,it's é:[2],xml:lang:~en~,~a,{~:3,~~:4}"),
         {"", "", {{"other", R"({"a[b]":1,"it's é":[2],"xml:lang":"en","a,{":3,"":4})"}}});
}

TEST(Gemma, RepairsSlipsOnlyInACallOfAnOfferedTool) {
  const std::string arguments = R"({"b":null,"s":"x y"})";
  for (const char* slip : {"{b:None,s:~x y~}", "{b:null,s:'x y'}", "{b:null,s: x y }", "{b:null,s:~x y~,}",
                           "{b:null,s:~x y~", "{b:null,s:~x y~}}"}) {
    Expect(Gemma(), GemmaCallOf(std::string("f") + slip), {"", "", {{"f", arguments}}});
    const std::string unknown = GemmaCallOf(std::string("other") + slip);
    Expect(Gemma(), unknown, {"", unknown});
  }
  Expect(Gemma(), GemmaCallOf(R"( f { "b" : null, s : "x y" } )"), {"", "", {{"f", arguments}}});
  Expect(Gemma(), "<|tool_call>:f{i:1}\n" + GemmaCallOf("now") + "<|tool_call>call:f{i:2}",
         {"", "", {{"f", R"({"i":1})"}, {"now", "{}"}, {"f", R"({"i":2})"}}});
}

TEST(Gemma, GivesMalformedCallsBackAndReadsTheNext) {
  for (const std::string& bad :
       {std::string("A <|tool_call> tag."), std::string("<|tool_call>call:f{i:1"), GemmaCallOf("f{s}"),
        GemmaCallOf("f{s:}"), GemmaCallOf("f{:1}"), GemmaCallOf("f{i:1 s:~x~}"), GemmaCallOf("f{s:12:30}"),
        GemmaCallOf("f{s:host:80}"), GemmaCallOf("f{s:Paris, France}"), GemmaCallOf("f{i:1},s:~x~}"),
        GemmaCallOf("f{i:1}中"), GemmaCallOf("f{o:{k:1"), GemmaCallOf("f{s:x~}"), GemmaCallOf("f(i=1)"),
        GemmaCallOf("f{o:" + std::string(100, '[')), std::string("<|tool_call>call:other{}")}) {
    Expect(Gemma(), bad, {"", bad});
    Expect(Gemma(), bad + GemmaCallOf("now{}"), {"", bad, {{"now", "{}"}}});
  }
}

TEST(Gemma, StreamsALongCall) {
  ExpectStreamed(ToolFormat::kGemma, WithQuotes("<|tool_call>call:f{i:1,o:{k:[~a\n") + Long(),
                 R"({"i":1,"o":{"k":["a\n)" + Long(), WithQuotes("<|\"~]},s:2}<tool_call|>"), R"(<|\""]},"s":2})");
}

TEST(Gemma, NoTextIsLostAndStreamsAgreeWithCalls) {
  const std::vector<std::string> parts = {"<|tool_call>",
                                          "<tool_call|>",
                                          "call:",
                                          "f{",
                                          "{",
                                          "}",
                                          "[",
                                          "]",
                                          ",",
                                          ":",
                                          "i:1",
                                          "s:~x~",
                                          "~",
                                          "\"",
                                          "<",
                                          "<|",
                                          " ",
                                          "\n",
                                          "中",
                                          "`",
                                          "<channel|>",
                                          "<|channel>thought",
                                          "<|tool_call>call:f{",
                                          "}<tool_call|>",
                                          GemmaCallOf("now{}"),
                                          "<|tool_call>call:f{s:~" + Long(),
                                          "<|tool_call>call:f{s:~" + Long() + "~"};
  std::mt19937 random(1);
  size_t calls = 0;
  for (int round = 0; round < 20000; ++round) {
    ReplyRules rules = Gemma(static_cast<ReasoningStart>(round % 3));
    rules.streams_calls = round % 2 == 0;
    std::string text;
    for (size_t count = random() % 10; count > 0; --count) text += WithQuotes(parts[random() % parts.size()]);
    const ReplyFields reply = Parse(rules, {text});
    ASSERT_FALSE(HasFailure()) << text;
    if (rules.reasoning == ReasoningStart::kNowhere && !rules.streams_calls && reply.tool_calls.empty()) {
      ASSERT_EQ(reply.text, text);
    }
    calls += reply.tool_calls.size();
  }
  EXPECT_GT(calls, 500);
}

}  // namespace
}  // namespace sfi
