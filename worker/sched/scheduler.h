#pragma once

#include <cmath>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "absl/status/status.h"
#include "common/generation.h"
#include "common/worker_options.h"
#include "worker/kv/kv_cache.h"
#include "worker/sched/offer.h"
#include "worker/sched/sequence.h"
#include "worker/sched/step_costs.h"
#include "worker/step/masked_row.h"
#include "worker/step/step_plan.h"

namespace sfi {

struct SchedulerOptions {
  WorkerLimits limits;
  int32_t max_packed_pages = 0;
  bool prefix_caching = true;
  // A client's first request that cannot be admitted waits this long, in seconds or in steps. Then other clients' later
  // requests are preempted for it.
  double patience_seconds = 0.1;
  int32_t patience_steps = 256;
  // While any request decodes, prefill chunks are cut so that a step takes about this long. A step still prefills
  // `least_prefill` tokens, since fewer would leave the device waiting for the weights.
  double longest_step_seconds = 0.08;
  int32_t least_prefill = 256;
  // Returns the tokens that a request's grammar forces after its committed output and these drafts. May be null.
  std::function<std::vector<DictatedToken>(RequestId, std::span<const int32_t> drafts)> dictate;
};

// The continuous-batching scheduler: it decides what each step computes. It has no threads, clock or I/O, and the
// engine's thread makes all calls. A step may be planned before the one ahead of it is committed, so plans use upper
// bounds of the lengths.
//
// Invariants:
// - Every request gets exactly one update with `finish`, its last.
// - A slot and its pages are released only when no uncommitted step has a row in that slot.
// - Requests are admitted in order of importance, and preempted only for a more important one. Within a client that
//   order is by priority and then arrival, with surplus choices last. Clients take turns, and a small first request may
//   pass another client's that is waiting for pages. A few turns whose prefix is cached may pass a long prompt.
// - When every step is committed, Plan gives a step, unless the scheduler is idle or a request is waiting for its mask.
// - A prefill whose pages are being transferred sits steps out, unless nothing else can run.
// - Only KV that a prefill would reproduce enters the prefix index.
// - Drafts are never sent to the client or cached, and a verify row that accepts them all stays within max_tokens.
// - A step that drafts, verifies drafts or selects for them is the only uncommitted step.
// - Planning and committing a decode step takes a time that does not depend on the context lengths, once a request's
//   text has been indexed for copied drafts.
class Scheduler {
 public:
  explicit Scheduler(SchedulerOptions options);

  // A request that can never run ends at once with kError.
  void Add(TokenRequest request);
  // Ends the request at once: with kError if `why` is not CANCELLED. An id that is unknown or has finished is ignored.
  void Cancel(RequestId id, absl::Status why = absl::CancelledError());
  // The next step, valid until the next call. Null if nothing can run before a Commit or an Add.
  const StepPlan* Plan();
  // MaskedRows has an entry for each of the planned step's masked_slots, and Fail reports a mask that could not be
  // computed. For both, that step must be the only uncommitted one.
  std::vector<MaskedRow> MaskedRows() const;
  void Fail(MaskFailure failure);
  // Discards the token that the request's uncommitted row samples, because its mask came too late. The slot has already
  // appended that token, so the request is queued again, and resumes from the prefix cache.
  void Withdraw(RequestId id);
  // A request that awaits its mask gets no row, and is not admitted.
  void SetMaskTiming(RequestId id, MaskTiming timing);
  // Takes the result of the oldest uncommitted step, and the time that it took, if that is known: from the Commit
  // before it, or from its Plan if the worker was idle.
  void Commit(StepResult result, std::optional<double> seconds = std::nullopt);

  // What has happened to requests since the last call, in order.
  std::vector<RequestUpdate> TakeUpdates();
  WorkerLoad load() const;
  bool idle() const { return sequences_.empty(); }

 private:
  struct Row {
    Sequence* sequence;
    int32_t max_tokens;  // the most that the row can return
    int32_t prefill_begin = 0;
    int32_t prefill_end;  // zero for a decode row
    DecodeRole role;
    std::vector<Guess> guesses;  // the drafts that this row adds without a draft step
    std::optional<MaskFailure> failure;

    bool masked() const { return max_tokens > 0 && !sequence->request.grammar.empty(); }
  };
  struct Step {
    std::vector<Row> rows;  // in the order of its results
    StepLoad load;
    bool awaits_transfers;
  };
  // What the step that is being planned still has room for.
  struct Budget {
    int32_t tokens = 0;
    int32_t samples = 0;
    int64_t selector_tokens = 0;
    bool has_spare_pages = true;  // false if they were freed for the head of the queue
    double prefill_seconds = INFINITY;
    int32_t untimed_tokens = 0;  // that may be prefilled whatever they take
  };

  enum class Obstacle { kNone, kPages, kComingPrefix };

  // What the running requests could take in their next rows.
  int32_t PagesForRowsToGrow() const { return (PagesFor(kMaxDrafts) + 1) * static_cast<int32_t>(running_.size()); }
  // A prefill with more than four whole steps to go may be passed by one that is kShortPromptRatio times shorter.
  static constexpr int32_t kShortPromptRatio = 4;
  bool IsWorthPassing(const Sequence& sequence, int32_t begin) const { return PrefillSteps(sequence, begin) > 4; }

