#include "server/parse/reply_parser.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/parse/reply_checks.h"

namespace sfi {
namespace {

using enum ToolFormat;
using enum ReasoningStart;

TEST(Reasoning, IsSplitFromContent) {
  Expect(Rules(kNone), "\n<think>\na\n\n<</b\n</think>\n\n c</think>\n", {"a\n\n<</b", " c</think>\n"});
  Expect(Rules(kNone), "<think>\n\n</think>\n\nc", {"", "c"});
  Expect(Rules(kNone), "<think>cut off</thi", {"cut off</thi", ""});
  Expect(Rules(kNone), " <thin <think>a</think>", {"", " <thin <think>a</think>"});
  Expect(Rules(kNone, kNowhere), "<think>a</think>", {"", "<think>a</think>"});
}

TEST(Reasoning, MayBeOpenedByThePrompt) {
  Expect(Rules(kNone, kAtOnce), "a\n</think>\n\nb", {"a", "b"});
  Expect(Rules(kNone, kAtOnce), "</think>b", {"", "b"});
  Expect(Rules(kNone, kAtOnce), "<think>a</think>b", {"a", "b"});
}

TEST(Reasoning, HoldsNoCalls) {
  const std::string call = Tagged(R"({"name": "now"})");
  Expect(Rules(kHermes), "<think>" + call + "</think>" + call, {call, "", {{"now", "{}"}}});
}

TEST(Hermes, ReadsParallelCallsAmongContent) {
  const std::string calls = Tagged(R"({"name": "f", "arguments": {"z": "\"</tool_call>中\\", "a": [1]}})") + "\n" +
                            Tagged(R"({"arguments": "{\"i\": 1}", "name": "g"})");
  const ToolCall first = {"f", R"({"z":"\"</tool_call>中\\","a":[1]})"};
  Expect(Rules(kHermes), "a <b\n" + calls + "\nc ", {"", "a <b\nc ", {first, {"g", R"({"i":1})"}}});
  ReplyRules single = Rules(kHermes);
  single.parallel_tool_calls = false;
  Expect(single, calls + "\n", {"", "", {first}});
  Expect(Rules(kHermes), R"(<tool_call>{"name": "now", "arguments": null})", {"", "", {{"now", "{}"}}});
}

TEST(Hermes, GivesMalformedCallsBackAsContent) {
  const std::string deep = R"({"name": "f", "arguments": {"a": )" + std::string(99, '[') + std::string(99, ']') + "}}";
  for (const char* call : {R"({"name": "f", "arguments": {"a": }})", R"({"name": "f)", R"({"name": 1})", "[]", "",
                           R"({"name": "f", "arguments": [1]})", R"({"name": "f", "args": {"a": 1}})", deep.c_str()}) {
    const std::string bad = "a\n" + Tagged(call);
    Expect(Rules(kHermes), bad + Tagged(R"({"name": "now"})"), {"", bad, {{"now", "{}"}}});
  }
  const std::string after_nul = Tagged(R"({"name": "now"})" + std::string("\0 lost", 6));
  Expect(Rules(kHermes), after_nul, {"", after_nul});
  for (const char* cut_off : {"a <tool_", R"(<tool_call>{"name": "f", "argu)"}) {
    Expect(Rules(kHermes), cut_off, {"", cut_off});
  }
}

