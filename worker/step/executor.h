#pragma once

#include "common/worker_options.h"
#include "worker/step/step_plan.h"

namespace sfi {

inline constexpr int kMaxStepsInFlight = 2;

// The one seam between the scheduler and a device. Steps run in the order of their submission. One thread makes all
// calls. A plan that breaks its contract, or a device fault, ends the process.
class Executor {
 public:
  virtual ~Executor() = default;

  virtual const WorkerLimits& limits() const = 0;
  // How many submitted, uncollected steps keep this device busiest. Up to kMaxStepsInFlight always work.
  virtual int preferred_steps_in_flight() const = 0;

  // Starts a step, and keeps no reference to `plan`.
  virtual void Submit(const StepPlan& plan) = 0;
  // Waits for the oldest uncollected step.
  virtual StepResult Collect() = 0;
};

}  // namespace sfi
