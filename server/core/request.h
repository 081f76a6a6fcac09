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

inline constexpr int32_t kMaxRequestBytes = 32 << 20;  // on the wire: some millions of tokens

enum class ToolChoice { kAuto, kNone, kRequired, kNamed };

// What the output must match: of a chat, what follows the reasoning.
struct Constraint {
  enum class Kind { kJsonSchema, kRegex, kChoice, kGrammar, kStructuralTag };
  static constexpr const char* kAnyObject = R"({"type": "object", "additionalProperties": true})";

  Kind kind = Kind::kJsonSchema;
  std::string field;  // as the client wrote it
  std::string text;
  std::vector<std::string> choices;  // for kChoice, in place of `text`
};

// The JSON is in OpenAI's form.
struct ChatPrompt {
  SharedJson messages;
  SharedJson tools;            // may be null
  SharedJson template_kwargs;  // may be null
  std::optional<bool> add_generation_prompt;
  bool continue_final_message = false;
  std::optional<bool> enable_thinking;  // sets that template variable, unless `template_kwargs` does
  ToolChoice tool_choice = ToolChoice::kAuto;
  std::string tool_name;  // for kNamed
  // If set, only these may be called. The template still describes all, so that the prompt stays cached.
  std::optional<std::vector<std::string>> allowed_tools;
  bool parallel_tool_calls = true;
  std::optional<int32_t> thinking_token_budget;  // the reasoning is closed once it has this many tokens
};

struct Prompt {
  std::variant<std::monostate, std::string, std::vector<int32_t>, ChatPrompt> content;
  std::optional<bool> add_special_tokens;  // default: for text, but not for chat
};

// Cuts a prompt that is too long.
struct Truncation {
  int32_t tokens = 0;  // how many to keep; -1: as many as leave room for the output
  bool keeps_end = true;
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

// What errors call the fields whose names differ between protocols. The defaults are those of sfi.v1.
struct FieldNames {
  const char* max_tokens = "max_tokens";
  const char* stop_strings = "stop.strings";
  const char* stop_tokens = "stop.token_ids";
  const char* top_logprobs = "top_logprobs";
  const char* forced_tokens = "forced_token_ids";
};

struct GenerationRequest {
  std::string model;  // may be empty
  Prompt prompt;
  std::vector<Prompt> further_prompts;  // of a batch, in which all else is shared
  std::optional<Truncation> truncation;
  int32_t n = 1;  // choices for each prompt

  SamplingChoices sampling;
  std::vector<LogitBias> logit_biases;
  std::optional<uint64_t> seed;

  std::optional<int32_t> max_tokens;
  bool max_tokens_yields = false;  // where the context has less room, the output ends there, and is not refused
  int32_t min_tokens = 0;
  std::vector<std::string> stop_strings;
  std::vector<int32_t> stop_tokens;
  bool includes_stop = false;  // the text ends with the stop string or stop token
  bool ignore_eos = false;
  std::optional<Constraint> constraint;

  bool logprobs = false;
  int32_t top_logprobs = 0;
  // After all choices comes one more for each prompt. Its tokens are the prompt's, the first without a logprob, and one
  // more that means nothing.
  bool scores_prompts = false;
  bool returns_prompt = false;  // see OutputDelta::prompt
  bool skip_special_tokens = true;
  bool streams_calls = true;  // the client is sent a long call's parts while it is written

  std::string policy;  // empty: the default
  int32_t priority = 0;
  std::string cache_salt;
  std::string cache_scope;  // set by the front end, not by an adapter; it goes before the salt
  std::vector<int32_t> forced_tokens;

  FieldNames names;
};

}  // namespace sfi