TEST(QwenXml, TypesValuesByTheSchema) {
  const std::vector<std::vector<std::string>> cases = {
      {"s", "12", R"("12")"},
      {"s", "\n x\n", R"("\n x\n")"},
      {"s", "", R"("")"},
      {"s", "a</parameter></tool_call>b", R"("a</parameter></tool_call>b")"},
      {"i", "12", "12"},
      {"i", "twelve", R"("twelve")"},
      {"b", "True", "true"},
      {"o", R"({"k": [1.5]})", R"({"k":[1.5]})"},
      {"maybe", "None", "null"},
      {"maybe", "[1]", "[1]"},
      {"either", "2", "2"},
      {"either", "true", R"("true")"},
      {"code", "1", R"("1")"},
      {"any", "false", "false"},
      {"unlisted", "1", R"("1")"},
      {"i", "25000000000000000001", "25000000000000000001"},
      {"i", "+007", "7"},
      {"i", "-.50", "-0.50"},
      {"i", "NULL", "null"},
      {"b", "FALSE", "false"},
      {"o", "{'k': [True, 1.10, 'a\"',]}", R"({"k":[true,1.10,"a\""]})"},
      {"any", "['a']", R"("['a']")"},
      {"either", "007", R"("007")"},
      {"python", "2.0", "2.0"},
      {"i", R"(1,"":2)", R"("1,\"\":2")"},
      {"i", {"1}\0", 3}, R"("1}\u0000")"}};
  for (const auto& row : cases) {
    Expect(Rules(kQwenXml),
           Tagged("<function=f>\n<parameter=" + row[0] + ">\n" + row[1] + "\n</parameter>\n</function>"),
           {"", "", {{"f", "{\"" + row[0] + "\":" + row[2] + "}"}}});
  }
}

TEST(QwenXml, ReadsParallelCallsAndGivesMalformedOnesBack) {
  Expect(Rules(kQwenXml),
         "a\n\n" + Tagged("<function=now>\n</function>") + "\n" +
             Tagged("<function=f>\n<parameter=s>\nx\n<parameter=i>\n1\n</function>"),
         {"", "a", {{"now", "{}"}, {"f", R"({"s":"x","i":1})"}}});
  for (const char* call : {"<function=f>\nx\n</function>", "<function=>\n</function>", "<function=f>\n<parameter=s>"}) {
    Expect(Rules(kQwenXml), Tagged(call), {"", Tagged(call)});
  }
}

TEST(Llama3, ReadsCallsOnlyAtTheStart) {
  Expect(Rules(kLlama3), R"(<|python_tag|>{"name": "f", "parameters": {"s": "}"}}; {"name": "now"} )",
         {"", "", {{"f", R"({"s":"}"})"}, {"now", "{}"}}});
  for (const char* answer :
       {R"( {"name": "Ada"} {"name": "now"})", R"(Use {"name": "now"})", R"({"name": "f")", "<|"}) {
    Expect(Rules(kLlama3), answer, {"", answer});
  }
}

TEST(Calls, KeepTheirNumbersAsWritten) {
  const std::string arguments = R"({"a":[25000000000000000001,0.12345678901234567890,1.10,1e400,-0]})";
  Expect(Rules(kHermes), Tagged(R"({"name": "f", "arguments": )" + arguments + "}"), {"", "", {{"f", arguments}}});
  Expect(Rules(kLlama3), R"({"name": "f", "parameters": )" + nlohmann::ordered_json(arguments).dump() + "}",
         {"", "", {{"f", arguments}}});
}

