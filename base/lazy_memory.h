#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace sfi {

struct Unmap {
  size_t bytes = 0;
  void operator()(void* address) const;
};

// Zeroed, page-aligned memory that takes up room only once it is written, on huge pages where the system has them.
using LazyMemory = std::unique_ptr<void, Unmap>;

absl::StatusOr<LazyMemory> ReserveMemory(int64_t bytes);

}  // namespace sfi
