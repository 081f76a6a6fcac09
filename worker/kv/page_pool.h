#pragma once

#include <cstdint>
#include <vector>

namespace sfi {

// Counts the references to each page. A page with none is either free, or cached: its content is still wanted, until
// its owner discards it. Every call takes constant time.
class PagePool {
 public:
  explicit PagePool(int32_t num_pages) : num_pages_(num_pages), references_(num_pages) {}

  // Pages with no reference.
  int32_t available() const { return num_pages() - referenced_; }
  int32_t referenced() const { return referenced_; }
  int32_t num_pages() const { return num_pages_; }
  bool has_free_page() const { return !free_.empty() || used_pages_ < num_pages_; }
  bool IsReferenced(int32_t page) const { return references_[page] > 0; }

  // Returns a page with one reference. There must be a free one.
  int32_t Allocate();
  // Adds a reference to a page that is referenced or cached.
  void Retain(int32_t page);
  // Drops a reference. If that was the last, `keep_cached` says what becomes of the page.
  void Release(int32_t page, bool keep_cached);
  // Frees a cached page.
  void Discard(int32_t page);
  // Gives up the pages that have never been allocated.
  void ShrinkToUsed() { num_pages_ = used_pages_; }

 private:
  int32_t num_pages_;
  // The pages from here on have never been allocated. They go last, so lazily mapped memory is touched only as it
  // fills.
  int32_t used_pages_ = 0;
  std::vector<int32_t> references_;
  std::vector<int32_t> free_;
  int32_t referenced_ = 0;
};

}  // namespace sfi
