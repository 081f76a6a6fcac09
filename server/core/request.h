#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/common/sampling.h"

// A request as a client states it, whatever the protocol. Nothing here has been validated.
namespace sfi {

using SharedJson = std::shared_ptr<const nlohmann::ordered_json>;

// The JSON is in OpenAI's form.
struct ChatPrompt {
  SharedJson messages;
  SharedJson tools;            // may be null
  SharedJson template_kwargs;  // may be null
  std::optional<bool> add_generation_prompt;
  bool continue_final_message = false;
};

struct Prompt {
  std::variant<std::monostate, std::string, std::vector<int32_t>, ChatPrompt> content;
  std::optional<bool> add_special_tokens;  // default: for text, but not for chat
};

// Unset fields take the checkpoint's defaults.
struct SamplingChoices {
  std::optional<float> temperature;
  std::optional<int32_t> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
};

struct GenerationRequest {
  std::string model;  // may be empty
  Prompt prompt;

  SamplingChoices sampling;
  std::vector<LogitBias> logit_biases;
  std::optional<uint64_t> seed;

  std::optional<int32_t> max_tokens;
  int32_t min_tokens = 0;
  std::vector<std::string> stop_strings;
  std::vector<int32_t> stop_tokens;
  bool ignore_eos = false;

  bool logprobs = false;
  int32_t top_logprobs = 0;
  bool skip_special_tokens = true;

  std::string policy;  // empty: the default
  int32_t priority = 0;
  std::string cache_salt;
  std::vector<int32_t> forced_tokens;
};

}  // namespace sfi
