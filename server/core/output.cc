#include "server/core/output.h"

#include <random>
#include <utility>

#include "absl/strings/str_cat.h"

namespace sfi {

std::string RandomId(const char* prefix) {
  thread_local std::random_device source;
  std::string id = prefix;
  for (int word = 0; word < 4; ++word) absl::StrAppend(&id, absl::Hex(source(), absl::kZeroPad8));
  return id;
}

OutputBuilder::OutputBuilder(OutputRules rules)
    : stop_strings_(rules.stop_strings),
      parser_(rules.reply),
      rules_(std::move(rules)),
      usage_{.prompt_tokens = rules_.prompt_tokens} {
  if (rules_.tokenizer != nullptr) {
    detokenizer_.emplace(*rules_.tokenizer, rules_.skip_special_tokens, rules_.continues_text);
  }
  if (rules_.echoed_token) delta_.tokens.push_back({.id = *rules_.echoed_token});
}

std::span<const OutputToken> OutputBuilder::Add(const RequestUpdate& update) {
  if (update.cached_tokens) usage_.cached_tokens = *update.cached_tokens;
  std::optional<int32_t> stop_token;
  size_t used = 0;
  while (used < update.tokens.size() && !stop_strings_.stopped()) {
    const OutputToken& token = update.tokens[used++];
    AddToken(token);
    if (update.finish == FinishReason::kStop && used == update.tokens.size()) {
      stop_token = token.token;
    } else if (detokenizer_) {
      AddText(TextOf(token.token, *detokenizer_));
    }
  }
  if (stop_strings_.stopped() || update.finish == FinishReason::kStop) {
    Complete(FinishReason::kStop, stop_token);
  } else if (update.finish == FinishReason::kLength) {
    Complete(FinishReason::kLength, std::nullopt);
  }
  return std::span(update.tokens).first(used);
}

OutputDelta OutputBuilder::Take() {
  token_bytes_ = 0;
  delta_.usage_so_far = usage_;
  auto call = delta_.tool_calls.begin();
  for (CallPart& part : delta_.call_parts) {
    if (!part.name.empty()) part.id = call_id_ = RandomId("call_");
    if (part.is_last) (call++)->id = call_id_;
  }
  return std::exchange(delta_, {});
}

size_t OutputBuilder::untaken_bytes() const {
  size_t bytes = token_bytes_ + delta_.text.size() + delta_.reasoning.size();
  for (const CallPart& part : delta_.call_parts) bytes += 2 * part.arguments.size();  // the whole call repeats them
  return bytes;
}

void OutputBuilder::AddToken(const OutputToken& token) {
  GeneratedToken generated{.id = token.token, .step = token.kind, .top_logprobs = token.top_logprobs};
  if (rules_.logprobs) generated.logprob = token.logprob;
  if (usage_.completion_tokens < rules_.forced_tokens) generated.sampled_id = token.sampled_token;
  delta_.tokens.push_back(std::move(generated));
  token_bytes_ += sizeof(GeneratedToken) + token.top_logprobs.size() * sizeof(TokenLogprob);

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
  parser_.Push(usage_.completion_tokens <= rules_.min_tokens ? text : stop_strings_.Push(text), delta_);
}

void OutputBuilder::Complete(FinishReason reason, std::optional<int32_t> stop_token) {
  if (detokenizer_ && !stop_strings_.stopped()) AddText(detokenizer_->Finish());
  Completion completion{.reason = reason, .usage = usage_};
  if (stop_strings_.stopped()) {
    completion.reason = FinishReason::kStop;
    completion.stopped_by = std::string(stop_strings_.matched());
  } else {
    parser_.Push(stop_strings_.Finish(), delta_);
    if (stop_token) completion.stopped_by = *stop_token;
  }
  parser_.Finish(delta_);
  completion.calls_tools = completion.reason == FinishReason::kStop && parser_.calls() > 0;
  completed_ = completion.reason;
  delta_.completion = std::move(completion);
}

}  // namespace sfi
