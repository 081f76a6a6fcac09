#include "server/parse/reply_parser.h"

#include <algorithm>
#include <utility>

#include "server/parse/cursor.h"

namespace sfi {
namespace {

template <typename Predicate>
bool AnyTagFits(Predicate fits) {
  const auto either_fits = [&](const ReasoningTags& tags) { return fits(tags.open_token) || fits(tags.close); };
  return either_fits(kThinkTags) || either_fits(kGemmaThoughtTags) ||
         std::ranges::any_of(CallFormats(), [&](const CallFormat& one) { return std::ranges::any_of(one.tags, fits); });
}

}  // namespace

ReplyParser::ReplyParser(const std::shared_ptr<const ReplyRules>& rules)
    : start_(rules->reasoning),
      tags_(TagsOf(rules->reasoning_format)),
      state_(start_ == ReasoningStart::kNowhere ? State::kContent : State::kStart),
      trailing_(rules),
      content_(rules) {
  if (rules->harmony) harmony_.emplace(rules);
}

void ReplyParser::Push(std::string_view text, ReplyEvents& out) {
  for (const char byte : text) harmony_ ? harmony_->Push(byte, out) : Push(byte, out);
}

void ReplyParser::Finish(ReplyEvents& out, bool stopped_by_itself) {
  if (harmony_) return harmony_->Finish(stopped_by_itself, out);
  if (state_ == State::kStart) LeaveStart(out);
  std::vector<ToolCall> recovered = trailing_.Finish(stopped_by_itself, [&](char passed) { Read(passed, out); });
  if (!held_.empty()) ReleaseReasoning(out);
  for (ToolCall& call : recovered) content_.Add(std::move(call), out);
  content_.Finish(stopped_by_itself, out);
}

bool ReplyParser::IsTag(std::string_view text) const {
  if (harmony_) return HarmonyParser::IsTag(text);
  return (start_ != ReasoningStart::kNowhere && (text == tags_.open_token || text == tags_.close)) ||
         content_.IsTag(text);
}

void ReplyParser::Push(char byte, ReplyEvents& out) {
  if (state_ != State::kReasoning) return Read(byte, out);
  const auto openings = [this] {
    const bool may_call = state_ == State::kReasoning && quotes_.place() == CodeQuotes::Place::kProse;
    return TrailingCalls::Openings{.tagged = may_call, .bare = may_call};
  };
  const auto pass = [&](char passed) { Read(passed, out); };
  trailing_.Push(byte, openings, pass);
  if (trailing_.held().ends_with(tags_.close)) trailing_.Release(pass);
}

void ReplyParser::Read(char byte, ReplyEvents& out) {
  if (state_ == State::kStart) {
    const bool is_gap = held_.empty() && IsSpace(byte);
    const bool may_open = is_gap || Continues(tags_.open, held_, byte);
    (is_gap ? gap_ : held_) += byte;
    if (!may_open) return LeaveStart(out);
    if (held_ != tags_.open) return;
    gap_.clear();
    held_.clear();
    state_ = State::kReasoning;
  } else if (state_ == State::kReasoning) {
    Reason(byte, out);
  } else if (state_ == State::kContent || byte != '\n') {
    state_ = State::kContent;
    content_.Push(byte, out);
  }
}

// The reply does not begin with the tag.
void ReplyParser::LeaveStart(ReplyEvents& out) {
  state_ = start_ == ReasoningStart::kAtOnce ? State::kReasoning : State::kContent;
  const std::string seen = std::exchange(gap_, {}) + std::exchange(held_, {});
  Push(seen, out);
}

void ReplyParser::Reason(char byte, ReplyEvents& out) {
  quotes_.Push(byte);
  if (!held_.empty() && !Continues(tags_.close, held_, byte)) ReleaseReasoning(out);
  if (byte == '\n') {
    if (has_reasoned_) gap_ += byte;
    return;
  }
  const bool may_be_tag = Continues(tags_.close, held_, byte);
  held_ += byte;
  if (!may_be_tag) ReleaseReasoning(out);
  if (held_ != tags_.close) return;
  held_.clear();
  state_ = State::kAfterReasoning;
}

void ReplyParser::ReleaseReasoning(ReplyEvents& out) {
  Append(out, Reasoning{gap_ + held_});
  gap_.clear();
  held_.clear();
  has_reasoned_ = true;
}

bool IsAnyTag(std::string_view text) {
  return AnyTagFits([&](std::string_view tag) { return text == tag; });
}

bool MentionsTag(std::string_view text) {
  return AnyTagFits([&](std::string_view tag) { return text.find(tag) != std::string_view::npos; });
}

}  // namespace sfi
