#include "server/parse/reply_parser.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "server/parse/call_syntax.h"

namespace sfi {
namespace {

// Each has one '<', so a match that fails can only begin again at the byte that failed it.
constexpr const char* kCallOpen = "<tool_call>";
constexpr const char* kCallClose = "</tool_call>";
constexpr const char* kPythonTag = "<|python_tag|>";

bool IsSpace(char byte) { return absl::ascii_isspace(static_cast<unsigned char>(byte)); }

// Whether `held`, which is a proper prefix of `tag`, goes on with `byte`.
bool Continues(std::string_view tag, const std::string& held, char byte) { return tag[held.size()] == byte; }

std::string_view WithoutOpeningTag(const std::string& call) {
  return std::string_view{call}.substr(call.starts_with(kCallOpen) ? std::string_view(kCallOpen).size() : 0);
}

// The part that goes on with the open call.
CallPart& NextPart(ReplyDelta& out) {
  return out.call_parts.empty() ? out.call_parts.emplace_back() : out.call_parts.back();
}

}  // namespace

ToolCallParser::ToolCallParser(ReplyRules rules)
    : rules_(std::move(rules)),
      state_(rules_.tool_format == ToolFormat::kNone ? State::kOnlyContent : State::kBetweenCalls) {}

void ToolCallParser::Push(char byte, ReplyDelta& out) {
  if (state_ == State::kOnlyContent) {
    out.text += byte;
  } else if (state_ == State::kInCall) {
    held_ += byte;
    CallEndsWith(byte) ? EndCall(out) : StreamArguments(out);
  } else if (rules_.tool_format == ToolFormat::kLlama3) {
    SeekObject(byte, out);
  } else {
    SeekTag(byte, out);
  }
}

void ToolCallParser::Finish(ReplyDelta& out) {
  if (state_ == State::kInCall) EndCall(out);  // it may lack only its closing tag
  if (!after_call_ || !held_.empty()) Release(out);
}

bool ToolCallParser::IsTag(std::string_view text) const {
  const bool is_tagged = rules_.tool_format == ToolFormat::kHermes || rules_.tool_format == ToolFormat::kQwenXml;
  return is_tagged && (text == kCallOpen || text == kCallClose);
}

void ToolCallParser::SeekTag(char byte, ReplyDelta& out) {
  if (!held_.empty() && !Continues(kCallOpen, held_, byte)) Release(out);
  if (held_.empty() && IsSpace(byte)) {
    gap_ += byte;
    return;
  }
  const bool may_be_tag = Continues(kCallOpen, held_, byte);
  held_ += byte;
  if (!may_be_tag) Release(out);
  if (held_ == kCallOpen) state_ = State::kInCall;
}

void ToolCallParser::SeekObject(char byte, ReplyDelta& out) {
  if (held_.empty() && (IsSpace(byte) || (after_call_ && byte == ';'))) {
    gap_ += byte;
    return;
  }
  const bool may_be_tag = Continues(kPythonTag, held_, byte);
  held_ += byte;
  if (held_ == "{") {
    state_ = State::kInCall;
    depth_ = 1;
  } else if (held_ == kPythonTag) {
    gap_ += std::exchange(held_, {});
  } else if (!may_be_tag) {
    Release(out);
    state_ = State::kOnlyContent;
  }
}

bool ToolCallParser::CallEndsWith(char byte) {
  if (rules_.tool_format == ToolFormat::kQwenXml) {
    absl::string_view call = held_;
    return absl::ConsumeSuffix(&call, kCallClose) &&
           absl::EndsWith(absl::StripTrailingAsciiWhitespace(call), "</function>");
  }
  if (in_string_) {
    // No string holds a raw newline, so a missing quote spoils one call and not those after it.
    in_string_ = byte != '\n' && (escaped_ || byte != '"');
    escaped_ = !escaped_ && byte == '\\';
    return false;
  }
  in_string_ = byte == '"';
  if (rules_.tool_format == ToolFormat::kHermes) return held_.ends_with(kCallClose);
  if (byte == '{') ++depth_;
  return byte == '}' && --depth_ == 0;
}

void ToolCallParser::StreamArguments(ReplyDelta& out) {
  if (held_.size() == kMaxSilentCallBytes && (rules_.parallel_tool_calls || calls_ == 0)) {
    stream_ = ArgumentStream::Open(WithoutOpeningTag(held_), rules_);
    if (stream_) out.call_parts.push_back({.name = stream_->name()});
  }
  if (!stream_) return;
  const std::string_view more = stream_->Advance(WithoutOpeningTag(held_), rules_);
  if (!more.empty()) NextPart(out).arguments += more;
}

void ToolCallParser::EndCall(ReplyDelta& out) {
  const absl::string_view text = absl::StripSuffix(absl::StripPrefix(held_, kCallOpen), kCallClose);
  std::optional<ToolCall> call = ParseToolCall({text.data(), text.size()}, rules_);
  state_ = call || rules_.tool_format != ToolFormat::kLlama3 ? State::kBetweenCalls : State::kOnlyContent;
  const std::optional<ArgumentStream> stream = std::exchange(stream_, std::nullopt);
  if (!call) return Release(out);
  if (rules_.parallel_tool_calls || calls_ == 0) {
    const std::optional<std::string> rest = stream ? stream->Rest(*call) : std::nullopt;
    CallPart& last = rest ? NextPart(out) : out.call_parts.emplace_back(CallPart{.name = call->name});
    last.arguments += rest.value_or(call->arguments);
    last.is_last = true;
    out.tool_calls.push_back(*std::move(call));
    ++calls_;
  }
  gap_.clear();
  held_.clear();
  after_call_ = true;
}

void ToolCallParser::Release(ReplyDelta& out) {
  out.text.append(gap_).append(held_);
  gap_.clear();
  held_.clear();
  after_call_ = false;
}

ReplyParser::ReplyParser(ReplyRules rules)
    : start_(rules.reasoning),
      state_(start_ == ReasoningStart::kNowhere ? State::kContent : State::kStart),
      content_(std::move(rules)) {}

void ReplyParser::Push(std::string_view text, ReplyDelta& out) {
  for (const char byte : text) Push(byte, out);
}

void ReplyParser::Finish(ReplyDelta& out) {
  if (state_ == State::kStart) LeaveStart(out);
  if (!held_.empty()) ReleaseReasoning(out);
  content_.Finish(out);
}

bool ReplyParser::IsTag(std::string_view text) const {
  return (start_ != ReasoningStart::kNowhere && (text == kThinkOpen || text == kThinkClose)) || content_.IsTag(text);
}

void ReplyParser::Push(char byte, ReplyDelta& out) {
  if (state_ == State::kStart) {
    const bool is_gap = held_.empty() && IsSpace(byte);
    const bool may_open = is_gap || Continues(kThinkOpen, held_, byte);
    (is_gap ? gap_ : held_) += byte;
    if (!may_open) return LeaveStart(out);
    if (held_ != kThinkOpen) return;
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
void ReplyParser::LeaveStart(ReplyDelta& out) {
  state_ = start_ == ReasoningStart::kAtOnce ? State::kReasoning : State::kContent;
  const std::string seen = std::exchange(gap_, {}) + std::exchange(held_, {});
  Push(seen, out);
}

void ReplyParser::Reason(char byte, ReplyDelta& out) {
  if (!held_.empty() && !Continues(kThinkClose, held_, byte)) ReleaseReasoning(out);
  if (byte == '\n') {
    if (has_reasoned_) gap_ += byte;
    return;
  }
  const bool may_be_tag = Continues(kThinkClose, held_, byte);
  held_ += byte;
  if (!may_be_tag) ReleaseReasoning(out);
  if (held_ != kThinkClose) return;
  held_.clear();
  state_ = State::kAfterReasoning;
}

void ReplyParser::ReleaseReasoning(ReplyDelta& out) {
  out.reasoning.append(gap_).append(held_);
  gap_.clear();
  held_.clear();
  has_reasoned_ = true;
}

}  // namespace sfi
