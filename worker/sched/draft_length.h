#pragma once

#include <cstdint>

namespace sfi {

// How many tokens a request should draft before it verifies, from how its recent drafts fared.
class DraftLength {
 public:
  // A verify row has accepted the first `accepted` of its `drafts`.
  void Record(int32_t drafts, int32_t accepted) {
    if (drafts == 0) return;
    // Drafts after the first rejected one say nothing: they followed a wrong token.
    accepted_ = accepted_ * kMemory + accepted;
    judged_ = judged_ * kMemory + accepted + (accepted < drafts ? 1 : 0);
  }

  // From 1, which keeps the estimate alive, to `most`.
  int32_t Choose(int32_t most) const {
    const double acceptance = accepted_ / judged_;
    int32_t length = 1;
    for (double chance = acceptance * acceptance; length < most && chance >= kWorthDrafting; chance *= acceptance) {
      ++length;
    }
    return length;
  }

 private:
  static constexpr double kMemory = 0.9;  // the weight that a verify row leaves to those before it
  // A draft pays if its chance to stand is above a fast step's share of the mean cost of a token. That share is about
  // this in contexts long enough for drafting to pay at all, and the optimum is flat.
  static constexpr double kWorthDrafting = 1.0 / 3;

  // A request starts as if nine of ten drafts had stood.
  double accepted_ = 9;
  double judged_ = 10;
};

}  // namespace sfi
