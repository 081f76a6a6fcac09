#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/common/sampling.h"
#include "server/core/server_options.h"

namespace sfi {

// What a checkpoint's authors, or the server's flags, chose for generation.
struct GenerationDefaults {
  SamplingParams sampling;
  std::optional<int32_t> max_tokens;
  int32_t output_cap = INT32_MAX;      // cuts even the max_tokens that a request brings
  std::vector<int32_t> end_tokens;     // of config.json and generation_config.json together; may repeat
  std::vector<LogitBias> suppression;  // rules out each of suppress_tokens
  std::string end_token_text;          // tokenizer_config.json's; may be empty
};

// Takes the texts of the three files, and "{}" for one that is missing.
absl::StatusOr<GenerationDefaults> ParseGenerationDefaults(std::string_view config, std::string_view generation_config,
                                                           std::string_view tokenizer_config,
                                                           const GenerationChoices& choices = {});

// Refuses bad values in GenerationChoices::overrides, and gives its keys that set nothing.
absl::StatusOr<std::vector<std::string>> CheckGenerationOverrides(const std::string& overrides);

}  // namespace sfi
