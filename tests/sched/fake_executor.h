#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <random>
#include <vector>

#include "worker/sched/step_costs.h"
#include "worker/step/executor.h"

namespace sfi::testing {

inline constexpr int32_t kFakeVocabulary = 50;
inline constexpr int32_t kFakeBoundary = 7;
inline constexpr int32_t kFakePoison = kFakeVocabulary;  // never sampled; forwarding it gives non-finite logits
inline constexpr int32_t kFakeDraftRead = 1000;          // what every draft row reads

// Throws std::logic_error, so that a simulation can stop at the first fault and name its seed.
void Require(bool condition, const char* rule);

// What the fake gives `request` when it runs alone and dense: the whole output, or the part before a poisoned step.
std::vector<int32_t> SoloDenseOutput(const TokenRequest& request);

// An Executor whose KV is a hash of everything before it, and whose token is a hash of the pages that it reads. So a
// wrong, stale or overwritten page changes the output. It Requires every rule of step_plan.h. Its drafts are right
// as often as the request's forced_acceptance says, forced or not, and the wrong ones have the smaller margins.
// Transfers take a random number of steps.
class FakeExecutor : public Executor {
 public:
  explicit FakeExecutor(WorkerLimits limits, uint64_t seed = 0);

  // Introduces a request, whose sampling.seed must be its id: that is how a SlotStart is matched to it.
  void Expect(const TokenRequest& request) { requests_[request.id] = request; }
  // The request of each row of the latest step.
  const std::vector<RequestId>& last_rows() const { return last_rows_; }
  const StepLoad& last_load() const { return last_load_; }
  RequestId RequestIn(int32_t slot) const { return slots_.at(slot).request->id; }
  int64_t CopiesFrom(Store store) const { return copies_from_.contains(store) ? copies_from_.at(store) : 0; }
  // From now on, no transfer finishes unless a step awaits it.
  void StallTransfers() { stalls_transfers_ = true; }
  void RunShortOfHostMemory() { host_memory_is_short_ = true; }
  bool has_transfers() const { return !transfers_.empty(); }
  int32_t used_host_pages() const { return used_host_pages_; }
  int64_t prefilled_tokens() const { return prefilled_tokens_; }
  int64_t skimmed_hits() const { return skimmed_hits_; }

  const WorkerLimits& limits() const override { return limits_; }
  int preferred_steps_in_flight() const override { return kMaxStepsInFlight; }
  void Submit(const StepPlan& plan) override;
  void SupplyMasks(std::span<const uint32_t> /*masks*/) override {}
  StepResult Collect() override;

 private:
  struct Slot {
    SlotStart start;  // its tokens grow as the slot decodes
    const TokenRequest* request = nullptr;
    int64_t tenancy = 0;
    int32_t computed = -1;  // positions with KV; negative before the first chunk
    int32_t given_tokens = 0;
    int32_t selected_at = 0;
    int32_t drafts_forwarded = 0;  // since the last verify row
    bool exact = true;
    uint64_t skimmed = 0;  // names the sparse prefill that its KV depends on, if any
    bool poisoned = false;
    int64_t last_step = 0;
    std::vector<uint64_t> expected_kv;
    std::vector<int32_t> context_pages;
    std::vector<int32_t> packed_pages;
  };
  struct Page {
    std::vector<uint64_t> kv = std::vector<uint64_t>(kPageTokens);
    bool exact = true;
    uint64_t skimmed = 0;
    const TokenRequest* writer = nullptr;
    int64_t last_step = 0;
    int64_t last_tenancy = 0;
  };

  void StartTransfer(const BlockCopy& copy);
  void FinishTransfersUpTo(int64_t count);
  void CopyState(const BlockCopy& copy);
  void Start(const SlotStart& start);
  void Assign(const PageAssignment& assignment, std::vector<int32_t> Slot::*table);
  Slot& BeginRow(int32_t index);
  RowResult Prefill(const PrefillChunk& chunk);
  RowResult Decode(int32_t index, const DecodeRole& role);
  void Draft(Slot& slot, const DecodeRole& role, RowResult& row);
  void Verify(Slot& slot, const DecodeRole& role, RowResult& row);
  Page& Use(const Slot& slot, const std::vector<int32_t>& table, int32_t index, bool write);
  uint64_t ReadContext(const Slot& slot);
  uint64_t Forward(Slot& slot, uint64_t attended);
  void Select(Slot& slot);
  uint64_t ReadPacked(const Slot& slot);
  static void PutToken(Slot& slot, int32_t position, int32_t token);
  static void Sample(Slot& slot, uint64_t attended, StepKind kind, RowResult& row);

  WorkerLimits limits_;
  std::mt19937_64 random_;
  std::map<RequestId, TokenRequest> requests_;
  std::vector<Slot> slots_;
  std::vector<Page> pages_;
  std::vector<Page> host_pages_;
  // Like a recurrent state, each is a hash of all the tokens that a prefill has forwarded.
  std::vector<uint64_t> slot_states_;
  std::vector<uint64_t> snapshots_;
  std::map<Store, int64_t> copies_from_;
  std::deque<BlockCopy> transfers_;      // that have not finished
  std::vector<int32_t> page_transfers_;  // how many of those each device page has
  int64_t finished_transfers_ = 0;
  int32_t used_host_pages_ = 0;
  bool stalls_transfers_ = false;
  bool host_memory_is_short_ = false;
  std::deque<StepResult> results_;
  std::vector<RequestId> last_rows_;
  StepLoad last_load_;
  int64_t submitted_ = 0;
  int64_t collected_ = 0;
  int64_t tenancies_ = 0;
  int64_t prefilled_tokens_ = 0;
  int64_t skimmed_hits_ = 0;  // that found the KV of a sparse prefill
  int32_t step_tokens_ = 0;
  int32_t step_samples_ = 0;
  int64_t step_selector_tokens_ = 0;
};

}  // namespace sfi::testing
