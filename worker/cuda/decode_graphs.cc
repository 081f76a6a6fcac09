#include "worker/cuda/decode_graphs.h"

#include <algorithm>
#include <array>
#include <bit>
#include <iterator>
#include <vector>

#include "kernels/cuda/begin_step.h"

namespace sfi::cuda {
namespace {

using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;

// 1, 2, 3, 4, 6, 8, 12, 16, 24...: padding costs a product little, and attention nothing.
int32_t NextBatchSize(int32_t rows) {
  return rows + static_cast<int32_t>(std::max(std::bit_floor(static_cast<uint32_t>(rows)) / 2, 1U));
}

// 4, 8, 12, 16, 24, 32, 40, 48, 56, 64, 80...: these steps are longer, and feel their padding.
int32_t WideBatchSize(int32_t tokens) {
  const auto octave = static_cast<int32_t>(std::bit_floor(static_cast<uint32_t>(tokens)));
  return RoundUp(tokens, octave < 16 ? 4 : std::max(octave / 4, 8));
}

BatchShape DecodeBatch(int32_t rows, StepWeight weight) {
  return {.decode_rows = rows,
          .decode_tokens = rows,
          .sampling_rows = rows,
          .may_be_long = weight != StepWeight::kLight,
          .may_select = weight != StepWeight::kLight,
          .batches_all_layers = weight == StepWeight::kBatched};
}

Graph CreateGraph() {
  cudaGraph_t graph = nullptr;
  SFI_CUDA_CHECK(cudaGraphCreate(&graph, 0));
  return Graph(graph);
}

ExecutableGraph Instantiate(const Graph& graph, cudaStream_t stream) {
  cudaGraphExec_t executable = nullptr;
  SFI_CUDA_CHECK(cudaGraphInstantiate(&executable, graph.get(), cudaGraphInstantiateFlagUseNodePriority));
  SFI_CUDA_CHECK(cudaGraphUpload(executable, stream));
  return ExecutableGraph(executable);
}

// Adds what `queue` launches to `graph`, and returns the nodes that come last.
template <typename Queue>
std::vector<cudaGraphNode_t> CaptureInto(cudaGraph_t graph, cudaStream_t stream, Queue queue) {
  SFI_CUDA_CHECK(cudaStreamBeginCaptureToGraph(stream, graph, nullptr, nullptr, 0, cudaStreamCaptureModeThreadLocal));
  queue();
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  SFI_CUDA_CHECK(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count));
  std::vector<cudaGraphNode_t> last(nodes, nodes + count);
  SFI_CUDA_CHECK(cudaStreamEndCapture(stream, &graph));
  return last;
}

Graph BuildGraph(const ForwardPass& forward, const DeviceState& state, int32_t rows, cudaStream_t stream) {
  constexpr std::array kWeights{StepWeight::kLight, StepWeight::kBatched, StepWeight::kHeavy};
  Graph owner = CreateGraph();
  cudaGraph_t graph = owner.get();
  cudaGraphNodeParams branch{};
  branch.type = cudaGraphNodeTypeConditional;
  branch.conditional.type = cudaGraphCondTypeSwitch;
  branch.conditional.size = kWeights.size();
  SFI_CUDA_CHECK(cudaGraphConditionalHandleCreate(&branch.conditional.handle, graph));

  // Separate captures do not wait for each other.
  std::vector<cudaGraphNode_t> before = CaptureInto(graph, stream, [&] { forward.FindEchoes(rows); });
  const auto weigh = [&] { WeighStep(branch.conditional.handle, state.step, state.pool.layout.num_layers, stream); };
  std::ranges::copy(CaptureInto(graph, stream, weigh), std::back_inserter(before));
  cudaGraphNode_t node = nullptr;
  SFI_CUDA_CHECK(cudaGraphAddNode(&node, graph, before.data(), nullptr, before.size(), &branch));
  for (const StepWeight weight : kWeights) {
    CaptureInto(branch.conditional.phGraph_out[static_cast<size_t>(weight)], stream,
                [&] { forward.Run(DecodeBatch(rows, weight)); });
  }
  return owner;
}

}  // namespace

DecodeGraphs::DecodeGraphs(const ForwardPass& forward, const DeviceState& state, int32_t max_rows, cudaStream_t stream)
    : stream_(stream) {
  for (int32_t rows = 0; rows < max_rows;) {
    rows = std::min(NextBatchSize(rows), max_rows);
    by_rows_.emplace(rows, Instantiate(BuildGraph(forward, state, rows, stream), stream));
  }
}

void DecodeGraphs::Run(int32_t rows) const {
  SFI_CUDA_CHECK(cudaGraphLaunch(by_rows_.lower_bound(rows)->second.get(), stream_));
}

LateGraphs::LateGraphs(const ForwardPass& forward, const RankExchanges* ranks, const WorkerLimits& limits,
                       cudaStream_t stream)
    : forward_(forward),
      ranks_(ranks),
      max_rows_(limits.max_num_seqs),
      max_tokens_(std::max(std::min(limits.max_sampled_tokens, limits.max_num_batched_tokens), max_rows_)),
      stream_(stream) {}

void LateGraphs::Run(BatchShape batch) {
  if (batch.is_wide) {
    batch.sampling_rows = batch.decode_tokens = std::min(WideBatchSize(batch.decode_tokens), max_tokens_);
    batch.decode_rows = std::min(batch.decode_tokens, max_rows_);
  } else {
    int32_t padded = 0;
    while (padded < batch.decode_rows) padded = std::min(NextBatchSize(padded), max_rows_);
    batch = DecodeBatch(padded, batch.may_select || batch.may_be_long ? StepWeight::kHeavy : StepWeight::kLight);
  }
  ExecutableGraph& executable = made_[{batch.decode_tokens, batch.is_wide, batch.may_select}];
  if (executable != nullptr) {
    SFI_CUDA_CHECK(cudaGraphLaunch(executable.get(), stream_));
    return;
  }
  const auto queue = [&] {
    forward_.FindEchoes(batch.decode_rows);
    forward_.Run(batch);
  };
  queue();
  if (ranks_ != nullptr) ranks_->Meet();
  const Graph graph = CreateGraph();
  CaptureInto(graph.get(), stream_, queue);
  executable = Instantiate(graph, stream_);
}

}  // namespace sfi::cuda
