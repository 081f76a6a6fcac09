#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/ascii.h"
#include "server/parse/reply_parser.h"
#include "server/text/utf8.h"
#include "tests/fuzz/targets.h"
#include "tests/parse/reply_testing.h"

namespace sfi::fuzz {
namespace {

using Json = nlohmann::ordered_json;

// As a client joins a stream that comes a character at a time.
ReplyEvents Streamed(const ReplyRules& rules, std::string_view text) {
  ReplyParser parser(rules);
  ReplyEvents reply;
  const auto receive = [&](const ReplyEvents& events) {
    const ReplyFields delta = Joined(events);
    const auto is_text = [](const CallPart& part) { return IsText(part.name) && IsText(part.arguments); };
    Require(IsText(delta.reasoning) && IsText(delta.text) && std::ranges::all_of(delta.call_parts, is_text),
            "each delta is UTF-8");
    for (const ReplyEvent& event : events) Append(reply, event);
  };
  for (size_t end = 0; end < text.size();) {
    const size_t begin = end;
    NextCodePoint(text, end);
    ReplyEvents delta;
    parser.Push(text.substr(begin, end - begin), delta);
    receive(delta);
  }
  ReplyEvents last;
  parser.Finish(last, /*stopped_by_itself=*/true);
  receive(last);
  return reply;
}

ReplyEvents Whole(const ReplyRules& rules, std::string_view text) {
  ReplyParser parser(rules);
  ReplyEvents reply;
  parser.Push(text, reply);
  parser.Finish(reply, /*stopped_by_itself=*/true);
  return reply;
}

void RequirePartsAgreeWithCalls(const ReplyFields& reply) {
  std::vector<ToolCall> streamed;
  for (const CallPart& call : reply.call_parts) {
    const bool is_object = call.arguments.ends_with('}') && IsJson(call.arguments);
    Require(is_object == call.is_last, "the arguments of a finished call, and only those, are a JSON object");
    if (call.is_last) streamed.push_back({call.name, call.arguments});
  }
  Require(streamed == reply.tool_calls, "the parts join to the calls");
}

std::string WithoutSpaces(std::string text) {
  std::erase_if(text, absl::ascii_isspace);
  return text;
}

void RequireNoTextIsLost(const ReplyRules& rules, const std::string& text, const ReplyFields& reply) {
  if (rules.reasoning == ReasoningStart::kNowhere) return Require(reply.text == text, "what is no call is content");
  const std::string printed = WithoutSpaces(text);
  const std::string thought = WithoutSpaces(reply.reasoning);
  const ReasoningTags& tags = TagsOf(rules.reasoning_format);
  const std::string open(tags.open);
  const std::string closed = thought + std::string(tags.close) + WithoutSpaces(reply.text);
  const std::array forms = {WithoutSpaces(reply.reasoning + reply.text), closed, open + thought, open + closed};
  Require(std::ranges::count(forms, printed) > 0, "reasoning drops only its tags and whitespace");
}

// Writes a call whose one argument is `text`, as a model would, and reads it back.
void RequireArgumentSurvives(ReplyRules rules, const std::string& text) {
  rules.reasoning = ReasoningStart::kNowhere;
  const Json arguments = {{"s", text}};
  std::string call = R"({"name": "f", "arguments": )" + arguments.dump() + "}";
  if (rules.tool_format == ToolFormat::kQwenXml) {
    // XML has no escapes, so a value cannot quote these.
    for (const char* tag : {"<parameter=", "<function=", "tool_call>", "</parameter>"}) {
      if (WithoutSpaces(text).find(tag) != std::string::npos) return;
    }
    call = "<function=f>\n<parameter=s>\n" + text + "\n</parameter>\n</function>";
  }
  if (rules.tool_format == ToolFormat::kGlm) {
    if (text.find("_value>") != std::string::npos || text.find("</tool_call>") != std::string::npos) return;
    call = "f<arg_key>s</arg_key><arg_value>" + text + "</arg_value>";
  }
  if (rules.tool_format == ToolFormat::kMistral) {
    call = text.size() % 2 == 0 ? "[TOOL_CALLS][" + call + "]" : "[TOOL_CALLS]f[ARGS]" + arguments.dump();
  } else if (rules.tool_format == ToolFormat::kGemma) {
    if (text.find(kGemmaQuote) != std::string::npos) return;
    call = R"(<|tool_call>call:f{s:<|"|>)" + text + R"(<|"|>}<tool_call|>)";
  } else if (rules.harmony) {
    call = "<|channel|>commentary to=functions.f<|message|>" + arguments.dump();
  } else if (rules.tool_format != ToolFormat::kLlama3) {
    call = Tagged(call);
  }
  const ReplyFields reply = Joined(Whole(rules, call));
  const std::vector<CallPart> once = {{"f", arguments.dump(), true}};
  Require(reply.text.empty() && reply.call_parts == once, "an argument is read as it was written");
}

}  // namespace

bool ReplyStream(std::string_view input) {
  const auto [digits, bytes] = SplitFirstLine(input);
  if (digits.size() != 3) return false;
  ReplyRules rules = Rules(static_cast<ToolFormat>(static_cast<uint8_t>(digits[0] - '0') % (CallFormats().size() + 1)),
                           static_cast<ReasoningStart>(static_cast<uint8_t>(digits[1]) % 3));
  rules.parallel_tool_calls = digits[2] % 2 != 0;
  rules.streams_calls = false;  // so that the content has all that is no call
  const std::string text = Repaired(bytes);

  const ReplyEvents events = Whole(rules, text);
  Require(Streamed(rules, text) == events, "the events and their order do not depend on how the text is split");
  const ReplyFields reply = Joined(events);
  RequirePartsAgreeWithCalls(reply);
  Require(rules.parallel_tool_calls || reply.tool_calls.size() <= 1, "calls after the first can be dropped");
  // Harmony's headers may hold any words, which are dropped.
  if (reply.tool_calls.empty() && !rules.harmony) RequireNoTextIsLost(rules, text, reply);
  if (rules.tool_format != ToolFormat::kNone) RequireArgumentSurvives(rules, text);
  return true;
}

}  // namespace sfi::fuzz
