#include "worker/cpu/slot.h"

#include <cmath>
#include <utility>

#include "kernels/cpu/sampler.h"
#include "kernels/cpu/vector_math.h"

namespace sfi {
namespace {

// Samples for position `slot.length`, and gives the slot that token unless it is forced. Penalties are counted from
// the tokens each time, so a rejection has nothing to undo.
int32_t ChooseNext(Slot& slot, std::span<const float> logits, bool finite, const uint32_t* mask = nullptr) {
  SlotStart& request = slot.request;
  const std::span<const int32_t> known = std::span(request.tokens).first(slot.length);
  const int32_t choice =
      finite ? SampleToken(logits, {request.sampling, request.logit_biases, request.stop_tokens,
                                    known.first(request.prompt_length), known.subspan(request.prompt_length), mask})
             : 0;
  if (slot.length == std::ssize(request.tokens)) request.tokens.emplace_back();
  if (slot.length >= slot.given_tokens) request.tokens[slot.length] = choice;
  return choice;
}

}  // namespace

void Slot::Draft(std::span<const float> logits) {
  draft_choices.At(length) = ChooseNext(*this, logits, std::isfinite(LogSumExp(logits)));
  ++drafts;
}

std::vector<OutputToken> Slot::Sample(std::span<const float> logits, const OutputToken& first, const uint32_t* masks) {
  const size_t vocab_size = logits.size() / (drafts + 1);
  const int32_t last_length = length;
  std::vector<OutputToken> tokens;
  for (length -= std::exchange(drafts, 0);; ++length) {
    const std::span<const float> own = logits.subspan(tokens.size() * vocab_size, vocab_size);
    const double log_sum = LogSumExp(own);
    const uint32_t* mask =
        masks == nullptr ? nullptr : masks + tokens.size() * MaskWords(static_cast<int32_t>(vocab_size));
    const int32_t choice = ChooseNext(*this, own, std::isfinite(log_sum), mask);
    if (!std::isfinite(log_sum)) return {};

    tokens.push_back(tokens.empty() ? first : OutputToken{.kind = StepKind::kVerified, .context_tokens = length});
    OutputToken& token = tokens.back();
    token.token = request.tokens[length];
    token.sampled_token = choice;
    token.logprob = static_cast<float>(own[token.token] - log_sum);
    token.top_logprobs = TopLogprobs(own, log_sum, request.sampling.top_logprobs);
    if (request.return_logits) token.logits.assign(own.begin(), own.end());
    if (length == last_length ||
        !DraftStands(request.sampling, length, length < given_tokens, draft_choices.At(length), choice)) {
      return tokens;
    }
  }
}

}  // namespace sfi
