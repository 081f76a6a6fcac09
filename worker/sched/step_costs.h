#pragma once

#include <array>
#include <cstdint>

#include "common/worker_options.h"
#include "kernels/common/sparse_prefill.h"

namespace sfi {

// The features of a step that its time depends on. Contexts are in tokens, summed over the rows.
struct StepLoad {
  void AddDecode(int32_t context, int32_t tokens, bool dense);
  void AddPrefill(int32_t begin, int32_t end, const SparseBlocks& sparse);

  bool awaited = false;  // the device was idle while the host planned it
  bool wide = false;     // a decode row has several tokens
  int32_t decode_tokens = 0;
  double dense_context = 0;
  double sparse_context = 0;
  double shared_context = 0;   // a row's context times its tokens after the first
  double crowded_context = 0;  // the same, for its tokens past kUncrowdedTokens
  double selecting_context = 0;
  int32_t prefill_tokens = 0;
  double prefill_pairs = 0;  // of a query and a key
};

// Predicts the time of a step as a linear function of its StepLoad. The coefficients start from the device's memory
// bandwidth and the model's size, and a Kalman filter corrects each by the measured step times. All times are in
// seconds.
class StepCosts {
 public:
  explicit StepCosts(const WorkerLimits& limits);

  void Observe(const StepLoad& load, double seconds);
  double Seconds(const StepLoad& load) const;

  // The time of a step with `tokens` decode tokens, without their attention.
  double Products(int32_t tokens) const;
  // What a row of `tokens` tokens adds to a step for its attention.
  double Attention(int32_t context, int32_t tokens, bool dense) const;
  // What the chunk [begin, end) adds to a step.
  double Prefill(int32_t begin, int32_t end, const SparseBlocks& sparse) const;
  double Selection(int32_t context) const { return context * Price(kSelecting); }
  double Awaiting() const { return Price(kAwaited); }
  double Widening() const { return Price(kWide); }

 private:
  // The matrix products use different kernels as the batch grows, so each range of tokens has its own coefficient.
  static constexpr std::array<int32_t, 7> kTokenRanges = {0, 16, 32, 48, 64, 128, 256};
  enum Term : uint8_t {
    kStep,
    kAwaited,
    kWide,
    kDense,
    kSparse,
    kShared,
    kCrowded,
    kSelecting,
    kPrefillTokens,
    kPrefillPairs,
    kFirstTokenRange,
  };
  static constexpr size_t kTerms = kFirstTokenRange + kTokenRanges.size();
  using Terms = std::array<double, kTerms>;

  static int32_t TokensInRange(int32_t tokens, size_t range);
  static double FirstCovariance(size_t i, size_t j);
  double Price(size_t term) const { return slowness_ * guesses_[term] * corrections_[term]; }
  Terms GuessedSeconds(const StepLoad& load) const;

  Terms guesses_{};      // each term's price before any step
  Terms corrections_{};  // the filter's state: a factor on each
  std::array<Terms, kTerms> covariance_{};
  // A factor on all terms, for the speed of the device and whoever else uses it. It may be far from 1.
  double slowness_ = 1;
  double observations_ = 0;
};

}  // namespace sfi
