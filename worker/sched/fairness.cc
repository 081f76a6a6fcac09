#include <algorithm>
#include <tuple>
#include <utility>

#include "worker/sched/scheduler.h"

namespace sfi {

void Scheduler::CountRequest(ClientId client, int32_t change) {
  const size_t clients_before = open_requests_.size();
  if ((open_requests_[client] += change) == 0) open_requests_.erase(client);
  if (std::max(clients_before, open_requests_.size()) > 1) ranks_are_stale_ = true;
}

// Every client's first request comes before anyone's second, and so on. A priority above zero yields to other clients
// too, but one below zero only goes before its own client's requests.
void Scheduler::RankAcrossClients() {
  if (!std::exchange(ranks_are_stale_, false)) return;
  std::vector<Sequence*> open(waiting_.begin(), waiting_.end());
  open.insert(open.end(), running_.begin(), running_.end());
  std::ranges::sort(open, {},
                    [](const Sequence* s) { return std::tuple(s->request.client, s->request.priority, s->arrival); });
  const bool shared = open_requests_.size() > 1;
  waiting_.clear();
  const Sequence* previous = nullptr;
  for (Sequence* sequence : open) {
    const bool follows = shared && previous != nullptr && previous->request.client == sequence->request.client;
    sequence->rank = follows ? previous->rank + 1 : 0;
    sequence->tier = shared ? std::max(sequence->request.priority, 0) : sequence->request.priority;
    if (sequence->state == Sequence::State::kWaiting) waiting_.insert(sequence);
    previous = sequence;
  }
  std::ranges::sort(running_, MoreImportant());
  blocked_by_ = Obstacle::kNone;
}

// Room that comes free goes to the client that has least, but long outputs may free none for an hour. Preempting wastes
// work, so only a client's first request does it, after a wait, and never to another client's first.
void Scheduler::MakeWayForStarvedClient() {
  if (open_requests_.size() < 2 || waiting_.empty() || draining()) return;
  const Sequence* head = *waiting_.begin();
  if (head->rank > 0 || steps_ - head->arrival_step < options_.patience_steps) return;
  if (!free_slots_.empty() && blocked_by_ != Obstacle::kPages) return;
  const auto victim = std::find_if(running_.rbegin(), running_.rend(), [](const Sequence* s) { return s->rank > 0; });
  if (victim != running_.rend() && MoreImportant()(head, *victim)) Preempt(**victim);
}

}  // namespace sfi
