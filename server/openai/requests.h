#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/core/request.h"
#include "server/core/served_model.h"

// Request bodies in OpenAI's and vLLM's shapes. Errors are INVALID_ARGUMENT, and name the field.
namespace sfi::openai {

enum class Api { kChat, kCompletions };

// Logs the name of each unknown field once, up to a fixed number of names. Any thread may call it.
class UnknownFields {
 public:
  void Note(const std::vector<std::string>& names);

 private:
  std::mutex mutex_;
  std::set<std::string> logged_;
};

// What a request says of its reply's shape.
struct ReplyOptions {
  Api api = Api::kChat;
  std::string model;
  bool stream = false;
  bool include_usage = false;
  bool continuous_usage_stats = false;  // counts only with `include_usage`
  bool include_reasoning = true;
  bool logprobs = false;
  size_t prompts = 1;
  size_t choices_per_prompt = 1;
  std::vector<std::string> echoes;  // one for each prompt, or none
  bool only_echoes = false;         // max_tokens was 0: one token is made, and left out
};

// Fills in `reply`, whose `api` says how to read the body.
absl::StatusOr<GenerationRequest> ReadGeneration(std::string_view body, const ServedModel& model,
                                                 UnknownFields& unknown, ReplyOptions& reply);

absl::StatusOr<Prompt> ReadTokenize(std::string_view body, const ServedModel& model, UnknownFields& unknown);
absl::StatusOr<std::vector<int32_t>> ReadDetokenize(std::string_view body, const ServedModel& model,
                                                    UnknownFields& unknown);

}  // namespace sfi::openai
