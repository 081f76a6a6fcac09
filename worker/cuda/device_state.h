#pragma once

#include <array>
#include <cstdint>

#include "common/worker_options.h"
#include "kernels/cuda/decode_attention.h"
#include "kernels/cuda/delta_net.h"
#include "kernels/cuda/echo.h"
#include "kernels/cuda/prefill_choice.h"
#include "kernels/cuda/routing.h"
#include "kernels/cuda/sampler.h"
#include "kernels/cuda/selector.h"
#include "kernels/cuda/small_batch_matmul.h"
#include "kernels/cuda/wide_attention.h"
#include "kernels/cuda/widen_pages.h"
#include "worker/cuda/resources.h"
#include "worker/model/model_config.h"

namespace sfi::cuda {

// Up to `gated`, each is [batch token][...]. `logits` is [sampling row][vocab_size].
struct Activations {
  float* residual;
  float* trunk;       // only with sandwich norms: see Branch
  float* aside;       // only if each branch has a norm: likewise
  DeferredNorm norm;  // for a large batch, `scaled` holds the finished norm
  float2* rotations;
  float2* local_rotations;
  float* query_scales;  // null in a model that does not scale its queries
  std::array<Bf16*, kSelectorLanes> qkv;
  Bf16* attention_gates;  // null unless attention is gated
  Bf16* attended;         // the output of either mixer
  Bf16* gate_up;
  Bf16* gated;
  float* logits;
  Bf16* widened_weights;  // room for any one quantised matrix that is not a routed expert's
  Bf16* reordered;        // a product's input, for a matrix with an input_order
};

// Rows are those of kernels/cuda/routing.h.
struct MixtureScratch {
  RoutingScratch routing;
  Bf16* gated;    // [row][an expert's width]
  Bf16* outputs;  // [row][hidden]
};

// The arrays of Store::kSlotStates, or those of Store::kSnapshots.
struct StateStore {
  DeltaState* heads;  // [block][state head]
  Bf16* rings;        // [block][ring element]
};

// For the layers without pages. All null in a model that has none.
struct StateBuffers {
  StateStore slots;
  StateStore snapshots;
  DeltaKept* kept;    // [slot][state head]
  Bf16* projections;  // in place of Activations::qkv, which a selection may still read
  float* gates;       // see DeltaLayer
  TiledChunk* chunks;
  DeltaTile* tiles;
};

// Every array on the GPU but the weights. A DeviceArena owns them.
struct DeviceState {
  Slots slots;
  Step step;
  const uint8_t* is_boundary;
  Activations activations;
  MixtureScratch mixture;
  StateBuffers unpaged;
  float* gathered_logits;  // see JoinLogits
  int32_t* prefill_schedules;
  PrefillScratch prefill;
  ChoiceScratch page_choice;
  WidenedPages widened;  // only for an FP8 pool
  ContextToWiden* contexts_to_widen;
  AttentionScratch attention;
  float* wide_partials;
  EchoScratch echo;
  SamplerScratch sampler;

  KvPool pool;
  std::array<RecordedAttention, kSelectorLanes> recorded;
  std::array<SelectorScratch, kSelectorLanes> selector;
  float* gathered_scores;  // see SelectorExchanges
};

PrefillShape PrefillShapeOf(const ModelConfig& config, int32_t num_pages);

MixtureScratch AllocateMixture(const ModelConfig& config, int64_t tokens, DeviceArena& memory);

// All but the pool and the Selector's scratch, whose sizes depend on the memory that this leaves.
DeviceState AllocateFixedState(const ModelConfig& config, const WorkerOptions& options, const WorkerLimits& limits,
                               DeviceArena& memory);

// For a rank that is linked to others.
void AllocateGatheredLogits(const ModelConfig& config, int32_t ranks, const WorkerLimits& limits, DeviceArena& memory,
                            DeviceState& state);

// About what AllocatePool needs for each of WorkerLimits::selector_tokens.
int64_t SelectorBytesPerToken(const ModelConfig& config, int32_t ranks);

void AllocatePool(const ModelConfig& config, const WorkerOptions& options, const WorkerLimits& limits,
                  DeviceArena& memory, DeviceState& state);

}  // namespace sfi::cuda
