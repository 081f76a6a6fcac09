#pragma once

#include <cstdint>

#include "kernels/common/delta_net.h"
#include "kernels/cuda/decode_work.h"
#include "kernels/cuda/device_views.h"
#include "kernels/cuda/small_batch_matmul.h"
#include "kernels/cuda/tiled_chunks.h"

// The kernels of kernels/common/delta_net.h.
namespace sfi::cuda {

// One value head's query, key and value of one token, before the convolution.
struct alignas(16) DeltaInput {
  Bf16 parts[kDeltaParts][kDeltaHeadDim];
};

// What a snapshot holds of one value head.
struct DeltaState {
  float matrix[kDeltaHeadDim][kDeltaHeadDim];  // [value dimension][key dimension]
  DeltaInput tail[kConvolutionTaps - 1];       // the last tokens that are in it
};

// The tokens after those, which a decode row has kept.
struct DeltaKept {
  DeltaInput inputs[kMaxRowTokens];
  DeltaGates gates[kMaxRowTokens];
};

// One value head's share of kChunkTileTokens tokens of a prefill: see delta_prefill.cu. Rows are padded against bank
// conflicts, since it is copied to shared memory as it is.
struct alignas(16) DeltaTile {
  Bf16 parts[kDeltaParts][kChunkTileTokens][kDeltaHeadDim + 8];
  Bf16 solution[kChunkTileTokens][kChunkTileTokens + 8];
  Bf16 mixing[kChunkTileTokens][kChunkTileTokens + 8];
  float log_decays[kChunkTileTokens];  // summed from the tile's start
};

struct DeltaWeightsView {
  const Bf16* convolution;  // [channel][tap]
  const float* log_rates;
  const float* decay_biases;
  const Bf16* norm;
  float epsilon;
};

struct DeltaLayer {
  DeltaShape shape;
  DeltaWeightsView weights;
  // This layer's first head in slot 0, and the heads of all layers in a slot.
  DeltaState* states;
  DeltaKept* kept;
  int32_t slot_heads;
  const Bf16* projections;  // [batch token][projection_width]
  const float* gates;       // [batch token][b, a][value head]
  Bf16* output;             // [batch token][value_width]
};

// Where every row has one token, working out its gates costs less than a kernel for their product would.
struct GateProduct {
  WeightMatrix weights{};  // in bf16; without data, DeltaLayer::gates are read
  DeferredNorm input{};
};

// The recurrent form, for the step's decode rows. `rows` may be padded past them.
void DecodeDeltaNet(const DeltaLayer& layer, const GateProduct& gates, const Step& step, int32_t rows,
                    cudaStream_t stream);

// The chunked form, on tensor cores. `tiles` is scratch: [tile][value head].
void PrefillDeltaNet(const DeltaLayer& layer, const TiledChunks& prefill, DeltaTile* tiles, cudaStream_t stream);

}  // namespace sfi::cuda