TEST(Hermes, RepairsSlipsThatHaveOneMeaning) {
  for (const std::string arguments : {"{\"s\": \"a\n\tit's\"}}", R"({"s": "a\n\tit\'s",},})", R"({'s': "a\n\tit's"}})",
                                      R"({"s": "a\n\tit's"})", R"({"s": "a\n\tit's"}}})"}) {
    Expect(Rules(kHermes), Tagged(R"({"name": "f", "arguments": )" + arguments),
           {"", "", {{"f", R"({"s":"a\n\tit's"})"}}});
  }
  for (const char* call :
       {R"({"name": "f", "arguments": {"s": "C:\new\dir"}})", R"({"name": "other", "arguments": {},})",
        R"({"name": "f")", R"({"name": "f", "arguments": {"i": 1)"}) {
    Expect(Rules(kHermes), Tagged(call), {"", Tagged(call)});
  }
}

TEST(Calls, AreNotMergedWhenATagBetweenThemIsMissing) {
  const std::vector<ToolCall> both = {{"f", R"({"s":"x"})"}, {"now", "{}"}};
  Expect(Rules(kHermes), R"(<tool_call>{"name": "f", "arguments": {"s": "x"}} )" + Tagged(R"({"name": "now"})"),
         {"", "", both});
  for (const std::string between :
       {"</function>\n", "</function>\n<tool_call>\n", "</tool_call>\n<tool_call>\n", "</function>\n</tool_call>\n"}) {
    Expect(Rules(kQwenXml),
           Tagged("<function=f>\n<parameter = s>\nx\n</parameter>\n" + between + "<function=now>\n</function>"),
           {"", "", both});
  }
  Expect(Rules(kQwenXml), "A <tool_call> tag.\n" + Tagged("<function=now></function>"),
         {"", "A <tool_call> tag.", {both[1]}});
}

TEST(QwenXml, ReadsACallThatLacksOrRepeatsClosingTags) {
  const std::string begun = "<tool_call>\n<function=f>\n<parameter=s>\nx";
  const ToolCall call = {"f", R"({"s":"x"})"};
  const std::string next = Tagged("<function=f>\n<parameter=s>\ny\n</parameter>\n</function>");
  for (const std::string end : {"\n</tool_call>", "</parameter></tool_call>", "\n</function>",
                                "\n</parameter>\n</parameter>\n</function>\n</function>\n</tool_call>",
                                "\n</parameter>\nstray\n</function>\n</tool_call>"}) {
    Expect(Rules(kQwenXml), begun + end, {"", "", {call}});
    Expect(Rules(kQwenXml), absl::StrCat(begun, end, "\n", next), {"", "", {call, {"f", R"({"s":"y"})"}}});
  }
  Expect(Rules(kQwenXml), begun + "\n</parameter>\n" + next, {"", "", {call, {"f", R"({"s":"y"})"}}});
  Expect(Rules(kQwenXml), begun + "\n</parameter>\n</function>\nNext:\n" + next,
         {"", "\nNext:", {call, {"f", R"({"s":"y"})"}}});
  Expect(Rules(kQwenXml), begun + "\n</parameter>\n</function>\nDone.", {"", "\nDone.", {call}});
  Expect(Rules(kQwenXml), Tagged("<function=now>") + Tagged("<function=now>"),
         {"", "", {{"now", "{}"}, {"now", "{}"}}});
}

TEST(QwenXml, AValueMayQuoteCalls) {
  const std::string example = Tagged("<function=f>\n<parameter=i>\n2\n</parameter>\n</function>");
  const std::string json = Tagged(R"({"name": "now"})");
  for (const std::string& value :
       {absl::StrCat("Like so:\n```\n", example, "\n", example, "\n```"), example, absl::StrCat(json, "\n", json),
        std::string("End with </function>\n</tool_call> always."), std::string("a\n</parameter>\n</function>\nb"),
        std::string("<function=NAME>")}) {
    const std::string arguments = nlohmann::ordered_json{{"i", 1}, {"s", value}, {"b", true}}.dump();
    Expect(Rules(kQwenXml),
           Tagged("<function=f>\n<parameter=i>\n1\n</parameter>\n<parameter=s>\n" + value +
                  "\n</parameter>\n<parameter=b>\ntrue\n</parameter>\n</function>"),
           {"", "", {{"f", arguments}}});
  }
}

TEST(QwenXml, ACallThatWasOnlyConsideredDoesNotTakeTheNextOnesArguments) {
  const std::string prose = "I could use <function=f><parameter=s> but no.";
  Expect(Rules(kQwenXml), prose + "\n" + Tagged("<function=f>\n<parameter=i>\n1\n</parameter>\n</function>"),
         {"", prose, {{"f", R"({"i":1})"}}});
}

TEST(Calls, KeepArgumentsThatFollowABraceThatCameTooEarly) {
  for (const std::string& value : {std::string("x"), std::string(kMaxSilentCallBytes, 'x')}) {
    Expect(Rules(kHermes), Tagged(R"({"name": "f", "arguments": {"s":")" + value + R"("}, "i": 1, "note": 2}})"),
           {"", "", {{"f", R"({"s":")" + value + R"(","i":1})"}}});
  }
}

TEST(Hermes, RepairsBracesInReasoningThatIsNeverClosed) {
  for (const std::string arguments : {R"({"i": 1})", R"({"i": 1}}})"}) {
    Expect(Rules(kHermes, kAtOnce), "So\n" + Tagged(R"({"name": "f", "arguments": )" + arguments),
           {"So", "", {{"f", R"({"i":1})"}}});
  }
}

struct Misplaced {
  ToolFormat format;
  bool in_reasoning;
  std::string call;
};

TEST(MisplacedCalls, AreRecoveredOnlyIfWholeOfferedUnquotedAndLast) {
  const std::string json = R"({"name": "f", "arguments": {"i": 1}})";
  const std::string xml = "<function=f>\n<parameter=i>\n1\n</parameter>\n</function>";
  const ToolCall call = {"f", R"({"i":1})"};
  for (const Misplaced& row : std::vector<Misplaced>{
           {kHermes, true, Tagged(json)},
           {kQwenXml, true, Tagged(xml)},
           {kQwenXml, true, xml},
           {kQwenXml, false, xml},
           {kQwenXml, false, xml + "\n</tool_call>"},
           {kHermes, false, json + "\n</tool_call>"},
           {kLlama3, false, json},
           {kLlama3, false, "<|python_tag|>" + json},
           {kMistral, true, "[TOOL_CALLS] [" + json + "]"},
           {kMistral, true, R"([TOOL_CALLS]f[ARGS]{"i": 1})"},
           {kMistral, false, "[" + json + "]"},
           {kGemma, true, "<|tool_call>call:f{i:1}<tool_call|>"},
           {kGemma, false, "call:f{" + std::string(20, ' ') + "i:1}"},
           {kGlm, true, "<tool_call>f\n<arg_key>i</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"}}) {
    const ReplyRules rules = Rules(row.format, row.in_reasoning ? kAtOnce : kNowhere);
    const auto words = [&](const std::string& text) {
      return row.in_reasoning ? ReplyFields{text, ""} : ReplyFields{"", text};
    };
    const std::string before = "See <function=f> and `x`:\n```\ncode\n```";
    ReplyFields expected = words(before);
    expected.tool_calls = {call};
    Expect(rules, before + "\n" + row.call + "\n", expected);
    expected.tool_calls = {call, call};
    Expect(rules, before + "\n" + row.call + "\n" + row.call, expected);

    std::string unknown = "So " + row.call;
    unknown[unknown.find(row.format == kQwenXml ? "f>" : "f")] = 'g';
    for (const std::string& text : {"So " + row.call + " would do.", "```\n" + row.call, "~~~\n" + row.call + "\n~~~",
                                    "So `" + row.call + "`", unknown, "So " + row.call.substr(0, 26)}) {
      Expect(rules, text, words(text));
    }
    EXPECT_EQ(Join(rules, {"So " + row.call}, /*stopped_by_itself=*/false), words("So " + row.call));
  }
  Expect(Rules(kHermes), json, {"", json});
  Expect(Rules(kQwenXml), xml + "\n" + Tagged("<function=now></function>"), {"", "", {call, {"now", "{}"}}});
  Expect(Rules(kQwenXml, kAtOnce), "<function=f><parameter=s></think>b", {"<function=f><parameter=s>", "b"});
}

TEST(Calls, InCodeAreQuotationsUnlessTheCodeIsLeftOpen) {
  const std::string call = Tagged(R"({"name": "now"})");
  for (const std::string& text :
       {"```xml\n" + call + "\n```", std::string(R"(`<tool_call>{"name": "now"}</tool_call>`)")}) {
    Expect(Rules(kHermes), text + call, {"", text, {{"now", "{}"}}});
  }
  Expect(Rules(kHermes), "```\ncode\n" + call, {"", "```\ncode", {{"now", "{}"}}});
}

TEST(Calls, FollowFencesAsModelsWriteThem) {
  const std::string call = Tagged(R"({"name": "now"})");
  for (const std::string& text :
       {"```markdown\nUse:\n```xml\n" + call + "\n```\n```\nDone.",
        "Wrap it in ``` marks, so:\n```\n" + call + "\n```\nSee?",
        "```py\nprint(1)```\nExample:\n```\n" + call + "\n```\nOk?", "Do not run:\n```xml\n" + call}) {
    Expect(Rules(kHermes), text, {"", text});
  }
  for (const std::string text : {"> ```\n> x\n> ```", "Wrap it in ``` marks.", "Run ```ls -l``` first."}) {
    Expect(Rules(kHermes), absl::StrCat(text, "\n", call, "Done."), {"", text + "Done.", {{"now", "{}"}}});
  }
  const std::string indented = "Like so:\n\n    <function=now></function>";
  Expect(Rules(kQwenXml), indented, {"", indented});
}

TEST(ReplyParser, SendsTextAsSoonAsItCannotBeATag) {
  ReplyParser parser(Rules(kHermes));
  ReplyEvents reply;
  parser.Push("<think>a</th", reply);
  EXPECT_EQ(Joined(reply), (ReplyFields{"a", ""}));
  parser.Push("ink>b <tool", reply);
  EXPECT_EQ(Joined(reply), (ReplyFields{"a", "b"}));
  parser.Push("s" + Tagged(R"({"name": "now"})"), reply);
  EXPECT_EQ(Joined(reply), (ReplyFields{"a", "b <tools", {{"now", "{}"}}, {{"now", "{}", true}}}));
}

TEST(LongCalls, AreSentAsTheyAreWritten) {
  const std::string json = R"({"o": {}, "s": "}\"中)" + Long();
  ExpectStreamed(kHermes,
                 "<tool_call>\n"
                 R"({"name": "f", "arguments": )" +
                     json,
                 json, "\"}}\n</tool_call>", "\"}");
  ExpectStreamed(kLlama3, R"({"name": "f", "parameters": )" + json, json, "\"}}", "\"}");
  ExpectStreamed(kQwenXml,
                 "<tool_call>\n<function=f>\n<parameter=i>\n1\n</parameter>\n<parameter=s>\n\"中\t</parameter>a\n" +
                     Long() + "\n</para",
                 R"({"i":1,"s":"\"中\t</parameter>a\n)" + Long(),
                 "meter>\n<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call>", R"(","b":true})");
}

TEST(LongCalls, AreRepairedAsTheyAreSent) {
  ExpectStreamed(kHermes, "<tool_call>{\"name\": \"f\", \"arguments\": {\"s\": \"a\n" + Long(),
                 R"({"s": "a\n)" + Long(), "\",}}</tool_call>", "\"}");
}

TEST(LongCalls, ThatTurnOutMalformedStayOpenAndTheirRestIsContent) {
  const std::string bad = Tagged(R"({"name": "f", "arguments": {"s": ")" + Long() + R"("} oops})");
  const std::string text = bad + Tagged(R"({"name": "now"})");
  Expect(Rules(kHermes), text, {"", " oops}\n</tool_call>", {{"now", "{}"}}});
  EXPECT_EQ(Join(Rules(kHermes), {text}).call_parts.size(), 2);
}

TEST(LongCalls, WithARepeatedKeyAreSentOnce) {
  const auto with_second = [](const std::string& value) {
    return Tagged("<function=f><parameter=i>1</parameter><parameter=s>" + Long() + "</parameter><parameter=i>" + value +
                  "</parameter></function>");
  };
  const std::string sent = R"({"i":1,"s":")" + Long() + '"';
  EXPECT_EQ(Join(Rules(kQwenXml), {with_second("1")}).call_parts, (std::vector<CallPart>{{"f", sent + "}", true}}));
  EXPECT_EQ(Join(Rules(kQwenXml), {with_second("2")}).call_parts, (std::vector<CallPart>{{"f", sent}}));
}

