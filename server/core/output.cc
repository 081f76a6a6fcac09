#include "server/core/output.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "server/core/request_id.h"

namespace sfi {
namespace {

std::vector<std::string> StopsOfKind(std::vector<std::string> stops, bool with_tag) {
  std::erase_if(stops, [&](const std::string& stop) { return MentionsTag(stop) != with_tag; });
  return stops;
}

ReplyRules ParserRules(const OutputRules& rules) {
  ReplyRules reply = rules.reply;
  if (rules.schemas) reply.parameter_fits = std::bind_front(&ReplySchemas::ParameterFits, rules.schemas);
  return reply;
}

}  // namespace

OutputBuilder::OutputBuilder(OutputRules rules)
    : markup_stops_(StopsOfKind(rules.stop_strings, /*with_tag=*/true), rules.includes_stop),
      answer_stops_(StopsOfKind(rules.stop_strings, /*with_tag=*/false), rules.includes_stop),
      parser_(ParserRules(rules)),
      rules_(std::move(rules)),
      usage_{.prompt_tokens = rules_.prompt_tokens} {
  if (rules_.tokenizer != nullptr) {
    detokenizer_.emplace(*rules_.tokenizer, rules_.skip_special_tokens, rules_.continues_text);
  }
  delta_.prompt = std::move(rules_.returned_prompt);
  if (rules_.echoed_token) delta_.tokens.push_back({.id = *rules_.echoed_token});
}

std::span<const OutputToken> OutputBuilder::Add(const RequestUpdate& update) {
  if (update.cached_tokens) usage_.cached_tokens = *update.cached_tokens;
  std::optional<int32_t> stop_token;
  size_t used = 0;
  while (used < update.tokens.size() && !Stopped()) {
    const OutputToken& token = update.tokens[used++];
    AddToken(token);
    if (update.finish == FinishReason::kStop && used == update.tokens.size()) stop_token = token.token;
    // Under a schema a stop token comes after the whole value, which its text would spoil.
    const bool has_text = !stop_token || (rules_.includes_stop && !IsEndToken(*stop_token) && !rules_.schemas);
    if (has_text && detokenizer_) AddText(TextOf(token.token, *detokenizer_));
  }
  if (Stopped() || update.finish == FinishReason::kStop) {
    Complete(FinishReason::kStop, stop_token);
  } else if (update.finish == FinishReason::kLength) {
    Complete(FinishReason::kLength, std::nullopt);
  }
  if (rules_.schemas) CheckSchemas();
  return std::span(update.tokens).first(used);
}

OutputDelta OutputBuilder::Take() {
  if (delta_.empty()) return {};
  untaken_bytes_ = 0;
  delta_.usage_so_far = usage_;
  return std::exchange(delta_, {});
}

void OutputBuilder::AddToken(const OutputToken& token) {
  GeneratedToken generated{.id = token.token, .step = token.kind, .top_logprobs = token.top_logprobs};
  if (rules_.logprobs) generated.logprob = token.logprob;
  if (usage_.completion_tokens < rules_.forced_tokens) generated.sampled_id = token.sampled_token;
  delta_.tokens.push_back(std::move(generated));
  untaken_bytes_ += sizeof(GeneratedToken) + token.top_logprobs.size() * sizeof(TokenLogprob);

  ++usage_.completion_tokens;
  if (IsSlow(token.kind)) ++usage_.slow_steps;
  usage_.fast_steps += token.FastSteps();
}

std::string OutputBuilder::TextOf(int32_t token, Detokenizer& detokenizer) const {
  const std::string_view bytes = rules_.tokenizer->TokenBytes(token);
  const bool is_special_tag = rules_.tokenizer->IsSpecial(token) && parser_.IsTag(bytes);
  return is_special_tag ? detokenizer.Finish().append(bytes) : detokenizer.Push(token);
}

void OutputBuilder::AddText(const std::string& text) {
  if (!rules_.stop_strings.empty() && usage_.completion_tokens > rules_.min_tokens) {
    return Parse(markup_stops_.Push(text));
  }
  ReplyEvents events;
  parser_.Push(text, events);
  for (ReplyEvent& event : events) Emit(std::move(event));
}

// A byte at a time, so that nothing after a stop string is parsed.
void OutputBuilder::Parse(std::string_view text) {
  for (size_t at = 0; at < text.size() && !answer_stops_.stopped(); ++at) {
    ReplyEvents events;
    parser_.Push(text.substr(at, 1), events);
    EmitUntilStopString(std::move(events));
  }
}

// Only content passes through the stop strings, and no stop string spans a call.
void OutputBuilder::EmitUntilStopString(ReplyEvents events) {
  for (ReplyEvent& event : events) {
    if (answer_stops_.stopped()) return;
    if (auto* content = std::get_if<Content>(&event)) content->text = answer_stops_.Push(content->text);
    if (std::holds_alternative<CallPart>(event)) Emit(Content{answer_stops_.Finish()});
    Emit(std::move(event));
  }
}

void OutputBuilder::Emit(ReplyEvent event) {
  if (auto* part = std::get_if<CallPart>(&event); part != nullptr && !part->name.empty()) {
    part->id = call_id_ = RandomId("call_");
  } else if (auto* call = std::get_if<ToolCall>(&event)) {
    call->id = call_id_;
    ++calls_;
    if (rules_.schemas) failure_.Update(rules_.schemas->CheckCall(*call));
  } else if (auto* content = std::get_if<Content>(&event); content != nullptr && rules_.schemas) {
    if (rules_.schemas->answer) answer_ += content->text;
  }
  if (SizeOf(event) > 0) {
    const int32_t tokens = usage_.completion_tokens - std::exchange(emitted_tokens_, usage_.completion_tokens);
    if (std::holds_alternative<Reasoning>(event)) usage_.reasoning_tokens += tokens;
  }
  untaken_bytes_ += SizeOf(event);
  Append(delta_.events, std::move(event));
}

bool OutputBuilder::IsEndToken(int32_t token) const { return std::ranges::count(rules_.end_tokens, token) > 0; }

// An answer that was cut short, by its length or a stop string, is not checked. A failure drops the untaken output.
void OutputBuilder::CheckSchemas() {
  if (completed_ == FinishReason::kStop && !Stopped()) failure_.Update(rules_.schemas->CheckEnd(answer_, calls_));
  if (failure_.ok()) return;
  completed_.reset();
  delta_ = {};
  untaken_bytes_ = 0;
}

void OutputBuilder::Complete(FinishReason reason, std::optional<int32_t> stop_token) {
  if (detokenizer_ && !Stopped()) AddText(detokenizer_->Finish());
  Parse(markup_stops_.Finish());
  const bool stopped_by_itself = stop_token && IsEndToken(*stop_token);
  if (!answer_stops_.stopped()) {
    ReplyEvents events;
    parser_.Finish(events, stopped_by_itself);
    EmitUntilStopString(std::move(events));
  }
  Emit(Content{answer_stops_.Finish()});

  Completion completion{.reason = reason, .usage = usage_};
  if (Stopped()) {
    completion.reason = FinishReason::kStop;
    completion.stopped_by = std::string((answer_stops_.stopped() ? answer_stops_ : markup_stops_).matched());
  } else if (stop_token) {
    completion.stopped_by = *stop_token;
  }
  completion.calls_tools = completion.reason == FinishReason::kStop && calls_ > 0;
  completed_ = completion.reason;
  delta_.completion = std::move(completion);
}

}  // namespace sfi
