#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/generation.h"
#include "worker/sched/copy_finder.h"
#include "worker/sched/draft_odds.h"
#include "worker/step/masked_row.h"
#include "worker/step/step_plan.h"

namespace sfi {

// A draft that needs no draft step: it is copied from an earlier match, or forced by the grammar.
struct Guess {
  int32_t token = 0;
  double chance = 0;  // that it is accepted, given that those before it are
  // For a token that the grammar forces, the shorter tokens that fit too. A draft step may replace it only with one of
  // these.
  std::optional<std::vector<int32_t>> alternatives;
};

// The speculative decoding state of one running request: its drafts since its last verify row, the age and size of its
// selection, and its acceptance statistics.
class Drafter {
 public:
  // `request` outlives it. `tokens` are its prompt and its output so far.
  Drafter(const TokenRequest& request, int32_t prompt_length, std::span<const int32_t> tokens);

  // Up to `most` tokens that could follow the drafts.
  std::vector<Guess> Guesses(int32_t most, std::span<const DictatedToken> dictated);
  // The row that forwards the drafts and then `guesses`.
  DecodeRole Role(DecodeMode mode, std::span<const Guess> guesses) const;

  // CommitDraft and CommitVerify take the result of a row that Role made. CommitVerify writes the draft counts into
  // `tokens`, and the caller then passes each token that it keeps to Append.
  void CommitDraft(std::span<const Guess> guesses, const RowResult& result);
  void CommitVerify(const DecodeRole& role, std::span<OutputToken> tokens);
  void Append(int32_t token);
  void DropSelection() { selected_at_ = 0; }

  int32_t num_drafts() const { return static_cast<int32_t>(drafts_.size()); }
  std::vector<int32_t> DraftTokens() const;
  int32_t draft_steps() const { return draft_steps_; }
  // The probability that all the drafts are accepted.
  double chance() const { return drafts_.empty() ? 1 : drafts_.back().chance; }
  bool has_drafted_stop() const { return !drafts_.empty() && Stops(drafts_.back().token, NextPosition() - 1); }
  const DraftOdds& odds() const { return odds_; }
  const Backoff& backoff() const { return backoff_; }

  bool has_selection() const { return selected_at_ > 0; }
  int32_t selection_age() const { return length_ - selected_at_; }
  int32_t selection_scale() const { return scale_; }
  bool missed_since_selection() const { return missed_since_selection_; }

 private:
  struct Draft {
    int32_t token;
    double chance;                // that it and all drafts before it are accepted
    std::optional<float> margin;  // if a fast step chose it
  };

  int32_t NextPosition() const { return length_ + num_drafts(); }
  std::optional<int32_t> ForcedAt(int32_t position) const;
  bool Stops(int32_t token, int32_t position) const;
  bool IsScripted(int32_t position) const;
  Choice AsScripted(Choice choice, int32_t position) const;
  void Push(int32_t token, double chance, std::optional<float> margin);

  const TokenRequest* request_;
  int32_t prompt_length_;
  int32_t length_;  // without the drafts
  std::vector<Draft> drafts_;
  int32_t draft_steps_ = 0;
  int32_t draft_tokens_read_ = 0;
  CopyFinder copies_;
  DraftOdds odds_;
  Backoff backoff_{/*forgiven=*/1};  // ticks with each token

  int32_t selected_at_ = 0;
  int32_t scale_ = 1;
  bool missed_since_selection_ = false;
};

}  // namespace sfi
