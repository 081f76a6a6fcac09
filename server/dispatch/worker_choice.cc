#include "server/dispatch/worker_choice.h"

#include <algorithm>
#include <utility>

namespace sfi {
namespace {

constexpr RestartBackoff::Duration kShortestDelay{500};
constexpr RestartBackoff::Duration kLongestDelay{30'000};
constexpr RestartBackoff::Duration kSteadyUptime{60'000};  // a worker that served this long is not in a crash loop
// A token that need not be prefilled outweighs this many that the worker holds for others. So a long conversation stays
// where it is, while requests that share only a system prompt still spread out.
constexpr double kPrefixWeight = 8;

std::pair<WorkerState, double> Rank(const WorkerStanding& worker) {
  const double rows = static_cast<double>(worker.requests) / static_cast<double>(worker.max_requests);
  const double pages = static_cast<double>(worker.tokens) / static_cast<double>(worker.max_tokens);
  const double prefix = static_cast<double>(worker.prefix_tokens) / static_cast<double>(worker.max_tokens);
  const bool overloaded = rows >= 1 || pages >= 1;
  return {worker.state, rows + pages - (overloaded ? 0 : kPrefixWeight * prefix)};
}

}  // namespace

std::optional<int32_t> ChooseWorker(std::span<const WorkerStanding> workers) {
  const auto best = std::min_element(workers.begin(), workers.end(),
                                     [](const auto& left, const auto& right) { return Rank(left) < Rank(right); });
  if (best == workers.end() || best->state == WorkerState::kFailing) return std::nullopt;
  return static_cast<int32_t>(best - workers.begin());
}

RestartBackoff::Duration RestartBackoff::Next(Duration uptime) {
  const Duration delay = uptime >= kSteadyUptime ? Duration::zero() : next_;
  next_ = std::clamp(2 * delay, kShortestDelay, kLongestDelay);
  return delay;
}

}  // namespace sfi
