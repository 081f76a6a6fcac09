#include "kernels/common/router.h"
#include "kernels/common/soft_cap.h"
#include "kernels/common/vocabulary_split.h"
#include "kernels/cuda/four_floats.cuh"
#include "kernels/cuda/head_vector.cuh"
#include "kernels/cuda/token_ops.h"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 256;

// Thread i writes entry i of the block's token.
__device__ void WriteRotation(const Rotary& rotary, int32_t position) {
  static_assert(kMaxHeadDim / 2 <= kThreads);
  const auto dimension = static_cast<int32_t>(threadIdx.x);
  if (dimension >= rotary.head_dim / 2) return;
  float2 rotation{1, 0};
  if (dimension < 2 * rotary.pairs) {
    float sine, cosine;
    sincosf(static_cast<float>(position) * rotary.inverse_frequencies[dimension % rotary.pairs], &sine, &cosine);
    if (2 * rotary.pairs < rotary.head_dim && dimension < rotary.pairs) sine = -sine;
    rotation = {cosine * rotary.amplitude, sine * rotary.amplitude};
  }
  rotary.rotations[blockIdx.x * (rotary.head_dim / 2) + dimension] = rotation;
}

__global__ void __launch_bounds__(kThreads) EmbedKernel(Embedding embedding, Slots slots, Step step) {
  static_assert(kSquareSumParts == kThreads);
  LetNextStart();
  const int32_t index = blockIdx.x;
  const bool live = index < (embedding.live_tokens > 0 ? embedding.live_tokens : step.header->num_decode_tokens);
  const BatchToken token = live ? step.tokens[index] : BatchToken{};
  const int32_t hidden = embedding.table.inputs;
  const int64_t row = (live ? slots.Tokens(token.slot)[token.position] : 0) - embedding.first_token;
  const bool is_own = row >= 0 && row < embedding.table.outputs;
  const int64_t offset = int64_t{index} * hidden;

  float squares = 0;
#pragma unroll 4
  for (int32_t i = threadIdx.x * 4; i < hidden; i += kThreads * 4) {
    const float4 values =
        is_own ? LoadFour(static_cast<const Bf16*>(embedding.table.data) + row * hidden + i) : float4{};
    *reinterpret_cast<float4*>(embedding.residual + offset + i) = values;
    if (embedding.first_gain == nullptr) continue;
    squares += SquareSum(values);
    StoreProducts(values, LoadFour(embedding.first_gain + i), 1.0F, embedding.norm.scaled + offset + i);
  }
  WriteRotation(embedding.rotary, token.position);
  WriteRotation(embedding.local_rotary, token.position);
  if (threadIdx.x == 0 && embedding.query_scales != nullptr) {
    embedding.query_scales[index] = embedding.query_scaling.At(token.position);
  }
  if (embedding.first_gain == nullptr) return;
  squares = BlockReduce<kThreads>(squares, Add{});
  embedding.norm.square_sums[index * kSquareSumParts + threadIdx.x] = threadIdx.x == 0 ? squares : 0.0F;
}

__device__ float4* TokenOf(const RmsNorm& norm, float* tokens) {
  const int64_t token = norm.gather != nullptr ? norm.gather[blockIdx.x].last_token : blockIdx.x;
  return reinterpret_cast<float4*>(tokens + token * norm.hidden);
}

__device__ float SquareSumOfToken(const float4* values, int32_t hidden) {
  float squares = 0;
#pragma unroll 4
  for (int32_t i = threadIdx.x; i < hidden / 4; i += kThreads) squares += SquareSum(values[i]);
  return BlockReduce<kThreads>(squares, Add{});
}