TEST(LongCalls, AreNotSentIfTheyAreDroppedOrAreAnAnswer) {
  const std::string arguments = R"(, "parameters": {"s": ")" + Long() + R"("}})";
  EXPECT_TRUE(Join(Rules(kLlama3), {R"({"name": "Ada")" + arguments}).call_parts.empty());
  ReplyRules single = Rules(kLlama3);
  single.parallel_tool_calls = false;
  EXPECT_EQ(Join(single, {R"({"name": "now"}; {"name": "f")" + arguments}).call_parts.size(), 1);
}

TEST(LongCalls, InXmlAgreeWithTheWholeCallWhateverTheirValuesHold) {
  const std::vector<std::string> parts = {"\n", " ",    "<",  "</parameter>", "</function>", "</",  "\"",
                                          "\\", "\x01", "中", "12",           "None",        "[1]", Long()};
  std::mt19937 random(2);
  for (int round = 0; round < 2000; ++round) {
    std::string call = "<function=f>\n";
    for (const char* key : {"s", "i", "maybe", "code", "unlisted"}) {
      call += std::string("<parameter=") + key + ">";
      for (size_t count = random() % 6; count > 0; --count) call += parts[random() % parts.size()];
      call += random() % 4 == 0 ? "\n" : "\n</parameter>\n";
    }
    const ReplyFields reply = Join(Rules(kQwenXml), {Tagged(call + "</function>")});
    ASSERT_EQ(reply.tool_calls.size(), 1) << call;
    ASSERT_EQ(reply.call_parts, (std::vector<CallPart>{{"f", reply.tool_calls[0].arguments, true}})) << call;
  }
}

