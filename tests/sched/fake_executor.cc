#include "tests/sched/fake_executor.h"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <utility>

namespace sfi::testing {
namespace {

uint64_t KvOf(uint64_t attended, int32_t token) { return RandomBits(attended, static_cast<uint64_t>(token)); }
uint64_t Attend(uint64_t attended, uint64_t kv) { return attended * 31 + kv; }
int32_t TokenOf(uint64_t attended) { return static_cast<int32_t>(MixBits(attended) % kFakeVocabulary); }

// Zero for dense prefill.
uint64_t PrefillSetting(const Policy& policy) {
  if (!policy.PrefillsSparsely()) return 0;
  return RandomBits(RandomBits(std::bit_cast<uint32_t>(policy.prefill_share), policy.prefill_floor),
                    policy.prefill_tail);
}

}  // namespace

void Require(bool condition, const char* rule) {
  if (!condition) throw std::logic_error(rule);
}

std::vector<int32_t> SoloDenseOutput(const TokenRequest& request) {
  uint64_t attended = 0;
  const auto forward = [&attended](int32_t token) {
    attended = Attend(attended, KvOf(attended, token));
    return token != kFakePoison;
  };
  std::vector<int32_t> output;
  bool goes_on = std::ranges::all_of(request.prompt, forward);
  while (goes_on && std::ssize(output) < request.max_tokens) {
    const bool forced = output.size() < request.forced_tokens.size();
    const int32_t token = forced ? request.forced_tokens[output.size()] : TokenOf(attended);
    output.push_back(token);
    goes_on = forward(token) && (forced || std::ranges::count(request.stop_tokens, token) == 0);
  }
  return output;
}

FakeExecutor::FakeExecutor(WorkerLimits limits, uint64_t seed)
    : limits_(std::move(limits)),
      random_(seed),
      slots_(limits_.max_num_seqs),
      pages_(limits_.num_pages),
      host_pages_(limits_.num_host_pages),
      slot_states_(limits_.max_num_seqs),
      snapshots_(limits_.num_snapshots),
      page_transfers_(limits_.num_pages) {}

void FakeExecutor::Submit(const StepPlan& plan) {
  Require(++submitted_ - collected_ <= kMaxStepsInFlight, "too many steps in flight");
  Require(!plan.decode_slots.empty() || !plan.prefills.empty(), "a plan has a row");
  step_tokens_ = 0;
  step_samples_ = 0;
  step_selector_tokens_ = 0;
  last_rows_.clear();
  last_load_ = {};
  for (const BlockCopy& copy : plan.transfers) StartTransfer(copy);
  FinishTransfersUpTo(plan.awaited_transfers);
  for (const BlockCopy& copy : plan.state_copies) CopyState(copy);
  for (const SlotStart& start : plan.starts) Start(start);
  for (const PageAssignment& page : plan.context_pages) Assign(page, &Slot::context_pages);
  for (const PageAssignment& page : plan.packed_pages) Assign(page, &Slot::packed_pages);
  StepResult& result = results_.emplace_back();
  for (size_t i = 0; i < plan.decode_slots.size(); ++i) {
    result.rows.push_back(Decode(plan.decode_slots[i], plan.decode_roles.at(i)));
  }
  for (const PrefillChunk& chunk : plan.prefills) result.rows.push_back(Prefill(chunk));
  Require(step_tokens_ <= limits_.max_num_batched_tokens, "a step keeps to the token budget");
  Require(step_samples_ <= std::max(limits_.max_sampled_tokens, limits_.max_num_seqs), "a step keeps to the samples");
  Require(step_selector_tokens_ <= limits_.selector_tokens, "a step keeps to the Selector's scratch");
}

StepResult FakeExecutor::Collect() {
  Require(!results_.empty(), "only a submitted step is collected");
  ++collected_;
  StepResult result = std::move(results_.front());
  results_.pop_front();
  if (has_transfers() && !stalls_transfers_) {
    FinishTransfersUpTo(finished_transfers_ + static_cast<int64_t>(random_() % (transfers_.size() + 1)));
  }
  result.finished_transfers = finished_transfers_;
  result.host_memory_is_short = host_memory_is_short_;
  return result;
}

void FakeExecutor::StartTransfer(const BlockCopy& copy) {
  const auto [device, host] =
      copy.from.store == Store::kDevicePages ? std::pair(copy.from, copy.to) : std::pair(copy.to, copy.from);
  Require(device.store == Store::kDevicePages && host.store == Store::kHostPages,
          "a transfer joins the stores of pages");
  Require(pages_.at(device.index).last_step <= collected_, "a transfer has no page that a step in flight uses");
  used_host_pages_ = std::max(used_host_pages_, host.index + 1);
  ++page_transfers_[device.index];
  ++copies_from_[copy.from.store];
  transfers_.push_back(copy);
}

void FakeExecutor::FinishTransfersUpTo(int64_t count) {
  for (; finished_transfers_ < count; ++finished_transfers_, transfers_.pop_front()) {
    Require(has_transfers(), "a step awaits only transfers that were sent");
    const auto [from, to] = transfers_.front();
    const bool loads = to.store == Store::kDevicePages;
    (loads ? pages_ : host_pages_).at(to.index) = (loads ? host_pages_ : pages_).at(from.index);
    --page_transfers_[(loads ? to : from).index];
  }
}

void FakeExecutor::CopyState(const BlockCopy& copy) {
  const auto state = [this](Block block) -> uint64_t& {
    Require(block.store >= Store::kSlotStates && block.store <= Store::kSnapshots, "a state is no page");
    return (block.store == Store::kSlotStates ? slot_states_ : snapshots_).at(block.index);
  };
  Require(copy.from.store != copy.to.store, "a copy joins the stores of states");
  ++copies_from_[copy.from.store];
  state(copy.to) = state(copy.from);
}

void FakeExecutor::Start(const SlotStart& start) {
  Slot& slot = slots_.at(start.slot);
  Require(slot.last_step <= collected_, "a slot is reused only after its steps were collected");
  slot = {.start = start, .request = &requests_.at(start.sampling.seed), .tenancy = ++tenancies_};
  slot.given_tokens = static_cast<int32_t>(start.tokens.size());
  Require(start.prompt_length == std::ssize(slot.request->prompt) && start.prompt_length <= start.prefill_length &&
              start.prefill_length <= std::ssize(start.tokens),
          "a start's lengths are in order");
  Require(start.stop_tokens == slot.request->stop_tokens && start.logit_biases == slot.request->logit_biases &&
              start.sampling == slot.request->sampling && start.return_logits == slot.request->return_logits,
          "a start carries the request's settings");
  const Policy& possible = limits_.sparse_prefill ? slot.request->policy : kDensePolicy;
  Require(PrefillSetting(start.policy) == PrefillSetting(possible), "a request prefills as it asked, if it can");
}

void FakeExecutor::Assign(const PageAssignment& assignment, std::vector<int32_t> Slot::*table) {
  std::vector<int32_t>& pages = slots_.at(assignment.slot).*table;
  if (assignment.index == 0 && table == &Slot::packed_pages) pages.clear();  // after a selection was dropped
  Require(assignment.index == std::ssize(pages), "a page table grows in order");
  pages.push_back(assignment.page);
}

FakeExecutor::Slot& FakeExecutor::BeginRow(int32_t index) {
  Slot& slot = slots_.at(index);
  Require(slot.request != nullptr, "a row's slot has been started");
  Require(std::exchange(slot.last_step, submitted_) != submitted_, "a slot has one row in a step");
  last_rows_.push_back(slot.request->id);
  return slot;
}

RowResult FakeExecutor::Prefill(const PrefillChunk& chunk) {
  Slot& slot = BeginRow(chunk.slot);
  const int32_t length = slot.start.prefill_length;
  const uint64_t setting = PrefillSetting(slot.request->policy);
  if (slot.computed < 0) {
    Require(chunk.begin == 0 || (chunk.begin % kPageTokens == 0 && chunk.begin <= length - kPromptQueries),
            "a prefix hit ends on a page boundary, before the last prompt queries");
    uint64_t attended = 0;
    for (slot.computed = 0; slot.computed < chunk.begin; ++slot.computed) {
      const Page& page = pages_.at(slot.context_pages.at(slot.computed / kPageTokens));
      Require(page.writer != nullptr && page.exact, "only exact KV is served from the cache");
      Require(page.writer->cache_salt == slot.request->cache_salt, "salts keep prefixes apart");
      Require(page.skimmed == 0 || page.skimmed == setting, "sparse prefill's KV is served only to those who ask");
      slot.skimmed |= page.skimmed;
      slot.poisoned = slot.poisoned || slot.start.tokens[slot.computed] == kFakePoison;
      slot.expected_kv.push_back(KvOf(attended, slot.start.tokens[slot.computed]));
      attended = Attend(attended, slot.expected_kv.back());
    }
    skimmed_hits_ += slot.skimmed != 0 ? 1 : 0;
  }
  Require(chunk.begin == slot.computed && chunk.begin < chunk.end && chunk.end <= length, "chunks follow each other");
  step_tokens_ += chunk.end - chunk.begin;
  const SparseBlocks sparse = SparseBlocksOf(slot.start.policy, slot.start.prompt_length, chunk.begin, chunk.end);
  last_load_.AddPrefill(chunk.begin, chunk.end, sparse);
  prefilled_tokens_ += chunk.end - chunk.begin;
  uint64_t attended = ReadContext(slot);
  uint64_t& state = slot_states_[chunk.slot];
  Require(limits_.num_snapshots == 0 || chunk.begin == 0 || state == attended || state == (attended ^ setting),
          "a chunk begins with its own state");
  if (limits_.num_snapshots > 0 && chunk.begin > 0) slot.skimmed |= state ^ attended;
  RowResult row{.slot = chunk.slot};
  while (slot.computed < chunk.end) {
    if (sparse.count() > 0 && slot.computed == sparse.begin) slot.skimmed = setting;
    attended = Forward(slot, attended);
    if (!slot.start.scores_prompt || slot.computed == length) continue;
    ++step_samples_;
    Sample(slot, attended, StepKind::kPrefill, row);
  }
  state = attended ^ slot.skimmed;

  if (chunk.end < length) return row;
  if (slot.start.policy.PrefillSelectsAt(length)) {
    Require(chunk.end - chunk.begin >= kPromptQueries, "the last chunk holds all the prompt queries");
    step_selector_tokens_ += RoundUp(length, kPageTokens);
    Select(slot);
  }
  ++step_samples_;
  Sample(slot, attended, StepKind::kPrefill, row);
  return row;
}

RowResult FakeExecutor::Decode(int32_t index, const DecodeRole& role) {
  Slot& slot = BeginRow(index);
  const Policy& policy = slot.start.policy;
  Require(slot.computed >= slot.start.prefill_length, "a slot decodes after its prefill");
  const int32_t drafts = static_cast<int32_t>(role.drafts.size()) + (role.mode == DecodeMode::kDraft ? 1 : 0);
  Require(drafts <= std::min(policy.max_drafts, limits_.max_drafts), "drafts keep to their limits");
  Require(slot.computed + 1 + drafts < slot.start.prompt_length + slot.request->max_tokens,
          "no row is past max_tokens");
  Require(policy.Verifies() == (role.mode != DecodeMode::kTriggered),
          "policies that verify, and only they, have a mode");
  slot_states_[index] = random_();
  step_tokens_ += role.NumTokens();
  step_samples_ += role.NumTokens();
  const int32_t sparse_context = policy.sink + policy.selected + policy.recent + slot.computed - slot.selected_at;
  last_load_.AddDecode(role.mode == DecodeMode::kDraft ? sparse_context : slot.computed + 1, role.NumTokens(),
                       role.mode != DecodeMode::kDraft);
  if (role.selection) last_load_.selecting_context += slot.computed + 1;
  RowResult row{.slot = index};
  for (int32_t i = 0; i < std::ssize(role.drafts); ++i) {
    const int32_t position = slot.computed + 1 + i;
    Require(i + 1 >= role.skipped || position < slot.given_tokens || slot.start.tokens.at(position) == role.drafts[i],
            "the drafts that a row skips are those that were forwarded");
    PutToken(slot, position, role.drafts[i]);
  }
  if (role.mode != DecodeMode::kTriggered) {
    role.mode == DecodeMode::kDraft ? Draft(slot, role, row) : Verify(slot, role, row);
    return row;
  }
  if (policy.SelectsAt(slot.computed + 1)) {
    Require(std::ssize(slot.packed_pages) == policy.PackedPages(), "a row that could select has its packed pages");
    step_selector_tokens_ += RoundUp(slot.computed + 1, kPageTokens);
  }

  const bool boundary = slot.start.tokens.at(slot.computed) == kFakeBoundary;
  const StepKind kind = DecideStep(policy, slot.computed + 1, slot.selected_at, boundary);
  uint64_t attended = ReadContext(slot);
  if (kind == StepKind::kFast) {
    slot.exact = false;
    attended ^= ReadPacked(slot);
  }
  attended = Forward(slot, attended);
  if (IsRefresh(kind)) Select(slot);
  Sample(slot, attended, kind, row);
  return row;
}

// Writes KV that no dense step would, so a draft that is cached or left unverified changes some output.
void FakeExecutor::Draft(Slot& slot, const DecodeRole& role, RowResult& row) {
  Require(slot.selected_at > 0 && !role.selection, "a slot drafts only once it has a selection");
  Require(role.skipped <= slot.drafts_forwarded, "a row skips only what was forwarded");
  ReadPacked(slot);
  uint64_t attended = ReadContext(slot);  // as a dense step would
  slot.drafts_forwarded = role.skipped + role.NumTokens();
  for (int32_t i = 0; i < slot.drafts_forwarded; ++i) {
    const int32_t position = slot.computed + i;
    attended = Attend(attended, KvOf(attended, slot.start.tokens.at(position)));
    if (i < role.skipped) continue;
    Use(slot, slot.context_pages, position / kPageTokens, /*write=*/true).kv[position % kPageTokens] = random_();
    const bool right = std::uniform_real_distribution<float>()(random_) < slot.start.sampling.forced_acceptance;
    row.choices.push_back({(TokenOf(attended) + (right ? 0 : 1)) % kFakeVocabulary,
                           std::uniform_real_distribution<float>(0, right ? 8 : 1)(random_)});
  }
  row.draft_tokens_read = kFakeDraftRead;
}

void FakeExecutor::Verify(Slot& slot, const DecodeRole& role, RowResult& row) {
  Require(role.skipped == 0, "a verify skips nothing");
  slot.drafts_forwarded = 0;
  for (int32_t position = slot.computed; position < slot.computed + role.NumTokens(); ++position) {
    Use(slot, slot.context_pages, position / kPageTokens, /*write=*/true).kv[position % kPageTokens] = random_();
  }
  if (role.selection) {
    if (role.selection->replaces) ReadPacked(slot);
    slot.start.policy.selected = role.selection->selected;
    Require(slot.start.policy.SelectsAt(slot.computed + 1), "a selection is smaller than its context");
    step_selector_tokens_ += RoundUp(slot.computed + 1, kPageTokens);
  }
  StepKind kind = KindOfVerify(role.selection.has_value(), role.selection && role.selection->replaces);
  uint64_t attended = ReadContext(slot);
  for (size_t i = 0;; ++i, kind = StepKind::kVerified) {
    attended = Forward(slot, attended);
    if (IsRefresh(kind)) Select(slot);
    Sample(slot, attended, kind, row);
    if (row.non_finite || i == role.drafts.size() || !DraftStands(role.drafts[i], TokenOf(attended))) return;
  }
}

FakeExecutor::Page& FakeExecutor::Use(const Slot& slot, const std::vector<int32_t>& table, int32_t index, bool write) {
  Require(index < std::ssize(table), "a row has the pages that it needs");
  Page& page = pages_.at(table[index]);
  Require(page_transfers_[table[index]] == 0, "a row uses no page that is being transferred");
  if (write) {
    Require(page.last_tenancy == slot.tenancy || page.last_step <= collected_,
            "a page is reused only after its steps were collected");
    page.writer = slot.request;
  }
  page.last_step = submitted_;
  page.last_tenancy = slot.tenancy;
  return page;
}

uint64_t FakeExecutor::ReadContext(const Slot& slot) {
  uint64_t attended = 0;
  bool intact = true;
  for (int32_t first = 0; first < slot.computed; first += kPageTokens) {
    const Page& page = Use(slot, slot.context_pages, first / kPageTokens, /*write=*/false);
    for (int32_t i = 0; i < std::min(kPageTokens, slot.computed - first); ++i) {
      intact = intact && page.kv[i] == slot.expected_kv[first + i];
      attended = Attend(attended, page.kv[i]);
    }
  }
  Require(intact, "context pages hold the slot's own KV");
  return attended;
}

uint64_t FakeExecutor::Forward(Slot& slot, uint64_t attended) {
  const int32_t position = slot.computed++;
  const int32_t token = slot.start.tokens.at(position);
  slot.poisoned = slot.poisoned || token == kFakePoison;
  Page& page = Use(slot, slot.context_pages, position / kPageTokens, /*write=*/true);
  page.exact = slot.exact;
  page.skimmed = slot.skimmed;
  slot.expected_kv.push_back(page.kv[position % kPageTokens] = KvOf(attended, token));
  return Attend(attended, slot.expected_kv.back());
}

void FakeExecutor::Select(Slot& slot) {
  slot.selected_at = slot.computed;
  for (int32_t i = 0; i < slot.start.policy.PackedPages(); ++i) {
    Page& page = Use(slot, slot.packed_pages, i, /*write=*/true);
    page.exact = false;
    std::ranges::fill(page.kv, slot.expected_kv.back() + i);
  }
}

uint64_t FakeExecutor::ReadPacked(const Slot& slot) {
  const uint64_t selection = slot.expected_kv[slot.selected_at - 1];
  for (int32_t i = 0; i < slot.start.policy.PackedPages(); ++i) {
    Require(Use(slot, slot.packed_pages, i, /*write=*/false).kv[0] == selection + i, "packed pages are the slot's own");
  }
  return selection;
}

void FakeExecutor::PutToken(Slot& slot, int32_t position, int32_t token) {
  if (position < slot.given_tokens) return;
  Require(token >= 0, "only a forced position has a draft that is no token");
  if (position == std::ssize(slot.start.tokens)) slot.start.tokens.emplace_back();
  slot.start.tokens[position] = token;
}

void FakeExecutor::Sample(Slot& slot, uint64_t attended, StepKind kind, RowResult& row) {
  const int32_t sampled = TokenOf(attended);
  PutToken(slot, slot.computed, sampled);
  if (slot.poisoned) {
    row.non_finite = true;
    row.tokens.clear();
    return;
  }
  row.tokens.push_back({.token = slot.start.tokens[slot.computed],
                        .sampled_token = sampled,
                        .kind = kind,
                        .context_tokens = slot.computed});
}

}  // namespace sfi::testing