// A thread touches only the elements that it is responsible for in every other loop over the token.
__device__ void WriteNorm(const RmsNorm& norm, float4* source, float squares, bool clears) {
  const bool defers = norm.square_sums != nullptr;
  if (defers) norm.square_sums[blockIdx.x * kSquareSumParts + threadIdx.x] = threadIdx.x == 0 ? squares : 0.0F;
  const float scale = norm.factor * (defers ? 1.0F : rsqrtf(squares / norm.hidden + norm.epsilon));
#pragma unroll 4
  for (int32_t i = threadIdx.x; i < norm.hidden / 4; i += kThreads) {
    StoreProducts(source[i], LoadFour(norm.gain + 4 * i), scale,
                  norm.output + int64_t{blockIdx.x} * norm.hidden + 4 * i);
    if (clears) source[i] = {};
  }
}

__global__ void __launch_bounds__(kThreads) NormKernel(RmsNorm norm) {
  LetNextStart();
  for (int32_t i = threadIdx.x * 64; i < norm.hidden; i += kThreads * 64) PrefetchToL2(norm.gain + i);
  WaitForPrevious();
  float4* source = TokenOf(norm, norm.residual);
  WriteNorm(norm, source, SquareSumOfToken(source, norm.hidden), norm.clears_residual);
}

// Calls use(i, four elements) for this thread's share of the norm of one token's `values`.
template <typename Use>
__device__ void ForEachNormed(const RmsNorm& norm, const float4* values, const Bf16* gain, Use use) {
  const float scale = rsqrtf(SquareSumOfToken(values, norm.hidden) / norm.hidden + norm.epsilon);
#pragma unroll 4
  for (int32_t i = threadIdx.x; i < norm.hidden / 4; i += kThreads) {
    const float4 x = values[i];
    const float4 g = LoadFour(gain + 4 * i);
    use(i, float4{x.x * scale * g.x, x.y * scale * g.y, x.z * scale * g.z, x.w * scale * g.w});
  }
}

__device__ float4 ScaledSum(float4 a, float4 b, float factor) {
  return {(a.x + b.x) * factor, (a.y + b.y) * factor, (a.z + b.z) * factor, (a.w + b.w) * factor};
}

__global__ void __launch_bounds__(kThreads) SetAsideKernel(RmsNorm norm, float* aside) {
  LetNextStart();
  WaitForPrevious();
  float4* added = TokenOf(norm, norm.residual);
  ForEachNormed(norm, added, norm.gain, [&](int32_t i, float4 normed) {
    TokenOf(norm, aside)[i] = normed;
    added[i] = {};
  });
}

__global__ void __launch_bounds__(kThreads) JoinBranchKernel(Branch branch, RmsNorm norm) {
  const bool starts = branch.gain == nullptr;
  LetNextStart();
  for (int32_t i = threadIdx.x * 64; i < norm.hidden; i += kThreads * 64) {
    PrefetchToL2(norm.gain + i);
    if (!starts) PrefetchToL2(branch.gain + i);
  }
  const float factor = starts ? branch.embedding_scale : branch.scalar != nullptr ? *branch.scalar : 1;
  WaitForPrevious();
  float4* added = TokenOf(norm, norm.residual);
  float4* trunk = TokenOf(norm, branch.trunk);
  if (branch.inner_gain != nullptr) {
    const float4* aside = TokenOf(norm, branch.aside);
    ForEachNormed(norm, added, branch.inner_gain,
                  [&](int32_t i, float4 normed) { added[i] = ScaledSum(aside[i], normed, 1); });
  }
  float squares = 0;
  const auto join = [&](int32_t i, float4 values) {
    const float4 sum = ScaledSum(starts ? float4{} : trunk[i], values, factor);
    squares += SquareSum(sum);
    trunk[i] = sum;
    added[i] = {};
  };
  if (starts) {
    for (int32_t i = threadIdx.x; i < norm.hidden / 4; i += kThreads) join(i, added[i]);
  } else {
    ForEachNormed(norm, added, branch.gain, join);
  }
  WriteNorm(norm, trunk, BlockReduce<kThreads>(squares, Add{}), /*clears=*/false);
}

__global__ void __launch_bounds__(kThreads) SoftCapKernel(float* logits, int64_t count, float cap) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) logits[index] = SoftCap(logits[index], cap);
}

