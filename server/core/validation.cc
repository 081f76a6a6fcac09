#include "server/core/validation.h"

#include <algorithm>
#include <random>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/status_macros.h"
#include "server/core/sampling_rules.h"
#include "server/text/utf8.h"

namespace sfi {
namespace {

constexpr float kMaxBias = 100;

absl::Status CheckSize(const std::string& field, size_t size, size_t limit, const char* unit) {
  if (size <= limit) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("%s has %d %s, and the limit is %d", field, size, unit, limit));
}

uint64_t RandomSeed() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

absl::Status SetPolicy(const GenerationRequest& request, const ServedModel& model, ValidRequest& valid) {
  const auto policy = model.policies.find(request.policy.empty() ? model.default_policy : request.policy);
  if (policy == model.policies.end()) {
    return absl::InvalidArgumentError(absl::StrCat("sfi_policy ", Quoted(request.policy), " is not one of ",
                                                   absl::StrJoin(model.PolicyNames(), ", ")));
  }
  valid.work.policy = policy->second;
  valid.policy_index = static_cast<int32_t>(std::distance(model.policies.begin(), policy));
  return absl::OkStatus();
}

absl::Status SetSampling(const GenerationRequest& request, const ServedModel& model, TokenRequest& work) {
  SFI_ASSIGN_OR_RETURN(work.sampling, ResolveSampling(request.sampling, model.defaults.sampling));
  if (work.sampling.top_k >= model.vocab_size) work.sampling.top_k = 0;
  SFI_RETURN_IF_ERROR(CheckRange("top_logprobs", request.top_logprobs, 0, std::min(kMaxTopLogprobs, model.vocab_size)));
  work.sampling.top_logprobs = request.top_logprobs;
  work.sampling.seed = request.seed ? *request.seed : RandomSeed();

  SFI_RETURN_IF_ERROR(CheckSize("logit_bias", request.logit_biases.size(), kMaxLogitBiases, "entries"));
  std::set<int32_t> biased;
  for (const auto& [token, bias] : request.logit_biases) {
    SFI_RETURN_IF_ERROR(CheckRange("a token id in logit_bias", token, 0, model.vocab_size - 1));
    SFI_RETURN_IF_ERROR(CheckRange(absl::StrCat("logit_bias[", token, "]"), bias, -kMaxBias, kMaxBias));
    if (!biased.insert(token).second) {
      return absl::InvalidArgumentError(absl::StrCat("logit_bias has the token id ", token, " twice"));
    }
  }
  work.logit_biases = request.logit_biases;
  return absl::OkStatus();
}

absl::Status SetStopTokens(const GenerationRequest& request, const ServedModel& model, TokenRequest& work) {
  SFI_RETURN_IF_ERROR(CheckSize("stop.token_ids", request.stop_tokens.size(), kMaxStopTokens, "ids"));
  SFI_RETURN_IF_ERROR(model.CheckTokens("stop.token_ids", request.stop_tokens));
  std::set<int32_t> stops(request.stop_tokens.begin(), request.stop_tokens.end());
  if (!request.ignore_eos) stops.insert(model.defaults.end_tokens.begin(), model.defaults.end_tokens.end());
  work.stop_tokens.assign(stops.begin(), stops.end());
  // While min_tokens bans them, some token must be left to choose.
  const auto limit = static_cast<size_t>(std::min(kMaxStopTokens, model.vocab_size - 1));
  return CheckSize("stop.token_ids, with the model's end tokens,", stops.size(), limit, "ids");
}

absl::Status CheckStopStrings(const std::vector<std::string>& strings, const ServedModel& model) {
  SFI_RETURN_IF_ERROR(CheckSize("stop.strings", strings.size(), kMaxStopStrings, "entries"));
  for (size_t i = 0; i < strings.size(); ++i) {
    const std::string field = absl::StrCat("stop.strings[", i, "]");
    if (strings[i].empty()) return absl::InvalidArgumentError(absl::StrCat(field, " is empty"));
    SFI_RETURN_IF_ERROR(CheckSize(field, strings[i].size(), kMaxStopStringBytes, "bytes"));
    SFI_RETURN_IF_ERROR(ValidateUtf8(strings[i], field));
  }
  return strings.empty() ? absl::OkStatus() : model.TokenizerFor("stop.strings").status();
}

// Needs the prompt.
absl::Status SetLengths(const GenerationRequest& request, const ServedModel& model, TokenRequest& work) {
  const int64_t context = model.limits.max_model_len;
  const int64_t prompt = std::ssize(work.prompt);
  const int64_t wanted = request.max_tokens.value_or(1);
  if (prompt + wanted > context) {
    return model.ContextOverflow(
        absl::StrFormat("you requested %s%d tokens (%d in the prompt and %d for the completion). Shorten the prompt%s.",
                        request.max_tokens ? "" : "at least ", prompt + wanted, prompt, wanted,
                        request.max_tokens ? " or lower max_tokens" : ""));
  }
  const auto room = static_cast<int32_t>(context - prompt);
  work.max_tokens = request.max_tokens.value_or(std::min(room, model.defaults.max_tokens.value_or(room)));
  if (request.min_tokens < 0 || request.min_tokens > work.max_tokens) {
    return absl::InvalidArgumentError(
        absl::StrFormat("min_tokens must be from 0 to max_tokens, %d, but is %d", work.max_tokens, request.min_tokens));
  }
  work.sampling.min_tokens = request.min_tokens;
  if (std::ssize(request.forced_tokens) > work.max_tokens) {
    return absl::InvalidArgumentError(absl::StrFormat("forced_token_ids has %d ids, but max_tokens is %d",
                                                      request.forced_tokens.size(), work.max_tokens));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ValidRequest> Validate(const GenerationRequest& request, const ServedModel& model) {
  ValidRequest valid;
  TokenRequest& work = valid.work;
  SFI_RETURN_IF_ERROR(model.CheckName(request.model));
  SFI_RETURN_IF_ERROR(SetPolicy(request, model, valid));
  SFI_RETURN_IF_ERROR(SetSampling(request, model, work));
  SFI_RETURN_IF_ERROR(SetStopTokens(request, model, work));
  SFI_RETURN_IF_ERROR(CheckStopStrings(request.stop_strings, model));
  SFI_RETURN_IF_ERROR(CheckSize("cache_salt", request.cache_salt.size(), kMaxCacheSaltBytes, "bytes"));
  SFI_RETURN_IF_ERROR(model.CheckTokens("forced_token_ids", request.forced_tokens));
  if (request.max_tokens && *request.max_tokens < 1) {
    return absl::InvalidArgumentError(absl::StrCat("max_tokens must be at least 1, but is ", *request.max_tokens));
  }

  // The costly part comes after the cheap refusals.
  SFI_ASSIGN_OR_RETURN(work.prompt, model.Encode(request.prompt, /*to_generate=*/true));
  if (work.prompt.empty()) return absl::InvalidArgumentError("the prompt is empty");
  SFI_RETURN_IF_ERROR(model.CheckTokens("the prompt", work.prompt));
  SFI_RETURN_IF_ERROR(SetLengths(request, model, work));

  work.forced_tokens = request.forced_tokens;
  work.priority = request.priority;
  work.cache_salt = request.cache_salt;
  valid.output = {.tokenizer = model.tokenizer ? &*model.tokenizer : nullptr,
                  .continues_text = true,
                  .skip_special_tokens = request.skip_special_tokens,
                  .logprobs = request.logprobs || request.top_logprobs > 0,
                  .stop_strings = request.stop_strings,
                  .min_tokens = request.min_tokens,
                  .forced_tokens = static_cast<int32_t>(request.forced_tokens.size()),
                  .prompt_tokens = static_cast<int32_t>(work.prompt.size())};
  if (const auto* chat = std::get_if<ChatPrompt>(&request.prompt.content)) {
    valid.output.continues_text = chat->continue_final_message;
  }
  return valid;
}

}  // namespace sfi
