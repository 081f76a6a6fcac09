#pragma once

#include <cstdint>
#include <vector>

namespace sfi {

// Counts the references to each page. A page with none is either free, or cached: its content is still wanted, and it
// is given out again only when no page is free, least recently released first. Every call takes constant time.
class PagePool {
 public:
  explicit PagePool(int32_t num_pages);

  // Pages with no reference.
  int32_t available() const { return num_pages() - referenced_; }
  int32_t referenced() const { return referenced_; }
  int32_t num_pages() const { return num_pages_; }
  bool has_free_page() const { return !free_.empty() || used_pages_ < num_pages_; }
  bool IsReferenced(int32_t page) const { return references_[page] > 0; }

  // Returns a page with one reference. There must be one available.
  int32_t Allocate();
  // Adds a reference to a page that is referenced or cached.
  void Retain(int32_t page);
  // Drops a reference. If that was the last, `keep_cached` says what becomes of the page.
  void Release(int32_t page, bool keep_cached);
  // Makes a cached page the next to be given out. Does nothing to one that is referenced.
  void MakeOldest(int32_t page);
  // Frees a cached page.
  void Discard(int32_t page);
  // Gives up the pages that have never been allocated.
  void ShrinkToUsed() { num_pages_ = used_pages_; }

 private:
  struct Link {
    int32_t older;
    int32_t newer;
  };

  void Unlink(int32_t page);

  int32_t num_pages_;
  // The pages from here on have never been allocated. They go last, so lazily mapped memory is touched only as it
  // fills.
  int32_t used_pages_ = 0;
  std::vector<int32_t> references_;
  std::vector<int32_t> free_;
  std::vector<Link> cached_;  // a ring of the cached pages, closed by an extra entry at the end
  int32_t referenced_ = 0;
};

}  // namespace sfi
