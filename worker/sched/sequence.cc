#include "worker/sched/sequence.h"

#include <algorithm>
#include <utility>

#include "common/kv_salt.h"

namespace sfi {
namespace {

void SendNewPages(int32_t slot, const std::vector<int32_t>& pages, int32_t& sent, std::vector<PageAssignment>& out) {
  for (; sent < std::ssize(pages); ++sent) out.push_back({.slot = slot, .index = sent, .page = pages[sent]});
}

int32_t Shortfall(int32_t wanted, const std::vector<int32_t>& held) {
  return std::max(wanted - static_cast<int32_t>(held.size()), 0);
}

SlotStart StartOf(const Sequence& sequence) {
  const TokenRequest& request = sequence.request;
  SlotStart start{.slot = sequence.residency.slot,
                  .tokens = sequence.tokens,
                  .prompt_length = sequence.prompt_length,
                  .prefill_length = sequence.residency.prefill_length,
                  .policy = request.policy,
                  .sampling = request.sampling,
                  .logit_biases = request.logit_biases,
                  .stop_tokens = request.stop_tokens,
                  .return_logits = request.return_logits,
                  .scores_prompt = request.scores_prompt};
  const int32_t produced = sequence.length() - sequence.prompt_length;
  if (produced < std::ssize(request.forced_tokens)) {
    start.tokens.insert(start.tokens.end(), request.forced_tokens.begin() + produced, request.forced_tokens.end());
  }
  return start;
}

}  // namespace

Sequence::Sequence(TokenRequest accepted, int64_t arrival_order)
    : request(std::move(accepted)),
      kv_salt(KvSalt(request)),
      tokens(std::move(request.prompt)),
      prompt_length(length()),
      arrival(arrival_order),
      tier(request.priority) {
  Policy& policy = request.policy;
  if (!policy.Verifies() && !policy.SelectsAt(last_context())) policy = policy.WithDenseDecode();
}

int32_t Sequence::PagesMissingAt(int32_t context) const {
  return Shortfall(PagesFor(context), residency.context_pages) +
         Shortfall(PackedPagesAt(context), residency.packed_pages);
}

int32_t Sequence::PackedPagesWantedAt(int32_t context) const {
  constexpr int32_t kWorthwhileRatio = 8;
  const Policy& policy = request.policy;
  const bool is_long = PagesFor(context) >= kWorthwhileRatio * policy.PackedPages();
  return policy.SelectsAt(context) && (is_long || !policy.Verifies()) ? policy.PackedPages() : 0;
}

int32_t Sequence::PagesWantedAt(int32_t context) const {
  return Shortfall(PagesFor(context), residency.context_pages) +
         Shortfall(PackedPagesWantedAt(context), residency.packed_pages);
}

int32_t Sequence::SurplusPages() const {
  const auto held = static_cast<int32_t>(residency.packed_pages.size());
  return request.policy.Verifies() ? std::max(held - PackedPagesWantedAt(length()), 0) : 0;
}

void Sequence::Grow(int32_t context, absl::FunctionRef<int32_t()> allocate) {
  while (std::ssize(residency.context_pages) < PagesFor(context)) residency.context_pages.push_back(allocate());
  while (std::ssize(residency.packed_pages) < PackedPagesAt(context)) residency.packed_pages.push_back(allocate());
}

Drafter& Sequence::StartDrafter() {
  return residency.drafter ? *residency.drafter : residency.drafter.emplace(request, prompt_length, tokens);
}

std::optional<FinishReason> Sequence::Append(int32_t token) {
  const bool forced = length() - prompt_length < std::ssize(request.forced_tokens);
  tokens.push_back(token);
  if (residency.drafter) residency.drafter->Append(token);
  if (!forced && std::ranges::find(request.stop_tokens, token) != request.stop_tokens.end()) return FinishReason::kStop;
  if (length() == max_length()) return FinishReason::kLength;
  return std::nullopt;
}

void Sequence::SendSlotChanges(StepPlan& plan) {
  if (!std::exchange(residency.started, true)) plan.starts.push_back(StartOf(*this));
  SendNewPages(residency.slot, residency.context_pages, residency.sent_context_pages, plan.context_pages);
  SendNewPages(residency.slot, residency.packed_pages, residency.sent_packed_pages, plan.packed_pages);
}

}  // namespace sfi
