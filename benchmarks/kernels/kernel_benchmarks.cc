// Each CUDA kernel at Qwen3-4B's sizes. A case cycles through several layers, so that its data does not stay in L2.
#include <benchmark/benchmark.h>

#include <cstdio>
#include <functional>

#include "kernels/cuda/memory_ops.h"
#include "tests/cuda/scene.h"
#include "tests/cuda/transfers.h"
#include "worker/cuda/blas.h"
#include "worker/cuda/cuda_executor.h"

namespace sfi::cuda {
namespace {

constexpr int32_t kLayers = 8;
constexpr int32_t kHidden = 2560;
constexpr int32_t kVocabulary = 151'936;

ModelConfig Config(int32_t layers = kLayers) { return AttentionConfig(layers, 32, 8, 128); }

int32_t Argument(const benchmark::State& state, int index) { return static_cast<int32_t>(state.range(index)); }

// Reports the time of one `launch`, from a graph of many, so that the host's share does not count.
void TimeLaunches(benchmark::State& state, cudaStream_t stream, const std::function<void(int32_t layer)>& launch) {
  constexpr int32_t kLaunches = 4 * kLayers;
  SFI_CUDA_CHECK(cudaDeviceSynchronize());
  SFI_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  for (int32_t i = 0; i < kLaunches; ++i) launch(i % kLayers);
  cudaGraph_t graph = nullptr;
  SFI_CUDA_CHECK(cudaStreamEndCapture(stream, &graph));
  const Owned<cudaGraph_t, cudaGraphDestroy> graph_owner(graph);
  cudaGraphExec_t executable = nullptr;
  SFI_CUDA_CHECK(cudaGraphInstantiate(&executable, graph));
  const Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_owner(executable);
  const Event start = CreateEvent(cudaEventDefault);
  const Event end = CreateEvent(cudaEventDefault);
  SFI_CUDA_CHECK(cudaGraphLaunch(executable, stream));
  while (state.KeepRunning()) {
    SFI_CUDA_CHECK(cudaEventRecord(start.get(), stream));
    SFI_CUDA_CHECK(cudaGraphLaunch(executable, stream));
    SFI_CUDA_CHECK(cudaEventRecord(end.get(), stream));
    SFI_CUDA_CHECK(cudaEventSynchronize(end.get()));
    float milliseconds = 0;
    SFI_CUDA_CHECK(cudaEventElapsedTime(&milliseconds, start.get(), end.get()));
    state.SetIterationTime(milliseconds / 1e3 / kLaunches);
  }
}

void SetRate(benchmark::State& state, const char* name, double per_launch) {
  state.counters[name] = benchmark::Counter(per_launch, benchmark::Counter::kIsIterationInvariantRate);
}

void Product(benchmark::State& state) {
  const int32_t tokens = Argument(state, 0);
  const int32_t outputs = Argument(state, 1);
  const int64_t elements = int64_t{outputs} * kHidden;
  const Stream stream = CreateStream();
  DeviceArena memory;
  const Blas blas(memory, stream.get());
  auto* weights = memory.Allocate<Bf16>(kLayers * elements);
  auto* output = memory.Allocate<Bf16>(int64_t{tokens} * outputs);
  const DeferredNorm input{memory.Allocate<Bf16>(int64_t{tokens} * kHidden),
                           memory.Allocate<float>(int64_t{kMediumBatchTokens} * kSquareSumParts), 1};
  FillRandom(weights, {1, kLayers * elements}, nullptr);
  FillRandom(input.scaled, {2, int64_t{tokens} * kHidden}, nullptr);
  TimeLaunches(state, stream.get(), [&](int32_t layer) {
    const WeightMatrix matrix{weights + layer * elements, outputs, kHidden};
    if (Argument(state, 2) != 0) return blas.Project(matrix, input.scaled, tokens, output);
    ProjectNormed(matrix, nullptr, input, tokens, output, stream.get());
  });
  SetRate(state, "bytes", static_cast<double>(elements * sizeof(Bf16)));
}

// Rows of one length, whose first step has been planned: it is slow, and selects.
Scene SlowRows(const benchmark::State& state) {
  Scene scene(Config(), std::vector<SceneRow>(Argument(state, 0), {Argument(state, 1), kFastPolicy}));
  scene.BeginDecodeStep();
  return scene;
}

Scene FastRows(const benchmark::State& state) {
  Scene scene = SlowRows(state);
  for (int32_t layer = 0; layer < kLayers; ++layer) {
    DecodeAttention(scene.DecodeLayerOf(layer), true, nullptr);
    SelectAndPack(scene.SelectorLayerOf(layer), {}, nullptr);
  }
  scene.BeginDecodeStep();
  return scene;
}

void Attention(benchmark::State& state, const Scene& scene) {
  const Stream stream = CreateStream();
  TimeLaunches(state, stream.get(),
               [&](int32_t layer) { DecodeAttention(scene.DecodeLayerOf(layer), true, stream.get()); });
  int64_t pages = 0;
  for (const StepRow& row : Download(scene.state().step.rows, Argument(state, 0))) pages += row.NumListedPages();
  SetRate(state, "bytes", static_cast<double>(pages * kPageTokens * 2 * scene.config().kv_width() * sizeof(Bf16)));
}
void SlowAttention(benchmark::State& state) { Attention(state, SlowRows(state)); }
void FastAttention(benchmark::State& state) { Attention(state, FastRows(state)); }

void Selection(benchmark::State& state) {
  const Scene scene = SlowRows(state);
  const Stream stream = CreateStream();
  DecodeAttention(scene.DecodeLayerOf(0), true, nullptr);
  TimeLaunches(state, stream.get(),
               [&](int32_t layer) { SelectAndPack(scene.SelectorLayerOf(layer), {}, stream.get()); });
}

void EchoSearch(benchmark::State& state) {
  const Scene scene = FastRows(state);
  const DeviceState& device = scene.state();
  const Stream stream = CreateStream();
  TimeLaunches(state, stream.get(), [&](int32_t) {
    FindEchoPages(device.slots, device.step, device.echo, Argument(state, 0), stream.get());
    MaskEchoPages(device.slots, device.step, device.pool, Argument(state, 0), stream.get());
  });
}

void Prefill(benchmark::State& state) {
  const int32_t tokens = Argument(state, 0);
  const int32_t length = Argument(state, 1);
  const Scene scene(Config(1), {{length}}, tokens);
  const DeviceState& device = scene.state();
  const PrefillShape shape = PrefillShapeOf(scene.config(), device.pool.layout.num_pages);
  const PrefillSchedule schedule = SchedulePrefill(shape, {{{0, 0, tokens, length}}});
  Upload(device.prefill_schedules, schedule.words);
  const PrefillOperands operands{device.prefill_schedules,
                                 device.slots.context_pages,
                                 device.pool.Key<Bf16>(0, 0),
                                 device.activations.qkv[0],
                                 scene.config().qkv_width(),
                                 device.activations.attended,
                                 device.prefill};
  const Stream stream = CreateStream();
  TimeLaunches(state, stream.get(), [&](int32_t) { PrefillAttention(shape, schedule, operands, stream.get()); });
  SetRate(state, "flop", 4.0 * scene.config().query_width() * tokens * (length - tokens / 2.0));
  SetRate(state, "bytes", 2.0 * sizeof(Bf16) * scene.config().kv_width() * length);
}

// Sparse prefill's choice for a chunk, with a share of 0.25 and the default floor.
void PageChoice(benchmark::State& state) {
  const int32_t tokens = Argument(state, 0);
  const int32_t length = Argument(state, 1);
  const Scene scene(Config(1), {{length}}, tokens);
  const DeviceState& device = scene.state();
  const PrefillShape shape = PrefillShapeOf(scene.config(), device.pool.layout.num_pages);
  const SparseSpan span{SparseBlocksOf({.prefill_share = 0.25F}, 2 * length, length - tokens, length), 0, 0};
  const PrefillOperands operands{.page_table = device.slots.context_pages,
                                 .layer_elements = device.pool.Key<Bf16>(0, 0),
                                 .queries = device.activations.qkv[0],
                                 .query_stride = scene.config().qkv_width()};
  const Stream stream = CreateStream();
  TimeLaunches(state, stream.get(),
               [&](int32_t) { ChoosePages(shape, span, operands, device.page_choice, stream.get()); });
}

void Sampling(benchmark::State& state) {
  const int32_t rows = Argument(state, 0);
  ModelConfig config = Config(1);
  config.vocab_size = kVocabulary;
  Scene scene(config, std::vector<SceneRow>(rows, {kPageTokens}));
  scene.BeginDecodeStep();
  const DeviceState& device = scene.state();
  const SamplingParams params{.top_k = Argument(state, 1), .top_p = static_cast<float>(Argument(state, 2)) / 100};
  Upload(device.slots.states, std::vector<SlotState>(rows, {.sampling = params}));
  std::vector<float> logits(size_t{1} * rows * kVocabulary);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = GumbelNoise(1, static_cast<int32_t>(i));
  Upload(device.activations.logits, logits);
  auto* outputs = scene.memory().Allocate<RowOutput>(rows);
  const Stream stream = CreateStream();
  TimeLaunches(state, stream.get(), [&](int32_t) {
    Sample(device.activations.logits, device.slots, device.step, device.sampler, rows, outputs, stream.get());
  });
}

auto* Register(const char* name, void (*run)(benchmark::State&), const std::vector<std::string>& arguments) {
  return benchmark::RegisterBenchmark(name, run)->ArgNames(arguments)->UseManualTime()->Iterations(3)->Unit(
      benchmark::kMicrosecond);
}

void RegisterAll() {
  Register("Product", Product, {"tokens", "outputs", "cublas"})->ArgsProduct({{1, 8, 16}, {6144, 19456}, {0, 1}});
  for (auto [name, run] : {std::pair{"SlowAttention", &SlowAttention},
                           {"FastAttention", FastAttention},
                           {"Selection", Selection},
                           {"EchoSearch", EchoSearch}}) {
    Register(name, run, {"rows", "context"})->Args({1, 8192})->Args({32, 8192})->Args({3, 131'072});
  }
  Register("Prefill", Prefill, {"tokens", "context"})
      ->Args({8192, 8192})
      ->Args({8192, 32'768})
      ->ArgsProduct({{16, 32, 50, 64, 200, 500, 1100}, {32'768, 131'072}});
  Register("PageChoice", PageChoice, {"tokens", "context"})->ArgsProduct({{512, 8192}, {32'768, 131'072}});
  Register("Sampling", Sampling, {"rows", "top_k", "top_p"})->ArgsProduct({{1, 32}, {0, 20}, {100, 95}});
}

}  // namespace
}  // namespace sfi::cuda

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  if (const absl::StatusOr<int> count = sfi::CountCudaDevices(); !count.ok()) {
    static_cast<void>(std::fprintf(stderr, "these benchmarks need a GPU: %s\n", count.status().ToString().c_str()));
    return 1;
  }
  sfi::cuda::RegisterAll();
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}
