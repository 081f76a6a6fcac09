#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "server/parse/reply.h"

// Both parsers take one byte at a time, so the result cannot depend on how the text is split. Given whole UTF-8
// characters, they give whole characters.
namespace sfi {

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";

// Takes tool calls out of content. A call is held until it is complete, since a malformed one comes back as content.
// The whitespace before a call, and after the last, is dropped.
class ToolCallParser {
 public:
  explicit ToolCallParser(ReplyRules rules);

  void Push(char byte, ReplyDelta& out);
  void Finish(ReplyDelta& out);

  bool IsTag(std::string_view text) const;
  int32_t calls() const { return calls_; }  // given so far

 private:
  enum class State { kBetweenCalls, kInCall, kOnlyContent };

  void SeekTag(char byte, ReplyDelta& out);
  void SeekObject(char byte, ReplyDelta& out);
  bool CallEndsWith(char byte);
  void EndCall(ReplyDelta& out);
  void Release(ReplyDelta& out);

  ReplyRules rules_;
  State state_;
  std::string gap_;   // held separators, which come before `held_`
  std::string held_;  // part of an opening tag, or the call so far
  bool after_call_ = false;
  int32_t calls_ = 0;
  // Within a call's JSON.
  bool in_string_ = false;
  bool escaped_ = false;
  int64_t depth_ = 0;
};

// Splits one reply into reasoning, content and tool calls. Newlines next to the reasoning's tags are dropped.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyRules rules);

  // Both append to `out`.
  void Push(std::string_view text, ReplyDelta& out);
  void Finish(ReplyDelta& out);

  // Whether it needs to see a token with this text, even one that is special.
  bool IsTag(std::string_view text) const;
  int32_t calls() const { return content_.calls(); }

 private:
  enum class State { kStart, kReasoning, kAfterReasoning, kContent };

  void Push(char byte, ReplyDelta& out);
  void LeaveStart(ReplyDelta& out);
  void Reason(char byte, ReplyDelta& out);
  void ReleaseReasoning(ReplyDelta& out);

  ReasoningStart start_;
  State state_;
  std::string gap_;   // held whitespace, which comes before `held_`
  std::string held_;  // part of a tag
  bool has_reasoned_ = false;
  ToolCallParser content_;
};

}  // namespace sfi
