#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "worker/kv/eviction_order.h"
#include "worker/kv/page_pool.h"
#include "worker/kv/prefix_index.h"
#include "worker/kv/transfer_queue.h"

namespace sfi {

// The blocks of a cached prefix. Each has a reference, until the hit is given to Restore or Release.
struct PrefixHit {
  std::vector<int32_t> pages;       // on the device
  std::vector<int32_t> host_pages;  // those that follow
  std::optional<int32_t> snapshot;  // of the state after the last
  // Where the prompt leaves a cached text that goes on, in pages. Only for want of a snapshot is this past the hit.
  int32_t branch_pages = 0;

  int32_t num_pages() const { return static_cast<int32_t>(pages.size() + host_pages.size()); }
};

// Allocates the blocks of each Store, and keeps the prefix index in step with them. It moves no bytes itself: it queues
// copies, which the next step's plan takes to the Executor.
//
// Whoever holds an indexed page holds all its ancestors. Each tier evicts only its leaves, in the EvictionOrder, so a
// prefix is a run of device pages and then a run of host pages. An evicted device page moves to the host, unless all
// the pages there are worth more. It can be used again only once it has been copied, so a few are evicted ahead of
// need, into a reserve for the rows that decode.
class KvCache {
 public:
  // With `snapshots`, the model has state outside its pages, so a hit can end only where that state was saved.
  explicit KvCache(int32_t pages, int32_t host_pages = 0, int32_t snapshots = 0)
      : device_(pages),
        host_(host_pages),
        snapshots_(snapshots),
        odds_(int64_t{pages} + host_pages),
        transfers_(pages) {}

  // Both count device pages.
  int32_t available() const { return device_.pool.available() + static_cast<int32_t>(reserve_.size()); }
  int32_t referenced() const { return device_.pool.num_pages() - available(); }
  bool holds_any_reference() const { return referenced() + host_.pool.referenced() + snapshots_.pool.referenced() > 0; }

  // Both return a device page to write to, evicting one if need be. There must be one available. A prefill can wait for
  // its pages, so it takes those of the reserve last.
  int32_t Allocate();
  int32_t AllocateForPrefill();
  // Does nothing without a host tier.
  void FillReserve(int32_t pages);
  // Whether so many calls of Allocate would give pages that wait for no transfer.
  bool ReserveCovers(int32_t pages) const;
  // Offers pages[index], which is full and will not be written again, as the KV of its share of `tokens`. The pages
  // before it must be in the index. False if a page with the same content is in use; the offer may be repeated later.
  bool Publish(std::string_view salt, std::span<const int32_t> tokens, std::span<const int32_t> pages, int32_t index);
  // After Publish has refused pages[index]: adds a reference to the device page that is in use, and returns it.
  std::optional<int32_t> ShareTwin(std::string_view salt, std::span<const int32_t> tokens,
                                   std::span<const int32_t> pages, int32_t index);
  // Drops a reference to each page of one page table. `turn` is given when its request has ended.
  void Release(std::span<const int32_t> pages, const ReturnOdds::Turn& turn = {});

  // Called once for each request, when it is first admitted.
  ReturnOdds::Turn BeginTurn(std::string_view salt, std::span<const int32_t> prompt) {
    return odds_.Begin(salt, prompt);
  }
  // Until StopAwaiting, the cached prefix of a queued request is evicted only as a last resort. `arrival` is its place
  // in the order of all arrivals. Returns that prefix's length.
  int32_t Await(int64_t arrival, std::string_view salt, std::span<const int32_t> tokens);
  void StopAwaiting(int64_t arrival);

  // Finds the longest prefix of `tokens` that a request can continue from.
  PrefixHit AcquirePrefix(std::string_view salt, std::span<const int32_t> tokens);
  // Returns the hit's page table, and loads its snapshot into `slot`. Each host page needs an available device page. If
  // the request `saves_later` a snapshot of its own, the hit's is the first to go, unless it is at a branch.
  std::vector<int32_t> Restore(PrefixHit hit, int32_t slot, bool saves_later = false);
  void Release(const PrefixHit& hit);

  // Saves the state that `slot` has before the next step. Returns nothing if every snapshot is referenced.
  std::optional<int32_t> SaveState(int32_t slot);
  // Drops that reference. The snapshot stays cached if `last_page`, the one that it was taken after, is indexed.
  void ReleaseSnapshot(int32_t snapshot, std::optional<int32_t> last_page, bool at_branch = false);

  // The copies of states since the last call, in the order in which they must be made.
  std::vector<BlockCopy> TakeStateCopies() { return std::exchange(state_copies_, {}); }
  TransferQueue& transfers() { return transfers_; }
  const TransferQueue& transfers() const { return transfers_; }
  // From now on, only host pages that have been used are used again.
  void StopGrowingHostTier() { host_.pool.ShrinkToUsed(); }

 private:
  using Entry = PrefixIndex::Entry;

  struct Blocks {
    explicit Blocks(int32_t count) : pool(count), entries(count) {}

    PagePool pool;
    std::vector<Entry*> entries;  // by block; null if it is not indexed
    EvictionOrder leaves;         // of pages
  };

  Blocks& TierOf(Block page) { return page.store == Store::kDevicePages ? device_ : host_; }
  std::vector<Entry*> FindPath(std::string_view salt, std::span<const int32_t> tokens);
  bool IsEvictable(const Entry& entry);
  // Whatever changes an entry's order, or whether it is evictable, stands between these two.
  void Unlist(const Entry& entry);
  void List(Entry& entry);
  void ForgetEndedWait(Entry& entry) const;
  void Unpin(Blocks& tier, std::span<const int32_t> pages, std::optional<LastUse> use);
  void CountAsChild(const Entry& entry, int32_t change);
  void Attach(Entry& entry, Block page);
  void Detach(Entry& entry);
  int32_t AllocateFromPool();
  void EvictFromDevice();
  void Forget(Entry& entry);
  void DropSnapshot(Entry& entry);
  void EvictSnapshot();

  PrefixIndex index_;
  Blocks device_;
  Blocks host_;
  Blocks snapshots_;
  ReturnOdds odds_;
  std::set<int64_t> awaiting_;  // arrivals
  TransferQueue transfers_;
  std::vector<BlockCopy> state_copies_;
  std::vector<int32_t> reserve_;  // referenced here; the earliest evicted first
};

}  // namespace sfi
