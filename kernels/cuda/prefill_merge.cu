#include "kernels/cuda/four_floats.cuh"
#include "kernels/cuda/prefill_merge.h"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 4;  // elements of one head

// What one thread works on. Vectors count heads of head_dim elements.
struct Place {
  int32_t token;  // in the batch; negative past the chunk's end
  int32_t head;
  int32_t element;
  int64_t first_vector;  // in the first piece
  int64_t piece_vectors;
};

__device__ Place PlaceOf(const PrefillShape& shape, const SplitChunk& chunk) {
  const KvLayout& layout = shape.layout;
  const int32_t group = shape.num_heads / layout.num_kv_heads;
  const auto index = static_cast<int32_t>(blockIdx.x * kThreads + threadIdx.x) * kPerThread;
  const int32_t token = index / layout.head_dim / shape.num_heads;
  const int32_t head = index / layout.head_dim % shape.num_heads;
  const int64_t row = chunk.first_row + token * group + head % group;
  return {token < chunk.num_tokens ? chunk.first_token + token : -1, head, index % layout.head_dim,
          row * layout.num_kv_heads + head / group, int64_t{chunk.num_tokens} * shape.num_heads};
}

__global__ void SpreadQueriesKernel(PrefillShape shape, const SplitChunk* chunks, PrefillOperands operands) {
  const SplitChunk chunk = chunks[blockIdx.y];
  const Place place = PlaceOf(shape, chunk);
  if (place.token < 0) return;
  const int32_t head_dim = shape.layout.head_dim;
  const Bf16* query = operands.queries + int64_t{place.token} * operands.query_stride + place.head * head_dim;
  const uint2 four = *reinterpret_cast<const uint2*>(query + place.element);
  for (int32_t piece = 0; piece < chunk.num_pieces; ++piece) {
    const int64_t vector = place.first_vector + piece * place.piece_vectors;
    *reinterpret_cast<uint2*>(operands.scratch.pieces + vector * head_dim + place.element) = four;
  }
}

__global__ void MergePiecesKernel(PrefillShape shape, const SplitChunk* chunks, PrefillOperands operands) {
  const SplitChunk chunk = chunks[blockIdx.y];
  const Place place = PlaceOf(shape, chunk);
  if (place.token < 0) return;
  const PrefillScratch& scratch = operands.scratch;
  const int32_t head_dim = shape.layout.head_dim;
  const int64_t own_vector = int64_t{place.token} * shape.num_heads + place.head;
  Bf16* output = operands.output + own_vector * head_dim + place.element;
  float4 sum = LoadFour(output);
  float top = scratch.chunk_lse[own_vector];
  float total = 1;
#pragma unroll 8
  for (int32_t piece = 0; piece < chunk.num_pieces; ++piece) {
    const int64_t vector = place.first_vector + piece * place.piece_vectors;
    const float4 part = LoadFour(scratch.pieces + vector * head_dim + place.element);
    const float lse = scratch.piece_lse[vector];
    const float new_top = fmaxf(top, lse);
    const float kept = exp2f(top - new_top);
    const float weight = exp2f(lse - new_top);
    sum = {kept * sum.x + weight * part.x, kept * sum.y + weight * part.y, kept * sum.z + weight * part.z,
           kept * sum.w + weight * part.w};
    total = kept * total + weight;
    top = new_top;
  }
  StoreProducts(sum, {1, 1, 1, 1}, 1 / total, output);
}

// A block for each token. Its threads all read a log-sum-exp before any changes it.
__global__ void MergeSinksKernel(int32_t num_heads, int32_t head_dim, int32_t first_token, PrefillOperands operands) {
  const int64_t first_vector = int64_t{first_token + blockIdx.x} * num_heads;
  float* lse = operands.scratch.chunk_lse + first_vector;
  const auto lead_of_sink = [&](int32_t head) { return operands.sinks[head] * kLog2E - lse[head]; };
  for (int32_t i = threadIdx.x * kPerThread; i < num_heads * head_dim; i += kThreads * kPerThread) {
    Bf16* output = operands.output + first_vector * head_dim + i;
    StoreProducts(LoadFour(output), {1, 1, 1, 1}, 1 / (1 + exp2f(lead_of_sink(i / head_dim))), output);
  }
  __syncthreads();
  for (int32_t head = threadIdx.x; head < num_heads; head += kThreads) {
    const float lead = lead_of_sink(head);
    lse[head] += fmaxf(lead, 0) + log2f(1 + exp2f(-fabsf(lead)));
  }
}

LaunchShape GridOf(const PrefillShape& shape, const DeviceSplits& splits) {
  const int32_t elements = splits.most_tokens * shape.num_heads * shape.layout.head_dim;
  return {dim3(CeilDiv(elements, kThreads * kPerThread), splits.count), kThreads};
}

}  // namespace

void SpreadQueries(const PrefillShape& shape, const DeviceSplits& splits, const PrefillOperands& operands,
                   cudaStream_t stream) {
  Launch(SpreadQueriesKernel, GridOf(shape, splits), stream, shape, splits.chunks, operands);
}

void MergePieces(const PrefillShape& shape, const DeviceSplits& splits, const PrefillOperands& operands,
                 cudaStream_t stream) {
  Launch(MergePiecesKernel, GridOf(shape, splits), stream, shape, splits.chunks, operands);
}

void MergeSinks(const PrefillShape& shape, int32_t first_token, int32_t end_token, const PrefillOperands& operands,
                cudaStream_t stream) {
  Launch(MergeSinksKernel, {dim3(end_token - first_token), kThreads}, stream, shape.num_heads, shape.layout.head_dim,
         first_token, operands);
}

}  // namespace sfi::cuda
