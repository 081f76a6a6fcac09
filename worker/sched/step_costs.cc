#include "worker/sched/step_costs.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "kernels/common/kv_layout.h"

namespace sfi {
namespace {

constexpr int32_t kUncrowdedTokens = 8;  // up to about here, a row's products hide behind its reads
constexpr double kNoise = 0.03;          // of a step's time
constexpr double kDrift = 1e-4;          // the share of the first uncertainty that returns with each step
constexpr double kLeastCorrection = 0.02;
constexpr double kSlownessMemory = 50;  // steps

// What a sparse block saves against a dense one, in keys for each query. Its probes meet every key, but no value.
double KeysSaved(const SparseBlocks& sparse, int32_t block) {
  constexpr double kProbeShare = 0.05;
  return kPageTokens * ((1 - kProbeShare) * sparse.PagesBefore(block) - sparse.PagesRead(block));
}

// A very short chunk costs a read of its context all the same.
double PairsOf(int32_t begin, int32_t end, const SparseBlocks& sparse) {
  constexpr int32_t kFewestQueries = 32;
  const double dense = 0.5 * std::max(end - begin, kFewestQueries) * (end + begin);
  if (sparse.count() == 0) return dense;
  return dense - 0.5 * (sparse.end - sparse.begin) * (KeysSaved(sparse, 0) + KeysSaved(sparse, sparse.count() - 1));
}

// For a device that has not measured its own.
double ReadRate(const WorkerLimits& limits) {
  if (limits.read_bytes_per_s > 0) return limits.read_bytes_per_s;
  return limits.device == Device::kCuda ? 2e12 : 2e10;
}

}  // namespace

void StepLoad::AddDecode(int32_t context, int32_t tokens, bool dense) {
  wide = wide || tokens > 1;
  decode_tokens += tokens;
  (dense ? dense_context : sparse_context) += context;
  shared_context += 1.0 * context * (tokens - 1);
  crowded_context += 1.0 * context * std::max(tokens - kUncrowdedTokens, 0);
}

void StepLoad::AddPrefill(int32_t begin, int32_t end, const SparseBlocks& sparse) {
  prefill_tokens += end - begin;
  prefill_pairs += PairsOf(begin, end, sparse);
}

StepCosts::StepCosts(const WorkerLimits& limits) {
  const bool on_gpu = limits.device == Device::kCuda;
  // How many tokens can use a byte in the time that it takes to read it.
  const double intensity = on_gpu ? 200 : 6;
  const double weights = static_cast<double>(std::max<int64_t>(limits.weight_bytes, 1)) / ReadRate(limits);
  const double context = static_cast<double>(std::max<int64_t>(limits.page_bytes, 1)) / kPageTokens / ReadRate(limits);
  guesses_[kStep] = 1.2 * weights;
  guesses_[kAwaited] = on_gpu ? 80e-6 : 1e-6;
  guesses_[kWide] = 0.1 * weights;
  guesses_[kDense] = context;
  guesses_[kSparse] = 1.3 * context;
  guesses_[kShared] = context * (on_gpu ? 0.01 : 0.3);
  guesses_[kCrowded] = context * 0.02;
  guesses_[kSelecting] = context * (on_gpu ? 0.4 : 1);
  guesses_[kPrefillTokens] = weights / intensity;
  guesses_[kPrefillPairs] = 4 * context / intensity;
  std::fill(guesses_.begin() + kFirstTokenRange, guesses_.end(), weights / intensity);
  corrections_.fill(1);
  for (size_t i = 0; i < kTerms; ++i) {
    for (size_t j = 0; j < kTerms; ++j) covariance_[i][j] = FirstCovariance(i, j);
  }
}

double StepCosts::FirstCovariance(size_t i, size_t j) {
  if (i != j) return 0;
  return i == kStep || i == kDense || i == kSparse ? 0.25 : 2;  // plain reads are the best known
}

int32_t StepCosts::TokensInRange(int32_t tokens, size_t range) {
  const int32_t end = range + 1 < kTokenRanges.size() ? std::min(tokens, kTokenRanges[range + 1]) : tokens;
  return std::max(end - kTokenRanges[range], 0);
}

StepCosts::Terms StepCosts::GuessedSeconds(const StepLoad& load) const {
  Terms terms{1,
              load.awaited ? 1.0 : 0.0,
              load.wide ? 1.0 : 0.0,
              load.dense_context,
              load.sparse_context,
              load.shared_context,
              load.crowded_context,
              load.selecting_context,
              static_cast<double>(load.prefill_tokens),
              load.prefill_pairs};
  for (size_t range = 0; range < kTokenRanges.size(); ++range) {
    terms[kFirstTokenRange + range] = TokensInRange(load.decode_tokens, range);
  }
  std::ranges::transform(terms, guesses_, terms.begin(), std::multiplies());
  return terms;
}

double StepCosts::Seconds(const StepLoad& load) const {
  const Terms terms = GuessedSeconds(load);
  return slowness_ * std::inner_product(terms.begin(), terms.end(), corrections_.begin(), 0.0);
}

void StepCosts::Observe(const StepLoad& load, double seconds) {
  const auto dot = [](const Terms& a, const Terms& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  };
  const Terms terms = GuessedSeconds(load);
  const double expected = dot(terms, corrections_);
  // A step that was held up, or that made a graph, says little about the next. So a large error counts for less.
  observations_ = std::min(observations_ + 1, kSlownessMemory);
  const double most = 1 + kSlownessMemory / observations_ / 2;
  slowness_ *= std::pow(std::clamp(seconds / slowness_ / expected, 1 / most, most), 1 / observations_);
  const double error = std::min(seconds / slowness_ - expected, expected);
  Terms spread{};
  for (size_t i = 0; i < kTerms; ++i) spread[i] = dot(covariance_[i], terms);
  const double variance = dot(terms, spread) + kNoise * kNoise * expected * expected + error * error;
  for (size_t i = 0; i < kTerms; ++i) {
    corrections_[i] = std::max(corrections_[i] + spread[i] * error / variance, kLeastCorrection);
    for (size_t j = 0; j < kTerms; ++j) {
      const double narrowed = covariance_[i][j] - spread[i] * spread[j] / variance;
      covariance_[i][j] = narrowed + kDrift * (FirstCovariance(i, j) - narrowed);
    }
  }
}

double StepCosts::Products(int32_t tokens) const {
  double seconds = Price(kStep);
  for (size_t range = 0; range < kTokenRanges.size(); ++range) {
    seconds += TokensInRange(tokens, range) * Price(kFirstTokenRange + range);
  }
  return seconds;
}

double StepCosts::Prefill(int32_t begin, int32_t end, const SparseBlocks& sparse) const {
  return (end - begin) * Price(kPrefillTokens) + PairsOf(begin, end, sparse) * Price(kPrefillPairs);
}

double StepCosts::Attention(int32_t context, int32_t tokens, bool dense) const {
  return context * (Price(dense ? kDense : kSparse) + (tokens - 1) * Price(kShared) +
                    std::max(tokens - kUncrowdedTokens, 0) * Price(kCrowded));
}

}  // namespace sfi
