#include "base/lazy_memory.h"

#include <sys/mman.h>

#include "absl/strings/str_format.h"

namespace sfi {

void Unmap::operator()(void* address) const { munmap(address, bytes); }

absl::StatusOr<LazyMemory> ReserveMemory(int64_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    return absl::ResourceExhaustedError(absl::StrFormat("cannot reserve %d MiB of memory", bytes / (1 << 20)));
  }
  madvise(address, bytes, MADV_HUGEPAGE);  // only a hint
  return LazyMemory(address, Unmap{static_cast<size_t>(bytes)});
}

}  // namespace sfi
