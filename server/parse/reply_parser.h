#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/parse/code_quotes.h"
#include "server/parse/harmony_parser.h"
#include "server/parse/reasoning_tags.h"
#include "server/parse/reply.h"
#include "server/parse/tool_call_parser.h"
#include "server/parse/trailing_calls.h"

// The parsers take one byte at a time, so the result cannot depend on how the text is split. Given whole UTF-8
// characters, they give whole characters.
namespace sfi {

// Splits one reply into reasoning, content and tool calls. Newlines next to the reasoning's tags are dropped.
class ReplyParser {
 public:
  explicit ReplyParser(const ReplyRules& rules) : ReplyParser(std::make_shared<const ReplyRules>(rules)) {}

  // Both append to `out`. Misplaced calls are recovered only from a reply that the model has ended itself.
  void Push(std::string_view text, ReplyEvents& out);
  void Finish(ReplyEvents& out, bool stopped_by_itself = false);

  // Whether it needs to see a token with this text, even one that is special.
  bool IsTag(std::string_view text) const;

 private:
  enum class State { kStart, kReasoning, kAfterReasoning, kContent };

  explicit ReplyParser(const std::shared_ptr<const ReplyRules>& rules);

  void Push(char byte, ReplyEvents& out);
  void Read(char byte, ReplyEvents& out);
  void LeaveStart(ReplyEvents& out);
  void Reason(char byte, ReplyEvents& out);
  void ReleaseReasoning(ReplyEvents& out);

  ReasoningStart start_;
  ReasoningTags tags_;
  State state_;
  std::string gap_;   // held whitespace, which comes before `held_`
  std::string held_;  // part of a tag
  bool has_reasoned_ = false;
  TrailingCalls trailing_;  // in the reasoning
  CodeQuotes quotes_;       // of the reasoning
  ToolCallParser content_;
  std::optional<HarmonyParser> harmony_;  // if set, it reads the whole reply
};

// Whether `text` is one of the tags that mark reasoning, or calls in any format.
bool IsAnyTag(std::string_view text);
// Whether it holds one.
bool MentionsTag(std::string_view text);

}  // namespace sfi
