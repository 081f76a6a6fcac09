#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace sfi::bench {

// The config.json of Qwen3-0.6B, Qwen3-4B or Qwen3-8B with a context of `max_context`, and with the JSON object
// `overrides` merged in unless it is empty. Nullopt for any other name.
std::optional<std::string> ShapeConfig(std::string_view name, int32_t max_context, const std::string& overrides);

}  // namespace sfi::bench
