#include "kernels/cuda/medium_batch_matmul.cuh"
#include "kernels/cuda/resident_matmul.cuh"
#include "kernels/cuda/small_batch_matmul.h"
#include "kernels/cuda/small_batch_plan.cuh"

namespace sfi::cuda {
namespace {

using namespace small_batch;

template <typename Element, Ending kEnding, int kTokenTiles>
__global__ void __launch_bounds__(kThreads<Element>, kBlocksAtOnce<Element>)
    SmallBatchKernel(const __grid_constant__ Product product, const __grid_constant__ TileMaps maps) {
  LetNextStart();
  PrepareRing<Element, kTokenTiles>(product, maps);
  const auto start_of = [&](uint32_t block) { return static_cast<int32_t>(block * product.width / gridDim.x); };
  MultiplyShare<Element, kEnding, kTokenTiles>(product, maps,
                                               PlainShare{start_of(blockIdx.x), start_of(blockIdx.x + 1)});
}

template <typename Element, Ending kEnding>
void MultiplyAs(const Operands& operands, cudaStream_t stream) {
  if (operands.tokens > kSmallBatchTokens) return MultiplyMediumBatch(kEnding, operands, stream);
  SFI_CHECK(HasSmallBatchProduct(operands.weights));
  if (SuitsResidentProduct(kEnding, operands)) return MultiplyResident(kEnding, operands, stream);
  const Product product = Divide<Element>(operands, RowsPerOutput(kEnding), NumBlocks());
  Launch(operands.tokens <= 8 ? SmallBatchKernel<Element, kEnding, 1> : SmallBatchKernel<Element, kEnding, 2>,
         FullGrid<Element>(), stream, product,
         MapOperands<Element>(product, RowsPerOutput(kEnding), 1, operands.tokens));
}

template <Ending kEnding>
void Multiply(const Operands& operands, cudaStream_t stream) {
  if (operands.weights.is_int4()) return MultiplyAs<Int4, kEnding>(operands, stream);
  (operands.weights.is_fp8() ? MultiplyAs<Fp8, kEnding> : MultiplyAs<Bf16, kEnding>)(operands, stream);
}

}  // namespace

bool HasSmallBatchProduct(const WeightMatrix& weights) { return SuitsRing(weights, NumBlocks()); }

void ProjectNormed(const WeightMatrix& weights, const Bf16* bias, const DeferredNorm& input, int32_t tokens,
                   Bf16* output, cudaStream_t stream) {
  Multiply<Ending::kStore>({weights, input.scaled, bias, output, input, tokens}, stream);
}

void ProjectNormedToLogits(const WeightMatrix& weights, const DeferredNorm& input, int32_t tokens, float* output,
                           cudaStream_t stream) {
  SFI_CHECK(!weights.is_quantized());
  MultiplyAs<Bf16, Ending::kLogits>({weights, input.scaled, nullptr, output, input, tokens}, stream);
}

void ProjectNormedAndGate(const WeightMatrix& weights, const DeferredNorm& input, int32_t tokens, Bf16* output,
                          cudaStream_t stream) {
  Multiply<Ending::kGate>({weights, input.scaled, nullptr, output, input, tokens}, stream);
}

void ProjectIntoResidual(const WeightMatrix& weights, const Bf16* input, int32_t tokens, float* residual,
                         const Bf16* next_gain, const DeferredNorm& next, cudaStream_t stream) {
  Multiply<Ending::kResidual>({weights, input, next_gain, residual, next, tokens}, stream);
}

}  // namespace sfi::cuda
