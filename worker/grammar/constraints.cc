#include "worker/grammar/constraints.h"

#include <xgrammar/matcher.h>

#include <algorithm>
#include <ctime>
#include <list>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/thread_pool.h"
#include "worker/grammar/grammar_cache.h"

namespace sfi {
namespace {

constexpr int32_t kMaxMaskThreads = 8;
constexpr double kMasksOfCredit = 40;  // how far a request may run ahead of GrammarOptions::mask_seconds

double ThreadSeconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

absl::Status Unenforceable(const std::string& field, const absl::Status& cause) {
  return {cause.code(), absl::StrCat(field, " cannot be enforced: ", cause.message())};
}

struct Held {
  TokenRequest request;
  std::shared_ptr<const Compilation> compilation;  // null once cancelled
};

struct Followed {
  xgrammar::GrammarMatcher matcher;
  std::string field;
  std::vector<int32_t> unmatched;  // output that the matcher has not seen
  double debt_seconds = 0;

  absl::Status Fill(std::span<uint32_t> mask, double mask_seconds) try {
    const double began = ThreadSeconds();
    for (const int32_t token : std::exchange(unmatched, {})) {
      if (!matcher.AcceptToken(token))
        return absl::InvalidArgumentError(absl::StrCat("the forced token ", token, " breaks it"));
    }
    int64_t words = std::ssize(mask);
    DLTensor tensor{
        .data = mask.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
    matcher.FillNextTokenBitmask(&tensor);
    if (std::ranges::count(mask, 0U) == words) return absl::InvalidArgumentError("no token can continue the output");
    // Every other request of the step waits for this.
    debt_seconds = std::max(debt_seconds + ThreadSeconds() - began - mask_seconds, 0.0);
    if (debt_seconds <= kMasksOfCredit * mask_seconds) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat("it is too slow, at over ", mask_seconds * 1e3, " ms a token"));
  } catch (const std::exception& error) {
    return absl::InvalidArgumentError(error.what());
  }
};

}  // namespace

struct Constraints::Impl {
  Impl(GrammarOptions own, std::function<void()> wake) : options(std::move(own)), cache(options, std::move(wake)) {}

  const GrammarOptions options;
  GrammarCache cache;
  std::list<Held> held;
  std::unordered_map<RequestId, Followed> followed;
  ThreadPool threads{std::clamp(static_cast<int32_t>(std::thread::hardware_concurrency()) / 4, 1, kMaxMaskThreads)};
};

Constraints::Constraints(GrammarOptions options, std::function<void()> wake)
    : impl_(std::make_unique<Impl>(std::move(options), std::move(wake))) {}

Constraints::~Constraints() = default;

void Constraints::Add(TokenRequest request) {
  std::shared_ptr<const Compilation> compilation = impl_->cache.Get(request.grammar);
  impl_->held.push_back({std::move(request), std::move(compilation)});
}

void Constraints::Cancel(RequestId id) {
  for (Held& held : impl_->held) {
    if (held.request.id == id) held.compilation.reset();
  }
}

std::vector<std::pair<TokenRequest, absl::Status>> Constraints::TakeReady() {
  std::vector<std::pair<TokenRequest, absl::Status>> ready;
  for (auto held = impl_->held.begin(); held != impl_->held.end();) {
    auto& [request, compilation] = *held;
    if (compilation && !compilation->done) {
      ++held;
      continue;
    }
    absl::Status status = absl::CancelledError();
    if (compilation) status = Unenforceable(request.grammar.field, compilation->grammar.status());
    if (status.ok()) {
      xgrammar::GrammarMatcher matcher(*compilation->grammar, request.stop_tokens);
      impl_->followed.emplace(request.id, Followed{std::move(matcher), request.grammar.field});
    }
    ready.emplace_back(std::move(request), std::move(status));
    held = impl_->held.erase(held);
  }
  return ready;
}

void Constraints::Observe(std::span<const RequestUpdate> updates) {
  if (impl_->followed.empty()) return;
  for (const RequestUpdate& update : updates) {
    const auto entry = impl_->followed.find(update.id);
    if (entry == impl_->followed.end()) continue;
    for (const OutputToken& token : update.tokens) entry->second.unmatched.push_back(token.token);
    if (update.finish) impl_->followed.erase(entry);
  }
}

std::vector<std::pair<RequestId, absl::Status>> Constraints::FillMasks(std::span<const RequestId> ids,
                                                                       std::vector<uint32_t>& masks) {
  const size_t words = MaskWords(impl_->options.vocab_size);
  masks.resize(ids.size() * words);
  std::vector<std::pair<RequestId, absl::Status>> failures(ids.size());
  impl_->threads.ForEach(static_cast<int32_t>(ids.size()), [&](int32_t row) {
    const std::span mask = std::span(masks).subspan(row * words, words);
    if (const auto entry = impl_->followed.find(ids[row]); entry != impl_->followed.end()) {
      const absl::Status filled = entry->second.Fill(mask, impl_->options.mask_seconds);
      if (filled.ok()) return;
      failures[row] = {ids[row], Unenforceable(entry->second.field, filled)};
    }
    std::ranges::fill(mask, ~0U);
  });
  std::erase_if(failures, [](const auto& failure) { return failure.second.ok(); });
  return failures;
}

}  // namespace sfi
