#include "worker/kv/kv_cache.h"

#include <algorithm>

#include "base/check.h"

namespace sfi {

bool KvCache::IsEvictable(const Entry& entry) {
  const int32_t children = entry.page.store == Store::kDevicePages ? entry.device_children : entry.children;
  return children == 0 && !TierOf(entry.page).pool.IsReferenced(entry.page.index);
}

void KvCache::Unlist(const Entry& entry) {
  if (IsEvictable(entry)) TierOf(entry.page).leaves.Erase(entry);
}

void KvCache::List(Entry& entry) {
  if (!IsEvictable(entry)) return;
  ForgetEndedWait(entry);
  TierOf(entry.page).leaves.Insert(entry);
}

// This changes no listed entry, since StopAwaiting lists those anew.
void KvCache::ForgetEndedWait(Entry& entry) const {
  if (entry.awaited_by && !awaiting_.contains(*entry.awaited_by)) entry.awaited_by.reset();
}

void KvCache::CountAsChild(const Entry& entry, int32_t change) {
  if (entry.parent == nullptr) return;
  Unlist(*entry.parent);
  entry.parent->children += change;
  if (entry.page.store == Store::kDevicePages) entry.parent->device_children += change;
  List(*entry.parent);
}

// Gives the entry a page that is referenced.
void KvCache::Attach(Entry& entry, Block page) {
  entry.page = page;
  TierOf(page).entries[page.index] = &entry;
  CountAsChild(entry, 1);
}

// Takes the entry's page from it, and frees that unless it is referenced. Attach or Forget must follow.
void KvCache::Detach(Entry& entry) {
  Blocks& tier = TierOf(entry.page);
  Unlist(entry);
  tier.entries[entry.page.index] = nullptr;
  if (!tier.pool.IsReferenced(entry.page.index)) tier.pool.Discard(entry.page.index);
  CountAsChild(entry, -1);
}

void KvCache::Forget(Entry& entry) {
  SFI_CHECK(entry.children == 0);
  if (entry.snapshot) DropSnapshot(entry);
  index_.Erase(entry);
}

void KvCache::DropSnapshot(Entry& entry) {
  const int32_t snapshot = std::exchange(entry.snapshot, std::nullopt).value();
  snapshots_.entries[snapshot] = nullptr;
  snapshots_.pool.Discard(snapshot);
}

// A superseded snapshot goes first, and that of a running request last. The others go in the order of their pages.
void KvCache::EvictSnapshot() {
  EvictionOrder idle;
  EvictionOrder running;
  for (Entry* entry : snapshots_.entries) {
    if (entry == nullptr || snapshots_.pool.IsReferenced(entry->snapshot.value())) continue;
    if (entry->is_superseded) return DropSnapshot(*entry);
    ForgetEndedWait(*entry);
    (TierOf(entry->page).pool.IsReferenced(entry->page.index) ? running : idle).Insert(*entry);
  }
  DropSnapshot((idle.empty() ? running : idle).First(odds_));
}

int32_t KvCache::Allocate() {
  if (reserve_.empty()) return AllocateFromPool();
  const int32_t page = reserve_.front();
  reserve_.erase(reserve_.begin());
  return page;
}

int32_t KvCache::AllocateForPrefill() { return device_.pool.available() > 0 ? AllocateFromPool() : Allocate(); }

void KvCache::FillReserve(int32_t pages) {
  if (host_.pool.num_pages() == 0) return;
  while (std::ssize(reserve_) < pages && device_.pool.available() > 0) reserve_.push_back(AllocateFromPool());
}

bool KvCache::ReserveCovers(int32_t pages) const {
  return pages <= std::ssize(reserve_) && transfers_.AwaitedBy(std::span(reserve_).first(pages)) == 0;
}

int32_t KvCache::AllocateFromPool() {
  if (!device_.pool.has_free_page()) EvictFromDevice();
  return device_.pool.Allocate();
}

void KvCache::EvictFromDevice() {
  Entry& entry = device_.leaves.First(odds_);
  if (!host_.pool.has_free_page()) {
    // It competes with the host's leaves, if it would be one.
    if (entry.children == 0) host_.leaves.Insert(entry);
    Entry& dropped = host_.leaves.First(odds_);
    host_.leaves.Erase(entry);
    const bool is_same = &dropped == &entry;
    Detach(dropped);
    Forget(dropped);
    if (is_same) return;
  }
  const Block target{Store::kHostPages, host_.pool.Allocate()};
  transfers_.Add({entry.page, target});
  Detach(entry);
  Attach(entry, target);
  Unpin(host_, {&target.index, 1}, std::nullopt);
}

void KvCache::Unpin(Blocks& tier, std::span<const int32_t> pages, std::optional<LastUse> use) {
  std::for_each(pages.rbegin(), pages.rend(), [&](int32_t page) {
    Entry* entry = tier.entries[page];
    tier.pool.Release(page, /*keep_cached=*/entry != nullptr);
    if (entry == nullptr) return;
    if (use) entry->last_use = *use;
    List(*entry);
  });
}

void KvCache::Release(std::span<const int32_t> pages, const ReturnOdds::Turn& turn) {
  Unpin(device_, pages, odds_.End(turn));
}

int32_t KvCache::Await(int64_t arrival, std::string_view salt, std::span<const int32_t> tokens) {
  awaiting_.insert(arrival);
  const std::vector<Entry*> path = FindPath(salt, tokens);
  for (Entry* entry : path) {
    if (entry->awaited_by && *entry->awaited_by < arrival && awaiting_.contains(*entry->awaited_by)) continue;
    Unlist(*entry);
    entry->awaited_by = arrival;
    List(*entry);
  }
  return static_cast<int32_t>(path.size()) * kPageTokens;
}

// Its other entries lose their mark when they become leaves.
void KvCache::StopAwaiting(int64_t arrival) {
  awaiting_.erase(arrival);
  for (const Blocks* tier : {&device_, &host_}) {
    for (Entry* entry : tier->leaves.AwaitedBy(arrival)) {
      Unlist(*entry);
      List(*entry);
    }
  }
}

bool KvCache::Publish(std::string_view salt, std::span<const int32_t> tokens, std::span<const int32_t> pages,
                      int32_t index) {
  const int32_t page = pages[index];
  SFI_CHECK(device_.pool.IsReferenced(page) && device_.entries[page] == nullptr);
  Entry* parent = index == 0 ? nullptr : device_.entries[pages[index - 1]];
  const auto [entry, is_new] = index_.FindOrInsert(PrefixIndex::KeyOf(salt, tokens, index, parent));
  if (!is_new) {
    if (TierOf(entry.page).pool.IsReferenced(entry.page.index)) return false;
    // Taking the idle twin's place keeps its descendants, and lets the caller publish the pages that follow.
    Detach(entry);
  }
  entry.parent = parent;
  Attach(entry, {Store::kDevicePages, page});
  return true;
}

std::optional<int32_t> KvCache::ShareTwin(std::string_view salt, std::span<const int32_t> tokens,
                                          std::span<const int32_t> pages, int32_t index) {
  Entry* parent = index == 0 ? nullptr : device_.entries[pages[index - 1]];
  const Block twin = index_.Find(PrefixIndex::KeyOf(salt, tokens, index, parent))->page;
  if (twin.store != Store::kDevicePages) return std::nullopt;
  device_.pool.Retain(twin.index);
  return twin.index;
}

std::vector<KvCache::Entry*> KvCache::FindPath(std::string_view salt, std::span<const int32_t> tokens) {
  std::vector<Entry*> path;
  while (path.size() < tokens.size() / kPageTokens) {
    Entry* next = index_.Find(PrefixIndex::KeyOf(salt, tokens, path.size(), path.empty() ? nullptr : path.back()));
    if (next == nullptr) break;
    path.push_back(next);
  }
  return path;
}

PrefixHit KvCache::AcquirePrefix(std::string_view salt, std::span<const int32_t> tokens) {
  std::vector<Entry*> path = FindPath(salt, tokens);
  const auto branch_pages = static_cast<int32_t>(!path.empty() && path.back()->children > 0 ? path.size() : 0);
  while (snapshots_.pool.num_pages() > 0 && !path.empty() && !path.back()->snapshot) path.pop_back();

  PrefixHit hit{.snapshot = path.empty() ? std::nullopt : path.back()->snapshot, .branch_pages = branch_pages};
  if (hit.snapshot) snapshots_.pool.Retain(*hit.snapshot);
  for (const Entry* entry : path) {
    const bool on_device = entry->page.store == Store::kDevicePages;
    SFI_CHECK(!on_device || hit.host_pages.empty());
    Unlist(*entry);
    TierOf(entry->page).pool.Retain(entry->page.index);
    (on_device ? hit.pages : hit.host_pages).push_back(entry->page.index);
  }
  return hit;
}

std::vector<int32_t> KvCache::Restore(PrefixHit hit, int32_t slot, bool saves_later) {
  for (const int32_t host_page : hit.host_pages) {
    const Block target{Store::kDevicePages, hit.pages.emplace_back(AllocateForPrefill())};
    Entry& entry = *host_.entries[host_page];
    transfers_.Add({entry.page, target});
    Detach(entry);
    Attach(entry, target);
    host_.pool.Release(host_page, /*keep_cached=*/false);
  }
  if (hit.snapshot) {
    state_copies_.push_back({{Store::kSnapshots, *hit.snapshot}, {Store::kSlotStates, slot}});
    snapshots_.pool.Release(*hit.snapshot, /*keep_cached=*/true);
    Entry& entry = *snapshots_.entries[*hit.snapshot];
    entry.is_superseded = saves_later && !entry.is_branch;
  }
  return std::move(hit.pages);
}

void KvCache::Release(const PrefixHit& hit) {
  if (hit.snapshot) snapshots_.pool.Release(*hit.snapshot, /*keep_cached=*/true);
  Unpin(host_, hit.host_pages, std::nullopt);
  Unpin(device_, hit.pages, std::nullopt);
}

std::optional<int32_t> KvCache::SaveState(int32_t slot) {
  if (snapshots_.pool.available() == 0) return std::nullopt;
  if (!snapshots_.pool.has_free_page()) EvictSnapshot();
  const int32_t snapshot = snapshots_.pool.Allocate();
  state_copies_.push_back({{Store::kSlotStates, slot}, {Store::kSnapshots, snapshot}});
  return snapshot;
}

void KvCache::ReleaseSnapshot(int32_t snapshot, std::optional<int32_t> last_page, bool at_branch) {
  Entry* entry = last_page ? device_.entries[*last_page] : nullptr;
  const bool is_wanted = entry != nullptr && !entry->snapshot;
  if (is_wanted) {
    entry->snapshot = snapshot;
    entry->is_branch = at_branch;
    entry->is_superseded = false;
    snapshots_.entries[snapshot] = entry;
  }
  snapshots_.pool.Release(snapshot, /*keep_cached=*/is_wanted);
}

}  // namespace sfi
