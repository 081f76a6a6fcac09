#include "server/parse/tool_call_parser.h"

#include <algorithm>
#include <vector>

#include "server/parse/cursor.h"

namespace sfi {

ToolCallParser::ToolCallParser(std::shared_ptr<const ReplyRules> rules)
    : rules_(std::move(rules)),
      format_(&CallFormatOf(rules_->tool_format)),
      trailing_(rules_),
      expects_object_(!format_->is_tagged) {}

void ToolCallParser::Push(char byte, ReplyEvents& out) {
  if (format_->id == ToolFormat::kNone) {
    Append(out, Content{{byte}});
  } else {
    trailing_.Push(
        byte, [this] { return Openings(); }, [&](char passed) { Read(passed, out); });
  }
}

void ToolCallParser::Finish(bool stopped_by_itself, ReplyEvents& out) {
  std::vector<ToolCall> recovered = trailing_.Finish(stopped_by_itself, [&](char passed) { Read(passed, out); });
  // What one call gives back may begin another.
  while (call_) CloseCall(stopped_by_itself, out);
  if (!held_.empty() || (!after_call_ && recovered.empty())) Release(out);
  for (ToolCall& call : recovered) Add(std::move(call), out);
}

void ToolCallParser::Add(ToolCall call, ReplyEvents& out) {
  const std::optional<ArgumentStream> stream = std::exchange(stream_, std::nullopt);
  gap_.clear();
  after_call_ = true;
  if (!rules_->parallel_tool_calls && calls_ > 0) return;
  const std::optional<std::string> rest = stream ? stream->Rest(call) : std::nullopt;
  Append(out, CallPart{.name = rest ? "" : call.name, .arguments = rest.value_or(call.arguments), .is_last = true});
  Append(out, std::move(call));
  ++calls_;
}

void ToolCallParser::CloseCall(bool stopped_by_itself, ReplyEvents& out) {
  call_->Finish(stopped_by_itself);
  EndCall(out);
}

bool ToolCallParser::IsTag(std::string_view text) const { return std::ranges::count(format_->tags, text) > 0; }

void ToolCallParser::BeginCall(std::string_view opening) {
  call_ = format_->make_reader(*rules_, opening, /*is_enforced=*/rules_->parameter_fits != nullptr);
}

// A tagged call in code is a quotation. But if it follows other code and ends the reply, the model only forgot to close
// the fence.
TrailingCalls::Openings ToolCallParser::Openings() const {
  if (call_ || expects_object_) return {};
  const CodeQuotes::Place place = quotes_.place();
  return {.tagged = place == CodeQuotes::Place::kCode && format_->is_tagged,
          .bare = place == CodeQuotes::Place::kProse};
}

void ToolCallParser::Read(char byte, ReplyEvents& out) {
  if (call_) {
    call_->Push(byte) == CallState::kOpen ? StreamArguments(out) : EndCall(out);
  } else {
    expects_object_ ? SeekObject(byte, out) : SeekTag(byte, out);
    quotes_.Push(byte);
  }
}

void ToolCallParser::SeekTag(char byte, ReplyEvents& out) {
  if (!held_.empty() && !Continues(format_->open, held_, byte)) Release(out);
  if (held_.empty() && IsSpace(byte)) {
    gap_ += byte;
    return;
  }
  const bool may_be_tag =
      format_->is_tagged && Continues(format_->open, held_, byte) && quotes_.place() <= CodeQuotes::Place::kIndented;
  held_ += byte;
  if (!may_be_tag) Release(out);
  if (held_ == format_->open) BeginCall(std::exchange(held_, {}));
}

void ToolCallParser::SeekObject(char byte, ReplyEvents& out) {
  if (held_.empty() && (IsSpace(byte) || (after_call_ && byte == ';'))) {
    gap_ += byte;
    return;
  }
  if (held_.empty() && byte == '{') {
    BeginCall("");
    call_->Push(byte);
    return;
  }
  expects_object_ = Continues(format_->open, held_, byte);
  held_ += byte;
  if (held_ == format_->open) gap_ += std::exchange(held_, {});
  if (!expects_object_) Release(out);
}

void ToolCallParser::StreamArguments(ReplyEvents& out) {
  if (call_->text().size() == kMaxSilentCallBytes && (rules_->parallel_tool_calls || calls_ == 0)) {
    stream_ = ArgumentStream::Open(*call_, *rules_);
    if (stream_) Append(out, CallPart{.name = stream_->name()});
  }
  if (stream_) Append(out, CallPart{.arguments = std::string(stream_->Advance(*call_, *rules_))});
}

void ToolCallParser::EndCall(ReplyEvents& out) {
  const std::unique_ptr<CallReader> ended = std::move(call_);
  if (stream_) Append(out, CallPart{.arguments = std::string(stream_->Advance(*ended, *rules_))});
  std::optional<ToolCall> call = ended->Parse();
  if (call && stream_ && !stream_->Rest(*call)) call.reset();
  call ? Add(*std::move(call), out) : GiveUpCall(*ended, out);

  if (ended->shares_tag()) {
    if (!after_call_) gap_ += ended->text_after();
    BeginCall("");
  } else {
    for (const char byte : ended->text_after()) Read(byte, out);
  }
  for (const char byte : ended->next_opening()) Read(byte, out);
}

// Each byte reaches the client once: in the parts that a stream has begun, or else as content.
void ToolCallParser::GiveUpCall(const CallReader& call, ReplyEvents& out) {
  const std::optional<ArgumentStream> stream = std::exchange(stream_, std::nullopt);
  expects_object_ = false;
  held_ = call.text();
  if (stream && rules_->streams_calls) {
    ArgumentStream::Unsent unsent = stream->Abandon(call);
    Append(out, CallPart{.arguments = std::move(unsent.arguments)});
    held_ = std::move(unsent.text);
    gap_.clear();
  }
  Release(out);
}

void ToolCallParser::Release(ReplyEvents& out) {
  Append(out, Content{gap_ + held_});
  gap_.clear();
  held_.clear();
  after_call_ = false;
}

}  // namespace sfi
