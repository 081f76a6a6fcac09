// Lets the Python tests call an executor and its Selector.
//
//   parity_probe FOLDER
//
// FOLDER/request.json names a command and holds its arguments. Arrays pass as raw files in the folder, in both
// directions. The rest of the reply is JSON on standard output. An error goes to standard error, with exit status 1.

#include <filesystem>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "tests/executor/driver.h"
#include "tests/parity/selection_probe.h"

namespace sfi {

NLOHMANN_JSON_SERIALIZE_ENUM(Allocation, {{Allocation::kEven, "even"},
                                          {Allocation::kPyramid, "pyramid"},
                                          {Allocation::kAdaptive, "adaptive"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Policy, sparse, anchored, summary, trail, allocation, layer_cap, sink, selected,
                                   recent, echo_pages, min_gap, max_gap, reach, prior_clip, nms, exclusivity, memory)
NLOHMANN_JSON_SERIALIZE_ENUM(StepKind, {{StepKind::kPrefill, "prefill"},
                                        {StepKind::kFast, "fast"},
                                        {StepKind::kVerified, "verified"},
                                        {StepKind::kDense, "dense"},
                                        {StepKind::kRefreshFirst, "first"},
                                        {StepKind::kRefreshBoundary, "boundary"},
                                        {StepKind::kRefreshMaxGap, "max_gap"},
                                        {StepKind::kRefreshVerify, "verify"}})

namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(std::string{result.status().message()});
  return *std::move(result);
}

template <typename T>
std::vector<T> ReadArray(const fs::path& path) {
  std::vector<T> values(fs::file_size(path) / sizeof(T));
  std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

template <typename T>
void AppendArray(const fs::path& path, const std::vector<T>& values) {
  std::ofstream(path, std::ios::binary | std::ios::app)
      .write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
}

ModelConfig ReadConfig(const fs::path& model) {
  const std::vector<char> text = ReadArray<char>(model / "config.json");
  return OrThrow(ParseModelConfig({text.data(), text.size()}));
}

Json Describe(const Json& request) {
  const ModelConfig config = ReadConfig(request.at("model").get<std::string>());
  return {{"inverse_frequencies", config.rotary.inverse_frequencies}, {"amplitude", config.rotary.amplitude}};
}

// Runs the jobs in one batch, and writes all their logits to the file `logits`.
Json Generate(const Json& request, const fs::path& folder) {
  const fs::path model = request.at("model").get<std::string>();
  WorkerOptions options{.device = request.at("device") == "cuda" ? Device::kCuda : Device::kCpu,
                        .max_num_batched_tokens = request.at("batched_tokens"),
                        .kv_type = request.at("fp8").get<bool>() ? KvType::kFp8 : KvType::kBf16,
                        .boundary_tokens = request.at("boundary_tokens"),
                        .tensor_parallel_size = request.at("ranks")};
  std::vector<Job> jobs;
  for (const Json& entry : request.at("jobs")) {
    Job job{.prompt = entry.at("prompt"), .forced = entry.at("forced"), .policy = entry.at("policy")};
    job.num_tokens = static_cast<int32_t>(job.forced.size());
    const int32_t length = static_cast<int32_t>(job.prompt.size()) + job.num_tokens;
    options.max_model_len = Max(options.max_model_len, length);
    options.MakeRoomFor(job.policy);
    options.num_pages_override += PagesFor(length) + job.policy.PackedPages();
    ++options.max_num_seqs;
    jobs.push_back(std::move(job));
  }
  const ModelConfig config = ReadConfig(model);
  const auto executor =
      OrThrow(CreateTestExecutor(options, config, OrThrow(OpenCheckpoint(model, config)), [](int64_t, int64_t) {}));

  Json reply = Json::array();
  for (const Outcome& outcome : RunJobs(*executor, jobs, {.steps_in_flight = executor->preferred_steps_in_flight()})) {
    if (outcome.non_finite_steps > 0) throw std::runtime_error("the logits are not finite");
    Json& steps = reply.emplace_back(Json::array());
    for (const OutputToken& token : outcome.tokens) {
      steps.push_back(Json::array(
          {token.kind, token.context_tokens, token.tokens_read, token.coverage ? Json(*token.coverage) : Json()}));
      AppendArray(folder / "logits", token.logits);
    }
  }
  return reply;
}

struct Kernels {
  decltype(&SelectFromLogitsCpu) select_from_logits;
  decltype(&SelectFromPromptCpu) select_from_prompt;
  decltype(&EchoPagesCpu) echo_pages;
};

Kernels KernelsFor(const Json& request) {
  if (request.at("device") == "cpu") return {SelectFromLogitsCpu, SelectFromPromptCpu, EchoPagesCpu};
#ifdef SFI_WITH_CUDA_SELECTION_PROBE
  return {SelectFromLogitsCuda, SelectFromPromptCuda, EchoPagesCuda};
#else
  throw std::runtime_error("this build has no CUDA kernels");
#endif
}

// Reads `logits` and `key_norms`, or `queries` and `keys`. Writes `scores` and `positions`.
Json Select(const Json& request, const fs::path& folder) {
  const Kernels kernels = KernelsFor(request);
  const Policy policy = request.at("policy");
  const int32_t length = request.at("length");
  const int32_t kv_heads = request.at("kv_heads");
  const int32_t group = request.at("group");
  const ProbedSelection selection =
      request.contains("head_dim")
          ? kernels.select_from_prompt(policy, length, kv_heads, group, request.at("head_dim"),
                                       ReadArray<uint16_t>(folder / "queries"), ReadArray<uint16_t>(folder / "keys"))
          : kernels.select_from_logits(policy, length, kv_heads, group, ReadArray<float>(folder / "logits"),
                                       ReadArray<float>(folder / "key_norms"));
  AppendArray(folder / "scores", selection.scores);
  AppendArray(folder / "positions", selection.positions);
  return nullptr;
}

Json Echo(const Json& request) {
  Json reply = Json::array();
  for (const Json& entry : request.at("cases")) {
    reply.push_back(
        KernelsFor(request).echo_pages(entry.at("tokens").get<std::vector<int32_t>>(), entry.at("limit"),
                                       Policy{.trail = entry.at("trail"), .echo_pages = entry.at("count")}));
  }
  return reply;
}

Json Answer(const fs::path& folder) {
  const Json request = Json::parse(ReadArray<char>(folder / "request.json"));
  const std::string command = request.at("command");
  if (command == "describe") return Describe(request);
  if (command == "generate") return Generate(request, folder);
  if (command == "select") return Select(request, folder);
  if (command == "echo") return Echo(request);
  throw std::runtime_error("unknown command " + command);
}

}  // namespace
}  // namespace sfi

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw std::runtime_error("usage: parity_probe FOLDER");
    std::cout << sfi::Answer(argv[1]) << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