// Block (row, rank, stretch).
__global__ void __launch_bounds__(kThreads) JoinKernel(const float* parts, int32_t vocab_size, float* logits) {
  const int64_t row = blockIdx.x;
  const auto ranks = static_cast<int32_t>(gridDim.y);
  const int32_t first = FirstToken(vocab_size, blockIdx.y, ranks);
  const int32_t count = FirstToken(vocab_size, blockIdx.y + 1, ranks) - first;
  const float* part = parts + int64_t{blockIdx.y} * gridDim.x * CeilDiv(vocab_size, ranks);
  const int32_t token = blockIdx.z * kThreads + threadIdx.x;
  if (token < count) logits[row * vocab_size + first + token] = part[row * count + token];
}

// Thread (x, token) combines eight elements of two vectors.
template <typename Combine>
__device__ void CombineEight(const Bf16* first, const Bf16* second, Bf16* target, int32_t width, Combine combine) {
  const int32_t i = (blockIdx.y * kThreads + threadIdx.x) * 8;
  LetNextStart();
  WaitForPrevious();
  if (i >= width) return;
  const uint4 a = *reinterpret_cast<const uint4*>(first + i);
  const uint4 b = *reinterpret_cast<const uint4*>(second + i);
  const auto pair = [&](uint32_t x, uint32_t y) {
    return PackBf16(combine(LowFloat(x), LowFloat(y)), combine(HighFloat(x), HighFloat(y)));
  };
  *reinterpret_cast<uint4*>(target + i) = {pair(a.x, b.x), pair(a.y, b.y), pair(a.z, b.z), pair(a.w, b.w)};
}

__global__ void __launch_bounds__(kThreads) BiasKernel(Bf16* values, const Bf16* bias, int32_t width) {
  Bf16* row = values + int64_t{blockIdx.x} * width;
  CombineEight(row, bias, row, width, Add{});
}

// Thread (x, token) has eight elements.
__global__ void __launch_bounds__(kThreads) FloatBiasKernel(float* values, const Bf16* bias, int32_t width) {
  const int32_t first = (blockIdx.y * kThreads + threadIdx.x) * 8;
  LetNextStart();
  WaitForPrevious();
  for (int32_t i = first; i < Min(first + 8, width); i += 4) {
    auto& sum = *reinterpret_cast<float4*>(values + int64_t{blockIdx.x} * width + i);
    const float4 add = LoadFour(bias + i);
    sum = {sum.x + add.x, sum.y + add.y, sum.z + add.z, sum.w + add.w};
  }
}

template <Activation kActivation>
__global__ void __launch_bounds__(kThreads) GateKernel(const Bf16* gate_up, Bf16* output, int32_t width) {
  const Bf16* gate = gate_up + int64_t{blockIdx.x} * 2 * width;
  CombineEight(gate, gate + width, output + int64_t{blockIdx.x} * width, width,
               [](float x, float up) { return (kActivation == Activation::kGelu ? Gelu(x) : Silu(x)) * up; });
}

__global__ void __launch_bounds__(kThreads) OutputGateKernel(Bf16* values, const Bf16* gates, int32_t width) {
  const int64_t row = int64_t{blockIdx.x} * width;
  CombineEight(values + row, gates + row, values + row, width, [](float x, float gate) { return x * Sigmoid(gate); });
}

