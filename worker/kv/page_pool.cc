#include "worker/kv/page_pool.h"

#include "base/check.h"

namespace sfi {

int32_t PagePool::Allocate() {
  SFI_CHECK(has_free_page());
  if (free_.empty()) free_.push_back(used_pages_++);
  const int32_t page = free_.back();
  free_.pop_back();
  references_[page] = 1;
  ++referenced_;
  return page;
}

void PagePool::Retain(int32_t page) {
  if (references_[page]++ == 0) ++referenced_;
}

void PagePool::Release(int32_t page, bool keep_cached) {
  SFI_CHECK(IsReferenced(page));
  if (--references_[page] > 0) return;
  --referenced_;
  if (!keep_cached) free_.push_back(page);
}

void PagePool::Discard(int32_t page) {
  SFI_CHECK(!IsReferenced(page));
  free_.push_back(page);
}

}  // namespace sfi
