#pragma once

#include <cstdint>

#include "kernels/common/activation.h"
#include "kernels/common/query_scaling.h"
#include "kernels/cuda/device_views.h"
#include "kernels/cuda/small_batch_matmul.h"

// The work on single tokens that lies between the products.
namespace sfi::cuda {

struct Rotary {
  const float* inverse_frequencies;  // [pairs]
  int32_t pairs;
  float amplitude;
  int32_t head_dim;   // zero if the model has no such rotary embedding
  float2* rotations;  // see HeadTransform
};

struct Embedding {
  WeightMatrix table;  // a rank's run of the vocabulary; other tokens get zeros
  int32_t first_token;
  Rotary rotary;
  Rotary local_rotary;
  QueryScaling query_scaling;
  int32_t live_tokens;     // the batch is padded past these; 0 means the step's decode tokens
  float* residual;         // [batch token][hidden]
  float* query_scales;     // see HeadTransform; may be null
  const Bf16* first_gain;  // if not null, `norm` is written for it
  DeferredNorm norm;
};

// Starts the residual of `tokens` batch tokens, and works out their rotations and query scales for all layers.
void Embed(const Embedding& embedding, const Slots& slots, const Step& step, int32_t tokens, cudaStream_t stream);

struct RmsNorm {
  float* residual;
  const Bf16* gain;
  const StepRow* gather;  // if not null, output i is for the last token of row i
  Bf16* output;
  int32_t hidden;
  float epsilon;
  float* square_sums = nullptr;  // if not null, the output and these are those of a DeferredNorm
  bool clears_residual = false;
  float factor = 1;  // on the output
};
void Normalise(const RmsNorm& norm, int32_t tokens, Start start, cudaStream_t stream);

// For a model that norms what each mixer and MLP adds. Products then add to a cleared `residual`, and the real one is
// `trunk`. Adds the first to the second, clears it, and goes on as Normalise does.
struct Branch {
  float* trunk;
  const Bf16* gain;  // null if the residual holds the embedding, which starts the trunk
  float embedding_scale;
  const float* scalar = nullptr;  // if not null, it multiplies the trunk after the sum
  // If not null, the branch is `aside` plus the norm of the residual with this gain.
  const Bf16* inner_gain = nullptr;
  float* aside = nullptr;
};
void JoinAndNormalise(const Branch& branch, const RmsNorm& norm, int32_t tokens, Start start, cudaStream_t stream);

// Moves the norm of the residual to `aside`, as floats, and clears the residual. `norm.output` is not used.
void SetBranchAside(const RmsNorm& norm, float* aside, int32_t tokens, Start start, cudaStream_t stream);

// See SoftCap.
void CapLogits(float* logits, int64_t count, float cap, cudaStream_t stream);

// logits[row][vocab_size] from parts[rank][rows * longest run], where a rank's are [row][its run of the vocabulary].
void JoinLogits(const float* parts, int32_t ranks, int32_t rows, int32_t vocab_size, float* logits,
                cudaStream_t stream);

// values[token][width] += bias
void AddBias(Bf16* values, const Bf16* bias, int32_t width, int32_t tokens, cudaStream_t stream);
void AddBias(float* values, const Bf16* bias, int32_t width, int32_t tokens, cudaStream_t stream);

// output[token][width] = activation(gate) * up, from gate_up[token][gate, up][width].
void Gate(Activation activation, const Bf16* gate_up, Bf16* output, int32_t width, int32_t tokens, cudaStream_t stream);

// values[token][width] *= sigmoid(gates[token][width])
void GateOutputs(Bf16* values, const Bf16* gates, int32_t width, int32_t tokens, cudaStream_t stream);

struct SharedExpertGate {
  const Bf16* weights;  // [hidden]
  DeferredNorm input;   // without square_sums if the norm is finished
  int32_t hidden;
  Bf16* values;  // [token][width]
  int32_t width;
};

// values[token] *= sigmoid(weights . input[token])
void GateSharedExpert(const SharedExpertGate& gate, int32_t tokens, cudaStream_t stream);

// output[token][i] = input[token][weights.input_order[i]]
void ReorderInput(const WeightMatrix& weights, const Bf16* input, Bf16* output, int32_t tokens, cudaStream_t stream);

struct PrefillHeads {
  Bf16* qkv;  // [batch token][query heads, key heads, value heads][head_dim]
  HeadTransform transform;
  int32_t num_heads;
  int32_t layer;
  int32_t first_token;
  bool padded = false;  // the tokens past the step's decode tokens are to be left alone
};

// For `tokens` tokens of prefills and wide steps: norms and rotates queries in place, and writes keys and values to
// their pages.
void PreparePrefillHeads(const PrefillHeads& heads, const KvPool& pool, const Slots& slots, const Step& step,
                         int32_t tokens, cudaStream_t stream);

}  // namespace sfi::cuda