__global__ void __launch_bounds__(kThreads) SharedGateKernel(SharedExpertGate gate) {
  const int64_t token = blockIdx.x;
  LetNextStart();
  for (int32_t i = threadIdx.x * 64; i < gate.hidden; i += kThreads * 64) PrefetchToL2(gate.weights + i);
  WaitForPrevious();
  const bool is_deferred = gate.input.square_sums != nullptr;
  const float squares = is_deferred ? gate.input.square_sums[token * kSquareSumParts + threadIdx.x] : 0;
  float logit = 0;
#pragma unroll 4
  for (int32_t i = threadIdx.x * 4; i < gate.hidden; i += kThreads * 4) {
    const float4 x = LoadFour(gate.input.scaled + token * gate.hidden + i);
    const float4 w = LoadFour(gate.weights + i);
    logit += (x.x * w.x + x.y * w.y) + (x.z * w.z + x.w * w.w);
  }
  logit = BlockReduce<kThreads>(logit, Add{});
  if (is_deferred) logit *= rsqrtf(BlockReduce<kThreads>(squares, Add{}) / gate.hidden + gate.input.epsilon);
  Bf16* values = gate.values + token * gate.width;
  for (int32_t i = threadIdx.x * 4; i < gate.width; i += kThreads * 4) {
    StoreProducts(LoadFour(values + i), {1, 1, 1, 1}, Sigmoid(logit), values + i);
  }
}

// Thread (x, token) writes eight elements.
__global__ void __launch_bounds__(kThreads)
    ReorderKernel(const int32_t* order, const Bf16* input, Bf16* output, int32_t width) {
  const int32_t i = (blockIdx.y * kThreads + threadIdx.x) * 8;
  LetNextStart();
  const auto* sources = reinterpret_cast<const int4*>(order + Min(i, width - 8));
  const int4 a = sources[0];
  const int4 b = sources[1];
  WaitForPrevious();
  if (i >= width) return;
  const int64_t row = int64_t{blockIdx.x} * width;
  const auto pair = [&](int32_t low, int32_t high) { return input[row + low] | uint32_t{input[row + high]} << 16U; };
  *reinterpret_cast<uint4*>(output + row + i) = {pair(a.x, a.y), pair(a.z, a.w), pair(b.x, b.y), pair(b.z, b.w)};
}

LaunchShape EightWide(int32_t width, int32_t tokens) {
  return {dim3(tokens, CeilDiv(width, kThreads * 8)), kThreads, 0, Start::kEarly};
}

// A block for each token, and a warp for each of its heads in turn.
template <int kHeadDim, typename Element>
__global__ void __launch_bounds__(kThreads)
    PrefillHeadsKernel(PrefillHeads heads, KvPool pool, Slots slots, Step step) {
  using Vector = HeadVector<kHeadDim>;
  constexpr int kWarps = kThreads / kWarpSize;
  constexpr int kBatch = 4;  // loads in flight
  const int32_t index = heads.first_token + blockIdx.x;
  LetNextStart();
  if (heads.padded && index >= step.header->num_decode_tokens) return WaitForPrevious();
  const BatchToken token = step.tokens[index];
  const int32_t page = slots.ContextPages(token.slot)[token.position / kPageTokens];
  const Vector query_gain = Vector::LoadIfAny(heads.transform.query_gain);
  const Vector key_gain = Vector::LoadIfAny(heads.transform.key_gain);
  const int32_t first_value = heads.num_heads + pool.layout.num_kv_heads;
  const int32_t num_vectors = first_value + pool.layout.num_kv_heads;
  Bf16* projections = heads.qkv + int64_t{index} * num_vectors * kHeadDim;
  WaitForPrevious();
  const Vector rotation = Vector::LoadRotation(heads.transform.rotations, index);
  const float query_scale = heads.transform.QueryScale(index);

  for (int32_t first = Warp(); first < num_vectors; first += kBatch * kWarps) {
    Vector vectors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarps < num_vectors) vectors[i] = Vector::Load(projections + (first + i * kWarps) * kHeadDim);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int32_t head = first + i * kWarps;
      if (head >= num_vectors) break;
      Vector& vector = vectors[i];
      if (head >= first_value) {
        if (heads.transform.norms_values) vector.Normalise(heads.transform.epsilon);
        CacheValue<Element>(vector, pool, pool.layout.Cell(heads.layer, page, head - first_value),
                            token.position % kPageTokens);
        continue;
      }
      const bool is_query = head < heads.num_heads;
      if (heads.transform.query_gain != nullptr) {
        vector.Normalise(is_query ? query_gain : key_gain, heads.transform.epsilon);
      }
      vector.Rotate(rotation, heads.transform.partial_pairs);
      if (is_query) {
        vector.Scale(query_scale);
        vector.Store(projections + head * kHeadDim);
      } else {
        CacheKey<Element>(vector, pool, pool.layout.Cell(heads.layer, page, head - heads.num_heads),
                          token.position % kPageTokens);
      }
    }
  }
}

}  // namespace

