#include "worker/sched/drafter.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace sfi {
namespace {

constexpr double kDictatedChance = 0.9;  // the model may cut the same text into other tokens
constexpr double kTrustedCopy = 0.4;
constexpr double kLeastChance = 0.08;    // of a guess and those before it
constexpr float kScriptedMargin = 0.5F;  // a middling one, for a forced acceptance

}  // namespace

Drafter::Drafter(const TokenRequest& request, int32_t prompt_length, std::span<const int32_t> tokens)
    : request_(&request),
      prompt_length_(prompt_length),
      length_(static_cast<int32_t>(tokens.size())),
      copies_(tokens) {}

std::optional<int32_t> Drafter::ForcedAt(int32_t position) const {
  if (position - prompt_length_ >= std::ssize(request_->forced_tokens)) return std::nullopt;
  return request_->forced_tokens[position - prompt_length_];
}

bool Drafter::Stops(int32_t token, int32_t position) const {
  return !ForcedAt(position) && std::ranges::find(request_->stop_tokens, token) != request_->stop_tokens.end();
}

// A benchmark with random weights says how its drafts fare. There a draft stands if it is the forced token.
bool Drafter::IsScripted(int32_t position) const {
  return ForcedAt(position) && (request_->sampling.forced_acceptance >= 0 || !request_->replayed_drafts.empty());
}

Choice Drafter::AsScripted(Choice choice, int32_t position) const {
  if (!IsScripted(position)) return choice;
  const auto bits = static_cast<uint32_t>(MixBits(NoiseKey(request_->sampling.seed, position)) >> 40U);
  DraftOutcome outcome{kScriptedMargin, static_cast<float>(bits) * 0x1p-24F < request_->sampling.forced_acceptance};
  if (!request_->replayed_drafts.empty()) outcome = request_->replayed_drafts[position - prompt_length_];
  return {outcome.stands ? request_->forced_tokens[position - prompt_length_] : kFallingDraft, outcome.margin};
}

std::vector<Guess> Drafter::Guesses(int32_t most, std::span<const DictatedToken> dictated) {
  std::vector<Guess> guesses;
  double chance = 1;
  for (int32_t i = 0; i < most && chance >= kLeastChance; ++i) {
    if (i > 0) copies_.PushDraft(guesses.back().token);
    const bool can_copy = copies_.match().length > 0;
    Guess guess = can_copy ? Guess{copies_.Foretell(), odds_.OfCopy(copies_.match())} : Guess{};
    if (i < std::ssize(dictated)) {
      // A copy that fits knows better how the model cuts this text.
      const DictatedToken& own = dictated[i];
      if (guess.chance > kTrustedCopy && std::ranges::count(own.shorter, guess.token) > 0) dictated = {};
      const bool copies = dictated.empty() || guess.token == own.token;
      guess = {copies ? guess.token : own.token, std::max(copies ? guess.chance : 0, kDictatedChance), own.shorter};
    } else if (!can_copy) {
      break;
    }
    if (Stops(guess.token, NextPosition() + i)) break;
    chance *= guess.chance;
    guesses.push_back(std::move(guess));
  }
  copies_.KeepDrafts(num_drafts());
  return guesses;
}

std::vector<int32_t> Drafter::DraftTokens() const {
  std::vector<int32_t> tokens(drafts_.size());
  std::ranges::transform(drafts_, tokens.begin(), &Draft::token);
  return tokens;
}

DecodeRole Drafter::Role(DecodeMode mode, std::span<const Guess> guesses) const {
  DecodeRole role{.mode = mode, .drafts = DraftTokens(), .skipped = mode == DecodeMode::kDraft ? num_drafts() : 0};
  for (const Guess& guess : guesses) role.drafts.push_back(guess.token);
  int32_t position = length_;
  for (int32_t& draft : role.drafts) {
    if (IsScripted(position)) draft = draft == ForcedAt(position) ? kStandingDraft : kFallingDraft;
    ++position;
  }
  return role;
}

void Drafter::Push(int32_t token, double chance, std::optional<float> margin) {
  copies_.PushDraft(ForcedAt(NextPosition()).value_or(token));
  drafts_.push_back({token, this->chance() * chance, margin});
}

// The row's choices hold up to the first that overrules a guess, since the later ones followed that guess.
void Drafter::CommitDraft(std::span<const Guess> guesses, const RowResult& result) {
  SFI_CHECK(result.choices.size() == guesses.size() + 1);
  ++draft_steps_;
  draft_tokens_read_ += result.draft_tokens_read;
  for (size_t i = 0; i < result.choices.size(); ++i) {
    const Choice choice = AsScripted(result.choices[i], NextPosition());
    const Guess* guess = i < guesses.size() ? &guesses[i] : nullptr;
    const bool agrees = guess != nullptr && guess->token == choice.token;
    if (guess != nullptr && !agrees && guess->alternatives &&
        std::ranges::find(*guess->alternatives, choice.token) == guess->alternatives->end()) {
      Push(guess->token, guess->chance, std::nullopt);
      continue;
    }
    Push(choice.token, odds_.OfChoice(choice.margin, scale_), choice.margin);
    if (!agrees) return;
  }
}

void Drafter::CommitVerify(const DecodeRole& role, std::span<OutputToken> tokens) {
  OutputToken& first = tokens.front();
  first.drafts = static_cast<int32_t>(role.drafts.size());
  first.accepted_drafts = static_cast<int32_t>(tokens.size()) - 1;
  first.draft_steps = std::exchange(draft_steps_, 0);
  first.tokens_read += std::exchange(draft_tokens_read_, 0);
  for (int32_t i = 0; i < std::ssize(tokens); ++i) {
    const std::optional<float> margin = i < num_drafts() ? drafts_[i].margin : std::nullopt;
    if (!margin) {
      odds_.RecordNoChoice();
      continue;
    }
    const bool stands = i < first.accepted_drafts;
    tokens[i].draft = {*margin, stands};
    odds_.RecordChoice(*margin, scale_, stands);
    missed_since_selection_ = missed_since_selection_ || !stands;
  }
  drafts_.clear();
  if (first.draft_steps > 0) backoff_.RecordVerify(first.accepted_drafts > 0);
  if (!role.selection) return;
  selected_at_ = length_;
  scale_ = std::max(role.selection->selected / std::max(request_->policy.selected, 1), 1);
  missed_since_selection_ = false;
}

void Drafter::Append(int32_t token) {
  copies_.KeepDrafts(0);
  if (const Match match = copies_.match(); match.length > 0) odds_.RecordCopy(match, copies_.Foretell() == token);
  copies_.Append(token);
  backoff_.Tick();
  ++length_;
}

}  // namespace sfi
