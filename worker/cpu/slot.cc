#include "worker/cpu/slot.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "kernels/cpu/sampler.h"
#include "kernels/cpu/vector_math.h"

namespace sfi {
namespace {

// Penalties are counted from the tokens each time, so a rejection has nothing to undo.
Choice ChooseAt(const SlotStart& request, int32_t position, std::span<const float> logits, double log_sum,
                const uint32_t* mask = nullptr) {
  if (!std::isfinite(log_sum)) return {};
  const std::span<const int32_t> known = std::span(request.tokens).first(position);
  const int32_t in_prompt = Min(position, request.prompt_length);
  return Choose(logits, {request.sampling, request.logit_biases, request.stop_tokens, known.first(in_prompt),
                         known.subspan(in_prompt), mask});
}

void PlaceUnlessForced(Slot& slot, int32_t position, int32_t token) {
  if (position < slot.given_tokens) return;
  if (position == std::ssize(slot.request.tokens)) slot.request.tokens.emplace_back();
  slot.request.tokens[position] = token;
}

}  // namespace

void Slot::PlaceDrafts(std::span<const int32_t> drafts) {
  int32_t position = length;
  for (const int32_t draft : drafts) PlaceUnlessForced(*this, ++position, draft);
}

std::vector<Choice> Slot::Draft(std::span<const float> logits, const DecodeRole& role) const {
  const size_t vocab_size = logits.size() / role.NumTokens();
  std::vector<Choice> choices;
  choices.reserve(role.NumTokens());
  for (int32_t i = 0; i < role.NumTokens(); ++i) {
    const std::span<const float> own = logits.subspan(i * vocab_size, vocab_size);
    choices.push_back(ChooseAt(request, length + role.skipped + i + 1, own, LogSumExp(own)));
  }
  return choices;
}

std::vector<OutputToken> Slot::Sample(std::span<const float> logits, std::span<const int32_t> drafts,
                                      const OutputToken& first, const uint32_t* masks) {
  const size_t vocab_size = logits.size() / (drafts.size() + 1);
  std::vector<OutputToken> tokens;
  for (size_t i = 0;; ++i, ++length) {
    const std::span<const float> own = logits.subspan(i * vocab_size, vocab_size);
    const double log_sum = LogSumExp(own);
    const uint32_t* mask = masks == nullptr ? nullptr : masks + i * MaskWords(static_cast<int32_t>(vocab_size));
    const int32_t choice = ChooseAt(request, length, own, log_sum, mask).token;
    PlaceUnlessForced(*this, length, choice);
    if (!std::isfinite(log_sum)) return {};

    tokens.push_back(i == 0 ? first : OutputToken{.kind = StepKind::kVerified, .context_tokens = length});
    OutputToken& token = tokens.back();
    token.token = request.tokens[length];
    token.sampled_token = choice;
    token.logprob = static_cast<float>(own[token.token] - log_sum);
    token.top_logprobs = TopLogprobs(own, log_sum, request.sampling.top_logprobs);
    if (request.return_logits) token.logits.assign(own.begin(), own.end());
    if (i == drafts.size() || !DraftStands(drafts[i], choice)) return tokens;
  }
}

std::vector<OutputToken> Slot::Score(std::span<const float> logits, int32_t count) {
  const size_t vocab_size = logits.size() / count;
  const int32_t end = length;
  std::vector<OutputToken> scores;
  for (int32_t i = 0; i < count; ++i) {
    length = end - count + i + 1;
    const OutputToken how{.kind = StepKind::kPrefill, .context_tokens = length, .tokens_read = end};
    std::ranges::move(Sample(logits.subspan(i * vocab_size, vocab_size), {}, how, nullptr), std::back_inserter(scores));
  }
  if (std::ssize(scores) < count) scores.clear();
  return scores;
}

}  // namespace sfi
