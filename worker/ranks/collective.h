#pragma once

#include <cstdint>
#include <memory>
#include <span>

namespace sfi {

// One rank's end of a group of ranks. All make the same calls in the same order, with spans of the same sizes. Spans
// are in the memory of the rank's device. A device with streams may return once the call is queued on the rank's
// stream. There are no errors: a rank that fails ends the process, and the others with it.
class Collective {
 public:
  virtual ~Collective() = default;

  virtual int32_t rank() const = 0;
  virtual int32_t size() const = 0;

  // Replaces `values` with their sums over the ranks. All get the very same bits, so they route and sample alike.
  virtual void AllReduce(std::span<float> values) = 0;
  // Fills `all`, which is [size()][own.size()] and does not overlap `own`.
  virtual void AllGather(std::span<const float> own, std::span<float> all) = 0;
};

struct RankLinks {
  std::unique_ptr<Collective> all;
  std::unique_ptr<Collective> replicas;  // the neighbours that hold the same KV head, or this rank alone
};

}  // namespace sfi
