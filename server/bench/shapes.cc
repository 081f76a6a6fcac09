#include "server/bench/shapes.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace sfi::bench {
namespace {

struct Shape {
  std::string_view name;
  int32_t layers;
  int32_t hidden_size;
  int32_t intermediate_size;
  int32_t heads;
  bool tied_embeddings;
};

constexpr std::array kShapes = {
    Shape{"Qwen3-0.6B", 28, 1024, 3072, 16, true},
    Shape{"Qwen3-4B", 36, 2560, 9728, 32, true},
    Shape{"Qwen3-8B", 36, 4096, 12288, 32, false},
};

}  // namespace

std::optional<std::string> ShapeConfig(std::string_view name, int32_t max_context, const std::string& overrides) {
  const auto* shape = std::ranges::find(kShapes, name, &Shape::name);
  if (shape == kShapes.end()) return std::nullopt;
  nlohmann::json config = {{"model_type", "qwen3"},
                           {"num_hidden_layers", shape->layers},
                           {"hidden_size", shape->hidden_size},
                           {"intermediate_size", shape->intermediate_size},
                           {"num_attention_heads", shape->heads},
                           {"num_key_value_heads", 8},
                           {"head_dim", 128},
                           {"vocab_size", 151936},
                           {"tie_word_embeddings", shape->tied_embeddings},
                           {"max_position_embeddings", max_context},
                           {"rope_theta", 1e6},
                           {"rms_norm_eps", 1e-6}};
  if (!overrides.empty()) config.merge_patch(nlohmann::json::parse(overrides));
  return config.dump();
}

}  // namespace sfi::bench
