#include "worker/kv/page_pool.h"

#include "base/check.h"

namespace sfi {

PagePool::PagePool(int32_t num_pages)
    : num_pages_(num_pages), references_(num_pages), cached_(num_pages + 1, Link{num_pages, num_pages}) {}

int32_t PagePool::Allocate() {
  SFI_CHECK(available() > 0);
  if (!has_free_page()) Discard(cached_.back().newer);
  if (free_.empty()) free_.push_back(used_pages_++);
  const int32_t page = free_.back();
  free_.pop_back();
  references_[page] = 1;
  ++referenced_;
  return page;
}

void PagePool::Retain(int32_t page) {
  if (references_[page]++ > 0) return;
  Unlink(page);
  ++referenced_;
}

void PagePool::Release(int32_t page, bool keep_cached) {
  SFI_CHECK(IsReferenced(page));
  if (--references_[page] > 0) return;
  --referenced_;
  if (!keep_cached) {
    free_.push_back(page);
    return;
  }
  const int32_t newest = cached_.back().older;
  cached_[page] = {.older = newest, .newer = cached_[newest].newer};
  cached_[newest].newer = page;
  cached_.back().older = page;
}

void PagePool::MakeOldest(int32_t page) {
  if (IsReferenced(page)) return;
  Unlink(page);
  const int32_t oldest = cached_.back().newer;
  cached_[page] = {.older = cached_[oldest].older, .newer = oldest};
  cached_[oldest].older = page;
  cached_.back().newer = page;
}

void PagePool::Discard(int32_t page) {
  SFI_CHECK(!IsReferenced(page));
  Unlink(page);
  free_.push_back(page);
}

void PagePool::Unlink(int32_t page) {
  const Link link = cached_[page];
  SFI_CHECK(cached_[link.older].newer == page);
  cached_[link.older].newer = link.newer;
  cached_[link.newer].older = link.older;
}

}  // namespace sfi
