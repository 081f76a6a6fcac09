#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/common/int4.h"
#include "worker/model/weight_tensor.h"

// Reading 4-bit tensors, whichever tool packed them.
namespace sfi {

// Weights of the stored matrix in bf16, from this row and column on.
void DequantizeInt4(const WeightTensor& tensor, int64_t row, int64_t column, std::span<uint16_t> out);

// The tensor's columns in the order in which a GPU holds them, sorted by group. Empty if that is their own order, and
// nullopt if the groups do not then fill whole runs of scale_block_columns.
std::optional<std::vector<int32_t>> ColumnsByGroup(const WeightTensor& tensor);

Int4Group PackInt4Group(float scale, uint32_t zero_point);

// These two write all the rows of a tensor that suits_gpu_kernels, in the layout of kernels/common/int4.h. Its rows
// start and end at multiples of 8. `order` is from ColumnsByGroup, and `group_columns` divides scale_block_columns.
void ReadInt4Codes(const WeightTensor& tensor, std::span<const int32_t> order, std::span<uint32_t> out);
void ReadInt4Groups(const WeightTensor& tensor, std::span<const int32_t> order, int64_t group_columns,
                    std::span<Int4Group> out);

}  // namespace sfi
