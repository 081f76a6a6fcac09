#include "server/core/generation_defaults.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "base/status_context.h"
#include "base/status_macros.h"
#include "server/core/sampling_rules.h"

namespace sfi {
namespace {

constexpr std::array<std::string_view, 8> kSamplingKeys = {
    "temperature",       "top_k",         "top_p", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "max_new_tokens"};

template <typename Number>
absl::StatusOr<Number> ToNumber(const nlohmann::json& value, const char* key) {
  constexpr bool kWhole = std::is_integral_v<Number>;
  if (kWhole ? !value.is_number_integer() : !value.is_number()) {
    return absl::InvalidArgumentError(absl::StrCat(key, " must be a ", kWhole ? "whole number" : "number"));
  }
  SFI_RETURN_IF_ERROR(CheckRange(key, value.get<double>(), INT32_MIN, INT32_MAX));
  return value.get<Number>();
}

template <typename Number>
absl::Status ReadNumber(const nlohmann::json& file, const char* key, std::optional<Number>& target) {
  const nlohmann::json value = file.value(key, nlohmann::json());
  if (value.is_null()) return absl::OkStatus();
  SFI_ASSIGN_OR_RETURN(target, ToNumber<Number>(value, key));
  return absl::OkStatus();
}

absl::Status ReadEndTokens(const nlohmann::json& file, GenerationDefaults& defaults) {
  // Iterating gives the elements of a list, a number itself, and nothing for null.
  for (const nlohmann::json& value : file.value("eos_token_id", nlohmann::json())) {
    SFI_ASSIGN_OR_RETURN(const int32_t token, ToNumber<int32_t>(value, "eos_token_id"));
    defaults.end_tokens.push_back(token);
  }
  return absl::OkStatus();
}

// These share a request's room for biases, so half of that is the most.
absl::Status ReadSuppressedTokens(const nlohmann::json& file, GenerationDefaults& defaults) {
  constexpr char kKey[] = "suppress_tokens";
  constexpr float kBelowAnyLogit = -1e4F;
  std::set<int32_t> tokens;
  for (const nlohmann::json& value : file.value(kKey, nlohmann::json())) {
    SFI_ASSIGN_OR_RETURN(const int32_t token, ToNumber<int32_t>(value, kKey));
    tokens.insert(token);
  }
  if (tokens.size() > kMaxLogitBiases / 2) {
    return absl::InvalidArgumentError(
        absl::StrCat(kKey, " has ", tokens.size(), " ids, and at most ", kMaxLogitBiases / 2, " are supported"));
  }
  for (const int32_t token : tokens) defaults.suppression.push_back({token, kBelowAnyLogit});
  return absl::OkStatus();
}

absl::Status ReadGenerationConfig(const nlohmann::json& file, GenerationDefaults& defaults) {
  SamplingChoices choices;
  SFI_RETURN_IF_ERROR(ReadNumber(file, "temperature", choices.temperature));
  SFI_RETURN_IF_ERROR(ReadNumber(file, "top_k", choices.top_k));
  SFI_RETURN_IF_ERROR(ReadNumber(file, "top_p", choices.top_p));
  SFI_RETURN_IF_ERROR(ReadNumber(file, "min_p", choices.min_p));
  SFI_RETURN_IF_ERROR(ReadNumber(file, "repetition_penalty", choices.repetition_penalty));
  SFI_RETURN_IF_ERROR(ReadNumber(file, "presence_penalty", choices.presence_penalty));
  SFI_RETURN_IF_ERROR(ReadNumber(file, "frequency_penalty", choices.frequency_penalty));
  SFI_ASSIGN_OR_RETURN(defaults.sampling, ResolveSampling(choices, {}));
  SFI_RETURN_IF_ERROR(ReadNumber(file, "max_new_tokens", defaults.max_tokens));
  SFI_RETURN_IF_ERROR(CheckRange("max_new_tokens", defaults.max_tokens.value_or(1), 1, INT32_MAX));
  SFI_RETURN_IF_ERROR(ReadSuppressedTokens(file, defaults));
  return ReadEndTokens(file, defaults);
}

void ReadTokenizerConfig(const nlohmann::json& file, GenerationDefaults& defaults) {
  const nlohmann::json token = file.value("eos_token", nlohmann::json());
  const nlohmann::json text = token.is_object() ? token.value("content", nlohmann::json()) : token;
  if (text.is_string()) defaults.end_token_text = text.get<std::string>();
}

absl::StatusOr<nlohmann::json> ParseObjectFile(const char* name, std::string_view text) {
  nlohmann::json file = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!file.is_object()) return absl::InvalidArgumentError(absl::StrCat(name, " is not a valid JSON object"));
  return file;
}

absl::Status ReadChosenConfig(std::string_view text, const GenerationChoices& choices, GenerationDefaults& defaults) {
  constexpr char kName[] = "generation_config.json";
  SFI_ASSIGN_OR_RETURN(nlohmann::json file, ParseObjectFile(kName, text));
  SFI_ASSIGN_OR_RETURN(
      const nlohmann::json overrides,
      ParseObjectFile("--override-generation-config", choices.overrides.empty() ? "{}" : choices.overrides));
  for (const std::string_view key : kSamplingKeys) {
    if (choices.neutral_sampling) file.erase(key);
    if (overrides.contains(key)) file[key] = overrides.at(key);
  }
  SFI_RETURN_IF_ERROR(At(kName, ReadGenerationConfig(file, defaults)));
  // As in vLLM, the checkpoint's own length is only a default, but one that the operator chose is a limit.
  if (!choices.folder.empty() || overrides.contains("max_new_tokens")) {
    defaults.output_cap = defaults.max_tokens.value_or(INT32_MAX);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<GenerationDefaults> ParseGenerationDefaults(std::string_view config, std::string_view generation_config,
                                                           std::string_view tokenizer_config,
                                                           const GenerationChoices& choices) {
  GenerationDefaults defaults;
  SFI_ASSIGN_OR_RETURN(const nlohmann::json model, ParseObjectFile("config.json", config));
  SFI_RETURN_IF_ERROR(At("config.json", ReadEndTokens(model, defaults)));
  if (const auto text = model.find("text_config"); text != model.end() && text->is_object()) {
    SFI_RETURN_IF_ERROR(At("config.json", ReadEndTokens(*text, defaults)));
  }
  SFI_RETURN_IF_ERROR(ReadChosenConfig(generation_config, choices, defaults));
  SFI_ASSIGN_OR_RETURN(const nlohmann::json tokenizer, ParseObjectFile("tokenizer_config.json", tokenizer_config));
  ReadTokenizerConfig(tokenizer, defaults);
  return defaults;
}

absl::StatusOr<std::vector<std::string>> CheckGenerationOverrides(const std::string& overrides) {
  SFI_ASSIGN_OR_RETURN(const nlohmann::json object, ParseObjectFile("the value", overrides));
  nlohmann::json sampling = nlohmann::json::object();
  std::vector<std::string> unused;
  for (const auto& [key, value] : object.items()) {
    if (key == "skip_special_tokens" && value == false) {
      return absl::InvalidArgumentError("skip_special_tokens can be turned off only in a request");
    }
    if (std::ranges::count(kSamplingKeys, key) > 0) {
      sampling[key] = value;
    } else {
      unused.push_back(key);
    }
  }
  GenerationDefaults defaults;
  SFI_RETURN_IF_ERROR(ReadGenerationConfig(sampling, defaults));
  return unused;
}

}  // namespace sfi