  // Whether a finished or preempted request still holds a slot and pages, which the next commits will free.
  bool draining() const { return std::ssize(running_) + std::ssize(free_slots_) < options_.limits.max_num_seqs; }

  // scheduler.cc: requests come and go.
  absl::Status CheckFits(const TokenRequest& request) const;
  void CommitRow(const Row& row, RowResult& result);
  void CommitScores(Sequence& sequence, std::vector<OutputToken>& tokens);
  void CommitDrafts(const Row& row, RowResult& result);
  void PublishExactPages(Sequence& sequence);
  void Finish(Sequence& sequence);
  void Preempt(Sequence& sequence);
  void Requeue(Sequence& sequence);
  void ReleaseIfDrained(Sequence& sequence);

  // planning.cc: a step, and its decode rows.
  bool ReserveDecodePages();
  bool MakeRoom(const Sequence& sequence, int32_t pages);
  void Grow(Sequence& sequence, int32_t context);
  int32_t AllocateForThisStep();
  void AwaitTransfers(std::span<const int32_t> pages);
  void PlanDecodes();
  void AddRow(Row row);

  // prefill.cc: the chunks of a step.
  bool IsAnyDecoding() const;
  double PrefillSteps(const Sequence& sequence, int32_t begin) const;
  void LimitPrefillTime();
  bool IsReadyToPrefill(const Sequence* sequence) const;
  void PlanPrefills(bool may_admit);
  void LetShortPromptsPass(const Sequence& leader, bool may_admit);
  int32_t AffordableTokens(const Sequence* sequence = nullptr) const;
  int32_t LongestChunk(const Sequence& sequence) const;
  bool PlanChunk(Sequence& sequence);

  // speculation.cc: how much the rows draft.
  int32_t SparePages() const;
  Situation SituationOf(const Sequence& sequence, int32_t rows) const;
  Offer OfferOf(Sequence& sequence, int32_t rows) const;
  double GrantGuesses(std::span<Offer> offers, int32_t tokens, int32_t spare) const;
  bool ShouldAwaitCommit();
  std::vector<Offer> Speculate();
  DecodeRole Accept(Sequence& sequence, const Offer& offer);
  void GrantSelection(Row& row, int32_t scale);
  void DropSelection(Sequence& sequence);
  bool DropASelection();
  void VerifyIfStepIsLong();
  StepLoad LoadOfPlan() const;

  // admission.cc: who leaves the queue.
  Sequence* AdmitNext(int32_t longest_prefill = INT32_MAX);
  bool HasEnoughOnItsWay() const;
  Sequence* AdmitCachedTurn(int32_t longest_prefill);
  Sequence* AdmitPastBlockedHead(int32_t longest_prefill);
  Sequence* Admit(Sequence& sequence, PrefixHit hit);
  void RunDenseIfCramped(Sequence& sequence) const;
  bool NextPageIsComing(const Sequence& sequence, const PrefixHit& hit) const;
  bool SnapshotIsComing(const Sequence& sequence, const PrefixHit& hit) const;
  int64_t PagesShortFor(const Sequence& sequence, const PrefixHit& hit) const;
  void ReclaimSurplusPages();

  // fairness.cc: how clients share the worker.
  bool IsContended() const { return open_requests_.size() > 1 || possible_surplus_ > 0; }
  int32_t ChoicesBeforeSurplus() const { return (options_.limits.max_num_seqs + 1) / 2; }
  void CountRequest(const TokenRequest& request, int32_t change);
  void RankAcrossClients();
  bool MakeWayForStarvedClient(bool at_once = false);

  SchedulerOptions options_;
  KvCache cache_;
  absl::node_hash_map<RequestId, Sequence> sequences_;
  std::set<Sequence*, MoreImportant> waiting_;  // without those that await a mask
  std::vector<Sequence*> running_;              // most important first
  std::map<ClientId, int32_t> open_requests_;   // of each client that has any
  int32_t possible_surplus_ = 0;                // open choices whose index is at least ChoicesBeforeSurplus
  bool ranks_are_stale_ = false;
  std::vector<int32_t> free_slots_;
  std::deque<Step> uncommitted_;
  StepCosts costs_;
  // pauses drafting for all requests if the model rejects most drafts; ticks once a step
  Backoff backoff_{/*forgiven=*/7};
  std::vector<RequestUpdate> updates_;
  int64_t arrivals_ = 0;
  int64_t steps_ = 0;
  double seconds_ = 0;  // of all committed steps
  double last_step_seconds_ = 0;
  int64_t preemptions_ = 0;
  // Why the head of the queue was last refused admission. It is reset when something happens that could change that,
  // since trying again in every step would walk the whole prefix.
  Obstacle blocked_by_ = Obstacle::kNone;
  int64_t pages_short_ = 0;  // if that is kPages
  // a prefill whose last chunk did not fit beside the decode rows; it goes first in the next step
  Sequence* overdue_ = nullptr;

  // The step that is being planned.
  StepPlan plan_;
  Budget budget_;
  std::vector<Sequence*> decodable_;
  std::vector<Row> rows_;
};

}  // namespace sfi