// Each would take minutes if it were quadratic.
TEST(LongCalls, MayHoldAMegabyteRun) {
  for (const char byte : {'a', '\n', '7'}) {
    const std::string run(1 << 20, byte);
    const std::string call = Tagged("<function=f><parameter=s></parameter>" + run + "!</parameter></function>");
    const std::string arguments = nlohmann::ordered_json{{"s", "</parameter>" + run + "!"}}.dump();
    EXPECT_TRUE(Parse(Rules(kQwenXml), {call}).tool_calls == (std::vector<ToolCall>{{"f", arguments}})) << byte;
  }
}

TEST(ReplyParser, AnySplitOfAnyTextGivesTheSameReply) {
  const std::vector<std::string> parts = {"<think>",
                                          "</think>",
                                          "<tool_call>",
                                          "</tool_call>",
                                          "<|python_tag|>",
                                          R"({"name": "now"})",
                                          "\n",
                                          " ",
                                          "<",
                                          "\"",
                                          "\\",
                                          "{",
                                          "}",
                                          ";",
                                          "中",
                                          "</function>",
                                          "`",
                                          "\n```",
                                          "<function=f><parameter=i>1</parameter></function>",
                                          Tagged(R"({"name": "f"})"),
                                          Tagged("<function=now></function>"),
                                          R"(<tool_call>{"name": "f", "arguments": {"s": ")" + Long(),
                                          R"("}})",
                                          "<tool_call><function=f><parameter=s>" + Long(),
                                          "[TOOL_CALLS]",
                                          "[ARGS]",
                                          "[",
                                          "]",
                                          ",",
                                          "now",
                                          "[TOOL_CALLS]now[ARGS]{}",
                                          R"([TOOL_CALLS][{"name": "now"})",
                                          R"([TOOL_CALLS]f[ARGS]{"s": ")" + Long(),
                                          "<arg_key>",
                                          "</arg_key>",
                                          "<arg_value>",
                                          "</arg_value>",
                                          "<tool_call>now</tool_call>",
                                          "<arg_key>i</arg_key><arg_value>1</arg_value>",
                                          "<tool_call>f<arg_key>s</arg_key><arg_value>" + Long()};
  std::mt19937 random(1);
  for (const ToolFormat format : {kHermes, kQwenXml, kLlama3, kMistral, kGlm}) {
    size_t calls = 0;
    for (int round = 0; round < 5000; ++round) {
      ReplyRules rules = Rules(format, static_cast<ReasoningStart>(round % 3));
      rules.streams_calls = round % 2 == 0;
      std::string text;
      for (size_t count = random() % 10; count > 0; --count) text += parts[random() % parts.size()];
      std::vector<std::string> pieces;
      for (size_t at = 0; at < text.size(); at += pieces.back().size()) pieces.push_back(text.substr(at, random() % 8));
      const ReplyFields whole = Parse(rules, {text});
      ASSERT_EQ(Join(rules, pieces), Join(rules, {text})) << text;
      if (rules.reasoning == kNowhere && !rules.streams_calls && whole.tool_calls.empty()) {
        ASSERT_EQ(whole.text, text) << "text was lost";
      }
      calls += whole.tool_calls.size();
    }
    EXPECT_GT(calls, 50);
  }
}

}  // namespace
}  // namespace sfi