void Embed(const Embedding& embedding, const Slots& slots, const Step& step, int32_t tokens, cudaStream_t stream) {
  // Not early: this launch is what lets the layers' kernels read the step's plan before they wait.
  Launch(EmbedKernel, {dim3(tokens), kThreads}, stream, embedding, slots, step);
}

void Normalise(const RmsNorm& norm, int32_t tokens, Start start, cudaStream_t stream) {
  Launch(NormKernel, {dim3(tokens), kThreads, 0, start}, stream, norm);
}

void JoinAndNormalise(const Branch& branch, const RmsNorm& norm, int32_t tokens, Start start, cudaStream_t stream) {
  Launch(JoinBranchKernel, {dim3(tokens), kThreads, 0, start}, stream, branch, norm);
}

void SetBranchAside(const RmsNorm& norm, float* aside, int32_t tokens, Start start, cudaStream_t stream) {
  Launch(SetAsideKernel, {dim3(tokens), kThreads, 0, start}, stream, norm, aside);
}

void CapLogits(float* logits, int64_t count, float cap, cudaStream_t stream) {
  Launch(SoftCapKernel, {dim3(CeilDiv<int64_t>(count, kThreads)), kThreads}, stream, logits, count, cap);
}

void JoinLogits(const float* parts, int32_t ranks, int32_t rows, int32_t vocab_size, float* logits,
                cudaStream_t stream) {
  const dim3 grid(rows, ranks, CeilDiv(CeilDiv(vocab_size, ranks), kThreads));
  Launch(JoinKernel, {grid, kThreads}, stream, parts, vocab_size, logits);
}

void AddBias(Bf16* values, const Bf16* bias, int32_t width, int32_t tokens, cudaStream_t stream) {
  Launch(BiasKernel, EightWide(width, tokens), stream, values, bias, width);
}

void AddBias(float* values, const Bf16* bias, int32_t width, int32_t tokens, cudaStream_t stream) {
  Launch(FloatBiasKernel, EightWide(width, tokens), stream, values, bias, width);
}

void Gate(Activation activation, const Bf16* gate_up, Bf16* output, int32_t width, int32_t tokens,
          cudaStream_t stream) {
  Launch(activation == Activation::kGelu ? GateKernel<Activation::kGelu> : GateKernel<Activation::kSilu>,
         EightWide(width, tokens), stream, gate_up, output, width);
}

void GateOutputs(Bf16* values, const Bf16* gates, int32_t width, int32_t tokens, cudaStream_t stream) {
  Launch(OutputGateKernel, EightWide(width, tokens), stream, values, gates, width);
}

void GateSharedExpert(const SharedExpertGate& gate, int32_t tokens, cudaStream_t stream) {
  Launch(SharedGateKernel, {dim3(tokens), kThreads, 0, Start::kEarly}, stream, gate);
}

void ReorderInput(const WeightMatrix& weights, const Bf16* input, Bf16* output, int32_t tokens, cudaStream_t stream) {
  Launch(ReorderKernel, EightWide(weights.inputs, tokens), stream, weights.input_order, input, output, weights.inputs);
}

void PreparePrefillHeads(const PrefillHeads& heads, const KvPool& pool, const Slots& slots, const Step& step,
                         int32_t tokens, cudaStream_t stream) {
  WithPoolFormat(pool, [&]<int kHeadDim, typename Element>() {
    Launch(PrefillHeadsKernel<kHeadDim, Element>, {dim3(tokens), kThreads, 0, Start::kEarly}, stream, heads, pool,
           slots, step);
  });
}

}  // namespace sfi::cuda
