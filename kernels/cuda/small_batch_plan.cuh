#pragma once

#include <bit>

#include "kernels/cuda/small_batch_block.cuh"

// How the host lays out a small batch's product. `blocks` is the least number that share one product, and `terms` is
// that of PlainShare.
namespace sfi::cuda::small_batch {

// The next kernel's blocks take the places that this one's leave free, so only a full grid keeps them spread evenly.
inline int32_t NumBlocks() { return Min(Gpu().multiprocessors, kSquareSumParts); }

inline int32_t FactorBytes(const WeightMatrix& weights, int32_t rows_per_output, int32_t blocks) {
  if (!weights.is_fp8()) return 0;
  return FactorTable::Bytes(weights.scales, CeilDiv(weights.outputs / rows_per_output, blocks), rows_per_output);
}

inline bool SuitsRing(const WeightMatrix& weights, int32_t blocks, int32_t terms = 1) {
  // An FP8 row may end in the middle of a panel. What follows it there meets zeros, but needs a scale that is finite.
  const bool scales_halves = weights.is_fp8() && 1 << weights.scales.column_shift < kPanelColumns<Fp8>;
  return HasDeepPipelines(Gpu().code_architecture) &&
         weights.inputs % (scales_halves ? kPanelColumns<Fp8> : kPanelColumns<Bf16>) == 0 &&
         terms * Max(FactorBytes(weights, 1, blocks), FactorBytes(weights, 2, blocks)) <= kMaxFactorBytes;
}

template <typename Element>
Product Divide(const Operands& operands, int32_t rows_per_output, int32_t blocks, int32_t terms = 1) {
  constexpr int32_t kStageLines = kIsInt4<Element> ? 300 : kIsFp8<Element> ? 200 : 160;
  constexpr int32_t kFewStages = 2;
  const auto even_parts = [](int32_t total, int32_t most) { return CeilDiv(total, CeilDiv(total, most)); };
  const int32_t token_tiles = CeilDiv(operands.tokens, 8);
  const int32_t sum_bytes =
      token_tiles == 1 ? SharedMemory<Element, 1>::kSumBytes : SharedMemory<Element, 2>::kSumBytes;
  const int32_t ring_bytes = kSharedBytes - sum_bytes - terms * FactorBytes(operands.weights, rows_per_output, blocks);
  Product product{operands};
  product.width = operands.weights.outputs / rows_per_output;
  const int32_t block_outputs = CeilDiv(product.width, blocks);
  const int32_t input_lines = operands.tokens * kInputPanels<Element>;  // for each panel
  product.panels = CeilDiv(operands.weights.inputs, kPanelColumns<Element>);
  product.factor_rows = FactorTable::RowsPerPart(operands.weights.scales, block_outputs);
  product.pass_outputs = even_parts(block_outputs, kMaxPassRows / rows_per_output);
  product.pass_rows = product.pass_outputs * rows_per_output;
  product.row_tiles = CeilDiv(product.pass_rows, kTileRows);
  product.turns = kWarps<Element> / product.row_tiles;
  // The few and long stages of 4-bit weights must be shared out evenly.
  if (kIsInt4<Element>) product.turns = static_cast<int32_t>(std::bit_floor(static_cast<uint32_t>(product.turns)));
  const auto set_stage = [&](int32_t panels) {
    // A stage has whole lines of groups, which takes an even number of panels.
    if constexpr (kIsInt4<Element>) panels = Max(panels / 2, 1) * 2;
    const int32_t groups = kIsInt4<Element> ? panels * kPanelColumns<Int4> >> operands.weights.groups.column_shift : 0;
    product.stage_panels = panels;
    product.group_lines = groups / kLineGroups;
    product.input_offset = RoundUp(panels * product.pass_rows * kLineBytes, kTileAlignment);
    product.groups_offset = product.input_offset + panels * input_lines * kLineBytes;
    product.stage_bytes =
        RoundUp(product.groups_offset + product.pass_rows * product.group_lines * kGroupLineBytes, kTileAlignment);
    product.num_stages = Min(ring_bytes / product.stage_bytes, Min(kMaxStages, kWarps<Element>));
  };
  // Each stage costs a quarter of a microsecond, so a pass that fits the ring whole takes few.
  set_stage(Min(CeilDiv(product.panels, terms > 1 ? 1 : kFewStages), kMaxTilePanels / kInputPanels<Element>));
  if (product.pass_outputs < block_outputs || product.num_stages < kFewStages + (terms > 1 ? 1 : 0)) {
    set_stage(even_parts(product.panels, kStageLines / (product.pass_rows + input_lines)));
  }
  SFI_CHECK(product.num_stages > 0);
  return product;
}

// For `matrices` like the product's, one below the other, and an input of `input_rows` tokens.
template <typename Element>
TileMaps MapOperands(const Product& product, int32_t parts, int32_t matrices, int32_t input_rows) {
  const WeightMatrix& weights = product.weights;
  const TileShape tile{product.pass_outputs, parts, product.stage_panels};
  TileMaps maps{.input = MapTiles(product.input, input_rows, weights.inputs,
                                  {product.tokens, 1, product.stage_panels * kInputPanels<Element>})};
  maps.weights = MapTiles(static_cast<const Element*>(weights.data), product.width,
                          RowElements<Element>(weights.inputs), tile, matrices);
  if constexpr (kIsInt4<Element>) {
    maps.groups = MapTiles<kGroupLineBytes>(weights.groups.values, product.width, weights.groups.across,
                                            {product.pass_outputs, parts, product.group_lines}, matrices);
  }
  return maps;
}

template <typename Element>
LaunchShape FullGrid() {
  return {dim3(NumBlocks()), kThreads<Element>, kSharedBytes + sizeof(Ring), Start::kEarly};
}

}  // namespace sfi::cuda::small_batch
