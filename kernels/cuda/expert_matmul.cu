#include "kernels/cuda/expert_choice.cuh"
#include "kernels/cuda/expert_matmul.h"
#include "kernels/cuda/small_batch_plan.cuh"

// In the first kernel, each choice of a token has an equal part of the blocks, and its outputs are multiplied by its
// weight. In the second, each token has such a part, and sums over its choices. Every block works out the choices for
// itself, which is quicker than waiting for a kernel that would.
namespace sfi::cuda {
namespace {

using namespace small_batch;

// With more choices than this in a step, reading an expert once for all of its tokens gains more.
constexpr int32_t kMaxChoices = 32;
constexpr int32_t kMaxQuantizedChoices = 16;
constexpr int32_t kMaxLogits = 512 + kGateLogits;

// In shared memory, after the ring's. Two blocks still fit a multiprocessor.
struct Choosing {
  ExpertChoice choices[kMaxChoices];
  float logits[kMaxLogits];
};
constexpr int32_t kChoosingOffset = kSharedBytes + sizeof(Ring);

// See PlainShare.
template <Ending kEnding>
struct ExpertShare {
  int32_t first_output;
  int32_t end_output;
  const ExpertChoice* choices;  // in shared memory, from the block's first on
  int32_t num_choices;
  int32_t first_row;

  __device__ int32_t Terms() const { return kEnding == Ending::kGate ? 1 : num_choices; }
  __device__ int32_t Matrix(int32_t term) const { return choices[term].expert; }
  __device__ int32_t InputRow(int32_t term) const { return first_row + term; }
  __device__ float GateFactor() const { return choices->weight; }
};

// By all threads. The scores borrow the room of the warps' sums.
template <typename Element>
__device__ const ExpertChoice* ChooseInBlock(const Product& product, const Routing& routing, int32_t token) {
  using Shared = SharedMemory<Element, 1>;
  static_assert(kMaxLogits * sizeof(float) <= Shared::kSumBytes);
  Choosing& own = *reinterpret_cast<Choosing*>(Shared::Stages() + kChoosingOffset);
#pragma unroll 1
  for (int32_t i = threadIdx.x; i < routing.Logits(); i += kThreads<Element>) {
    own.logits[i] = __ldcg(routing.scratch.logits + token * routing.Logits() + i);
  }
  __syncthreads();
  if (Warp() == 0) ChooseExperts(routing, own.logits, Shared::Exchange(product), own.choices);
  __syncthreads();
  return own.choices;
}

// The first kernel must wait for the logits, and lets the second start only then. So the second can read them at once,
// and fetch its first weights while the first runs.
template <typename Element, Ending kEnding>
__global__ void __launch_bounds__(kThreads<Element>, kBlocksAtOnce<Element>)
    ExpertKernel(const __grid_constant__ Product product, const __grid_constant__ TileMaps maps,
                 const __grid_constant__ Routing routing) {
  constexpr bool kIsGate = kEnding == Ending::kGate;
  PrepareRing<Element, 1>(product, maps);
  const auto blocks = static_cast<int32_t>(gridDim.x);
  const int32_t token_parts = kIsGate ? routing.Choices() : 1;
  const int32_t parts = routing.tokens * token_parts;
  const int32_t part = blockIdx.x * parts / blocks;
  const int32_t first_block = CeilDiv(part * blocks, parts);
  const int32_t part_blocks = CeilDiv((part + 1) * blocks, parts) - first_block;
  const int32_t own_block = static_cast<int32_t>(blockIdx.x) - first_block;
  const int32_t token = part / token_parts;
  const bool live = token < routing.LiveTokens();
  if (kIsGate || !live) WaitForPrevious();
  LetNextStart();

  if (live) {
    Product own = product;
    own.norm.square_sums += token * kSquareSumParts;
    if constexpr (kIsGate) {
      own.output = static_cast<Bf16*>(product.output) + part * product.width;
    } else {
      own.output = static_cast<float*>(product.output) + token * product.width;
      own.norm.scaled += token * product.width;
    }
    const ExpertShare<kEnding> share{.first_output = own_block * product.width / part_blocks,
                                     .end_output = (own_block + 1) * product.width / part_blocks,
                                     .choices = ChooseInBlock<Element>(product, routing, token) + part % token_parts,
                                     .num_choices = routing.Choices(),
                                     .first_row = kIsGate ? token : token * routing.Choices()};
    MultiplyShare<Element, kEnding, 1>(own, maps, share);
  }
  // The block has no outputs of the other tokens, so its parts of their norms are zero.
  if (!kIsGate && threadIdx.x < routing.LiveTokens() && threadIdx.x != token) {
    product.norm.square_sums[threadIdx.x * kSquareSumParts + blockIdx.x] = 0;
  }
}

template <typename Element, Ending kEnding>
void MultiplyAs(const Routing& routing, const Operands& operands, cudaStream_t stream) {
  constexpr bool kIsGate = kEnding == Ending::kGate;
  const int32_t choices = routing.tokens * routing.Choices();
  const Product product =
      Divide<Element>(operands, RowsPerOutput(kEnding), NumBlocks() / (kIsGate ? choices : routing.tokens),
                      kIsGate ? 1 : routing.Choices());
  LaunchShape shape = FullGrid<Element>();
  shape.shared_bytes = kChoosingOffset + sizeof(Choosing);
  Launch(ExpertKernel<Element, kEnding>, shape, stream, product,
         MapOperands<Element>(product, RowsPerOutput(kEnding), routing.Groups(), kIsGate ? routing.tokens : choices),
         routing);
}

template <Ending kEnding>
void Multiply(const Routing& routing, const Operands& operands, cudaStream_t stream) {
  if (operands.weights.is_int4()) return MultiplyAs<Int4, kEnding>(routing, operands, stream);
  (operands.weights.is_fp8() ? MultiplyAs<Fp8, kEnding> : MultiplyAs<Bf16, kEnding>)(routing, operands, stream);
}

}  // namespace

bool HasUngroupedProducts(const Routing& routing, const WeightMatrix& gate_up, const WeightMatrix& down) {
  const int32_t choices = routing.tokens * routing.Choices();
  const int32_t most = gate_up.is_quantized() ? kMaxQuantizedChoices : kMaxChoices;
  return routing.tokens <= kSmallBatchTokens && choices <= Min(most, NumBlocks()) && routing.Logits() <= kMaxLogits &&
         SuitsRing(gate_up, NumBlocks() / choices) && SuitsRing(down, NumBlocks() / routing.tokens, routing.Choices());
}

void AddUngroupedExperts(const Routing& routing, const WeightMatrix& gate_up, const WeightMatrix& down, Bf16* gated,
                         float* residual, const Bf16* next_gain, const DeferredNorm& norm, cudaStream_t stream) {
  SFI_CHECK(HasUngroupedProducts(routing, gate_up, down));
  Multiply<Ending::kGate>(routing, {gate_up, norm.scaled, nullptr, gated, norm, 1}, stream);
  Multiply<Ending::kResidual>(routing, {down, gated, next_gain, residual, norm, 1}, stream);
}

}  // namespace sfi::cuda
