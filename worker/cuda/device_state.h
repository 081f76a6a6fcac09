#pragma once

#include <array>
#include <cstdint>

#include "common/worker_options.h"
#include "kernels/cuda/decode_attention.h"
#include "kernels/cuda/echo.h"
#include "kernels/cuda/prefill_attention.h"
#include "kernels/cuda/sampler.h"
#include "kernels/cuda/selector.h"
#include "kernels/cuda/small_batch_matmul.h"
#include "kernels/cuda/verify_attention.h"
#include "kernels/cuda/widen_pages.h"
#include "worker/cuda/resources.h"
#include "worker/model/model_config.h"

namespace sfi::cuda {

// A layer's selection runs under the next layer, so what it reads exists twice, and layers take turns.
inline constexpr int kSelectorInputs = 2;

// Each is [batch token][...], but for `logits`, which is [sampling row][vocab_size].
struct Activations {
  float* residual;
  DeferredNorm norm;  // for a large batch, `scaled` holds the finished norm
  float2* rotations;
  std::array<Bf16*, kSelectorInputs> qkv;
  Bf16* attended;
  Bf16* gate_up;
  Bf16* gated;
  float* logits;
};

// Every array on the GPU but the weights. A DeviceArena owns them.
struct DeviceState {
  Slots slots;
  Step step;
  const uint8_t* is_boundary;
  Activations activations;
  int32_t* prefill_schedules;
  WidenedPages widened;  // only for an FP8 pool
  ContextToWiden* contexts_to_widen;
  AttentionScratch attention;
  float* verify_partials;
  EchoScratch echo;
  SamplerScratch sampler;

  KvPool pool;
  std::array<RecordedAttention, kSelectorInputs> recorded;
  SelectorScratch selector;
};

KvLayout LayoutOf(const ModelConfig& config, int32_t num_pages);
PrefillShape PrefillShapeOf(const ModelConfig& config, int32_t num_pages);

// All but the pool and the Selector's scratch, whose sizes depend on the memory that this leaves.
DeviceState AllocateFixedState(const ModelConfig& config, const WorkerOptions& options, const WorkerLimits& limits,
                               DeviceArena& memory);

// About what AllocatePool needs for each of WorkerLimits::selector_tokens.
int64_t SelectorBytesPerToken(const ModelConfig& config);

void AllocatePool(const ModelConfig& config, KvType type, const WorkerLimits& limits, DeviceArena& memory,
                  DeviceState& state);

}  // namespace sfi::cuda
