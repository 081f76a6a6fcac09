#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace sfi {

inline constexpr char kShapeNames[] =
    "Qwen3-0.6B, Qwen3-4B, Qwen3-8B, Qwen3-30B-A3B, Qwen3-235B-A22B, Qwen3-Next-80B-A3B, Qwen3.5-9B, Qwen3.5-35B-A3B, "
    "SmolLM3-3B, GLM-4.5-Air, Gemma-3-27B or Devstral-Small, each also with -FP8 or -AWQ, or gpt-oss-20b";
inline constexpr int32_t kShapeContext = 40960;  // that of the Qwen3 models

// The config.json of one of kShapeNames with a context of `max_context`, and with the JSON object `overrides` merged in
// unless it is empty. Nullopt for any other name.
std::optional<std::string> ShapeConfig(std::string_view name, int32_t max_context, const std::string& overrides);

}  // namespace sfi
