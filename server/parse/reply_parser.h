#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "server/parse/argument_stream.h"
#include "server/parse/reply.h"

// Both parsers take one byte at a time, so the result cannot depend on how the text is split. Given whole UTF-8
// characters, they give whole characters.
namespace sfi {

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";

// A call this short is checked before any of it is sent. A longer one must not keep its client waiting.
inline constexpr size_t kMaxSilentCallBytes = 256;

// Takes tool calls out of content. A call's text is kept until it is complete, since a malformed one comes back as
// content. The whitespace before a call, and after the last, is dropped.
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
  void StreamArguments(ReplyDelta& out);
  void EndCall(ReplyDelta& out);
  void Release(ReplyDelta& out);

  ReplyRules rules_;
  State state_;
  std::string gap_;                       // held separators, which come before `held_`
  std::string held_;                      // part of an opening tag, or the call so far
  std::optional<ArgumentStream> stream_;  // of a long call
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
