#pragma once

#include <cstdint>

#include "kernels/common/router.h"
#include "kernels/cuda/device_views.h"
#include "kernels/cuda/grouped_matmul.h"
#include "kernels/cuda/small_batch_matmul.h"

// The two ends of a mixture of experts: sending tokens to experts, and adding up what those make of them. In between, a
// token has a row for each of its experts, and an expert's rows lie together.
namespace sfi::cuda {

struct ExpertChoice {
  int32_t expert;
  int32_t row;
  float weight;
};

// A shared expert that is shaped like the others can be held after them. It is then every token's last choice.
enum class SharedChoice : uint8_t {
  kNone,
  kPlain,
  kGated,  // weighted by the sigmoid of the logit after the experts'
};
inline constexpr int32_t kGateLogits = 8;  // that logit is repeated, which keeps the next token's aligned

struct RoutingScratch {
  float* logits;          // [token][Routing::Logits]: the router's
  float* scores;          // [token][experts]: what ranks the experts if the router has a bias
  ExpertChoice* choices;  // [token][Routing::Choices], the best first
  int32_t* row_tokens;    // [token * Routing::Choices]
  float* norm_scales;     // [kMediumBatchTokens]: what a DeferredNorm still lacks
  TokenTile* tiles;       // [MaxTiles]
  int32_t* num_tiles;
  int32_t* arrivals;  // zero between launches

  // No list of tiles for up to so many rows is longer.
  static int64_t MaxTiles(int64_t rows, int32_t experts) {
    return rows / static_cast<int32_t>(TileSize::kSmall) + experts;
  }
};

struct Routing {
  RoutingScratch scratch;
  int32_t experts;
  int32_t per_token;
  RouterRule rule;
  const float* bias;  // [experts]; may be null for RouterScoring::kSoftmax
  int32_t hidden;
  int32_t tokens;
  const StepHeader* padded = nullptr;  // if not null, the tokens past its decode rows go to no expert
  SharedChoice shared = SharedChoice::kNone;

  // These two are a token's.
  SFI_HOST_DEVICE int32_t Logits() const { return experts + (shared == SharedChoice::kGated ? kGateLogits : 0); }
  SFI_HOST_DEVICE int32_t Choices() const { return per_token + (shared != SharedChoice::kNone ? 1 : 0); }
  SFI_HOST_DEVICE int32_t Groups() const { return experts + (shared != SharedChoice::kNone ? 1 : 0); }
  SFI_HOST_DEVICE int32_t LiveTokens() const { return padded != nullptr ? padded->num_decode_tokens : tokens; }
};

// Chooses from the logits, with ties to the lower index, and groups the rows. With `norm` it also writes norm_scales.
TileList RouteTokens(const Routing& routing, const DeferredNorm* norm, cudaStream_t stream);

// After RouteTokens: multiplies the weight of each choice by its expert's entry of `scales`.
void ScaleChoices(const Routing& routing, const float* scales, cudaStream_t stream);

// residual[token][hidden] += the weighted sum of the token's rows of `outputs`, in the order of its choices. With a
// `next_gain` it also writes `next` for that norm.
void AddExpertOutputs(const Routing& routing, const Bf16* outputs, float* residual, const Bf16* next_gain,
                      const DeferredNorm& next, cudaStream_t stream);

}  // namespace sfi::cuda
