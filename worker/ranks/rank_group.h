#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/model/model_weights.h"
#include "worker/ranks/collective.h"
#include "worker/step/executor.h"

namespace sfi {

// One rank's share of a model, as worker/model/sharding.h cuts it.
struct RankSetup {
  ModelConfig config;
  ModelWeights weights;
  RankLinks links;
  LoadProgressCallback on_progress;  // only until the rank has been made
};

// Called on all ranks' threads at once. It must not use the links, since another rank may have failed to start.
using RankFactory = std::function<absl::StatusOr<std::unique_ptr<Executor>>(RankSetup)>;

// Makes an Executor for each of `links`, and returns one that stands for all before a single scheduler. Each rank has a
// thread, on which it is made, called and destroyed. All get every plan and mask, and each keeps its own slots and
// samples for itself. Ranks that disagree on a token or on the kind of a step end the process.
// A single rank is returned as it is, with no thread.
absl::StatusOr<std::unique_ptr<Executor>> CreateRanks(const ModelConfig& config, const ModelWeights& weights,
                                                      std::vector<RankLinks> links,
                                                      const LoadProgressCallback& on_progress,
                                                      const RankFactory& create);

}  // namespace sfi
