#include "server/core/validation.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "server/core/grammar.h"
#include "server/core/sampling_rules.h"
#include "server/parse/harmony_header.h"
#include "server/text/utf8.h"

namespace sfi {
namespace {

constexpr float kMaxBias = 100;

absl::Status CheckSize(const std::string& field, size_t size, size_t limit, const char* unit) {
  if (size <= limit) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("%s has %d %s, and the limit is %d", field, size, unit, limit));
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
  SFI_RETURN_IF_ERROR(
      CheckRange(request.names.top_logprobs, request.top_logprobs, 0, std::min(kMaxTopLogprobs, model.vocab_size)));
  work.sampling.top_logprobs = request.top_logprobs;
  work.sampling.seed = request.seed ? *request.seed : model.DrawSeed();

  const std::vector<LogitBias>& suppression = model.defaults.suppression;
  const int32_t room = kMaxLogitBiases - static_cast<int32_t>(suppression.size());
  SFI_RETURN_IF_ERROR(CheckSize("logit_bias", request.logit_biases.size(), room, "entries"));
  std::set<int32_t> biased;
  for (const auto& [token, bias] : request.logit_biases) {
    SFI_RETURN_IF_ERROR(CheckRange("a token id in logit_bias", token, 0, model.vocab_size - 1));
    SFI_RETURN_IF_ERROR(CheckRange(absl::StrCat("logit_bias[", token, "]"), bias, -kMaxBias, kMaxBias));
    if (!biased.insert(token).second) {
      return absl::InvalidArgumentError(absl::StrCat("logit_bias has the token id ", token, " twice"));
    }
  }
  work.logit_biases = request.logit_biases;
  for (const LogitBias& ban : suppression) {
    if (!biased.contains(ban.token)) work.logit_biases.push_back(ban);
  }
  return absl::OkStatus();
}

absl::Status SetStopTokens(const GenerationRequest& request, const ServedModel& model, TokenRequest& work) {
  const char* field = request.names.stop_tokens;
  SFI_RETURN_IF_ERROR(CheckSize(field, request.stop_tokens.size(), kMaxStopTokens, "ids"));
  SFI_RETURN_IF_ERROR(model.CheckTokens(field, request.stop_tokens));
  std::set<int32_t> stops(request.stop_tokens.begin(), request.stop_tokens.end());
  if (!request.ignore_eos) stops.insert(model.defaults.end_tokens.begin(), model.defaults.end_tokens.end());
  work.stop_tokens.assign(stops.begin(), stops.end());
  // While min_tokens bans them, some token must be left to choose.
  const auto limit = static_cast<size_t>(std::min(kMaxStopTokens, model.vocab_size - 1));
  return CheckSize(absl::StrCat(field, ", with the model's end tokens,"), stops.size(), limit, "ids");
}

absl::Status CheckStopStrings(const GenerationRequest& request, const ServedModel& model) {
  const std::vector<std::string>& strings = request.stop_strings;
  SFI_RETURN_IF_ERROR(CheckSize(request.names.stop_strings, strings.size(), kMaxStopStrings, "entries"));
  for (size_t i = 0; i < strings.size(); ++i) {
    const std::string field = absl::StrCat(request.names.stop_strings, "[", i, "]");
    if (strings[i].empty()) return absl::InvalidArgumentError(absl::StrCat(field, " is empty"));
    SFI_RETURN_IF_ERROR(CheckSize(field, strings[i].size(), kMaxStopStringBytes, "bytes"));
    SFI_RETURN_IF_ERROR(ValidateUtf8(strings[i], field));
  }
  return strings.empty() ? absl::OkStatus() : model.TokenizerFor(request.names.stop_strings).status();
}

// What the tokenizer has put before a text, such as BOS. A model does badly without it.
size_t LeadingSpecialTokens(const Prompt& prompt, const ServedModel& model, const std::vector<int32_t>& tokens) {
  if (!std::holds_alternative<std::string>(prompt.content)) return 0;
  const auto added = model.Encode({.content = std::string(), .add_special_tokens = prompt.add_special_tokens});
  return added.ok() ? std::ranges::mismatch(*added, tokens).in1 - added->begin() : 0;
}

absl::Status Truncate(const GenerationRequest& request, const ServedModel& model, std::vector<int32_t>& tokens) {
  const int32_t context = model.limits.max_model_len;
  int32_t kept = request.truncation->tokens;
  if (kept == -1) {
    kept = context - std::min(request.max_tokens.value_or(1), model.defaults.output_cap);
    if (kept < 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("truncate_prompt_tokens is -1, but ", request.names.max_tokens, " leaves no room for a prompt"));
    }
  }
  SFI_RETURN_IF_ERROR(CheckRange("truncate_prompt_tokens, unless it is -1,", kept, 1, context));
  if (std::ssize(tokens) <= kept) return absl::OkStatus();
  const size_t leading = request.truncation->keeps_end
                             ? std::min<size_t>(LeadingSpecialTokens(request.prompt, model, tokens), kept - 1)
                             : kept;
  tokens.erase(tokens.begin() + leading, tokens.end() - (kept - leading));
  tokens.shrink_to_fit();
  return absl::OkStatus();
}

// Needs the prompt.
absl::Status SetLengths(const GenerationRequest& request, const ServedModel& model, TokenRequest& work) {
  const int64_t context = model.limits.max_model_len;
  const int64_t prompt = std::ssize(work.prompt);
  const int32_t cap = model.defaults.output_cap;
  const bool needs_all = request.max_tokens && !request.max_tokens_yields;
  const int64_t wanted = needs_all ? std::min(*request.max_tokens, cap) : 1;
  if (prompt + wanted > context) {
    return model.ContextOverflow(
        absl::StrFormat("you requested %s%d tokens (%d in the prompt and %d for the completion). Shorten the prompt%s.",
                        needs_all ? "" : "at least ", prompt + wanted, prompt, wanted,
                        needs_all ? absl::StrCat(" or lower ", request.names.max_tokens) : ""));
  }
  const auto room = static_cast<int32_t>(context - prompt);
  work.max_tokens = std::min({room, cap, request.max_tokens.value_or(model.defaults.max_tokens.value_or(room))});
  if (request.min_tokens < 0 || request.min_tokens > work.max_tokens) {
    return absl::InvalidArgumentError(absl::StrFormat("min_tokens must be from 0 to %s, %d, but is %d",
                                                      request.names.max_tokens, work.max_tokens, request.min_tokens));
  }
  work.sampling.min_tokens = request.min_tokens;
  if (std::ssize(request.forced_tokens) > work.max_tokens) {
    return absl::InvalidArgumentError(absl::StrFormat("%s has %d ids, but %s is %d", request.names.forced_tokens,
                                                      request.forced_tokens.size(), request.names.max_tokens,
                                                      work.max_tokens));
  }
  return absl::OkStatus();
}

// Only the assistant's open turn counts: an earlier message may quote a tag.
ReasoningStart FindReasoningStart(const ChatPrompt& chat, std::span<const int32_t> prompt, const Tokenizer& tokenizer,
                                  const ReasoningTags& tags) {
  constexpr size_t kTailTokens = 16;  // the tag, even byte by byte, and its newlines
  if (!chat.continue_final_message) {
    std::string tail =
        tokenizer.Decode(prompt.last(std::min(kTailTokens, prompt.size())), /*skip_special_tokens=*/false);
    absl::StripTrailingAsciiWhitespace(&tail);
    if (tail.ends_with(tags.close)) return ReasoningStart::kNowhere;  // how templates turn thinking off
    return tail.ends_with(tags.open) ? ReasoningStart::kAtOnce : ReasoningStart::kAtTag;
  }
  const nlohmann::ordered_json& last = chat.messages->back();
  const std::string begun = last.contains("content") ? last["content"].dump() : "";
  const size_t opened = begun.rfind(tags.open);
  const bool is_open = opened != std::string::npos && begun.find(tags.close, opened) == std::string::npos;
  return is_open ? ReasoningStart::kAtOnce : ReasoningStart::kNowhere;
}

absl::StatusOr<SharedJson> CallableTools(const ChatPrompt& chat) {
  if (!chat.allowed_tools) return chat.tools;
  if (chat.allowed_tools->empty()) return absl::InvalidArgumentError("tool_choice must allow at least one tool");
  std::set<std::string> missing(chat.allowed_tools->begin(), chat.allowed_tools->end());
  auto allowed = std::make_shared<nlohmann::ordered_json>(nlohmann::ordered_json::array());
  for (const nlohmann::ordered_json& tool : *chat.tools) {
    if (missing.erase(tool["function"]["name"].get<std::string>()) > 0) allowed->push_back(tool);
  }
  if (missing.empty()) return allowed;
  return absl::InvalidArgumentError(
      absl::StrCat("tool_choice allows ", Quoted(*missing.begin()), ", which is not among the tools"));
}

// Needs the prompt.
absl::Status SetChatRules(const ChatPrompt& chat, const ServedModel& model, ValidRequest& valid) {
  valid.output.continues_text = chat.continue_final_message;
  ReplyRules& rules = valid.output.reply;
  if (model.tool_format == ToolFormat::kHarmony) {
    rules.harmony = chat.continue_final_message ? HarmonyStart::kInAnswer : HarmonyStart::kInHeader;
  } else if (model.reasoning_format != ReasoningFormat::kNone && model.tokenizer) {
    rules.reasoning_format = model.reasoning_format;
    rules.reasoning = FindReasoningStart(chat, valid.work.prompt, *model.tokenizer, TagsOf(model.reasoning_format));
  }
  const bool has_tools = chat.tools && !chat.tools->empty();
  if (chat.tool_choice == ToolChoice::kNone ||
      (chat.tool_choice == ToolChoice::kAuto && !has_tools && !chat.allowed_tools)) {
    return absl::OkStatus();
  }
  if (!has_tools) return absl::InvalidArgumentError("tool_choice asks for a call, but there are no tools");
  if (model.tool_format == ToolFormat::kNone) {
    return absl::FailedPreconditionError(
        "tools need a format for calls, and the model's chat template shows none that is known: set tool_choice to "
        "none, or start the server with --tool-call-parser and a --chat-template that describes tools");
  }
  rules.tool_format = model.tool_format;
  SFI_ASSIGN_OR_RETURN(rules.tools, CallableTools(chat));
  rules.parallel_tool_calls = chat.parallel_tool_calls;
  return absl::OkStatus();
}

// Needs the stop tokens and the chat's rules.
absl::Status SetGrammar(const GenerationRequest& request, const ServedModel& model, ValidRequest& valid) {
  // A grammar allows a stop token only at its end, so a </think> that is one must be spelled out.
  const std::string_view close = valid.output.reply.harmony ? harmony::kEnd : TagsOf(model.reasoning_format).close;
  std::optional<int32_t> think_close = model.tokenizer ? model.tokenizer->FindToken(close) : std::nullopt;
  if (think_close && std::ranges::count(valid.work.stop_tokens, *think_close) > 0) think_close.reset();
  const bool drops_space = model.tokenizer && model.tokenizer->strips_leading_space() && !valid.output.continues_text;
  SFI_ASSIGN_OR_RETURN(ReplyGrammar grammar, MakeGrammar(request, valid.output.reply, {think_close, drops_space}));
  valid.work.grammar = std::move(grammar.spec);
  valid.output.schemas = std::move(grammar.schemas);
  if (valid.work.grammar.empty()) return absl::OkStatus();
  const std::string& field = valid.work.grammar.field;
  SFI_RETURN_IF_ERROR(model.TokenizerFor(field.c_str()).status());
  SFI_RETURN_IF_ERROR(CheckSize(field, valid.work.grammar.structural_tag.size(), kMaxGrammarBytes, "bytes"));
  if (request.ignore_eos || request.min_tokens > 0 || valid.work.stop_tokens.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        field, " decides where the output ends, so it needs an end token, and neither ignore_eos nor min_tokens"));
  }
  valid.output.skip_special_tokens = false;  // those that a grammar allows are part of the text that it matched
  return absl::OkStatus();
}

// Gemma 4 may open a thought although its prompt has closed one, unless a grammar rules that out.
void ExpectUnaskedThought(ValidRequest& valid) {
  ReplyRules& rules = valid.output.reply;
  if (rules.reasoning_format == ReasoningFormat::kGemma && rules.reasoning == ReasoningStart::kNowhere &&
      !valid.output.continues_text && valid.work.grammar.empty()) {
    rules.reasoning = ReasoningStart::kAtTag;
  }
}

// One request scores a prompt for all its choices.
ValidRequest ScoringOf(const ValidRequest& choice, const ServedModel& model) {
  const std::vector<int32_t>& prompt = choice.work.prompt;
  return {.work = {.prompt = prompt,
                   .sampling = {.temperature = 0, .top_logprobs = choice.work.sampling.top_logprobs},
                   .policy = kDensePolicy,
                   .priority = choice.work.priority,
                   .cache_salt = choice.work.cache_salt,
                   .scores_prompt = true},
          .output = {.logprobs = true, .prompt_tokens = 1, .echoed_token = prompt.front()},
          .policy_index = static_cast<int32_t>(std::distance(model.policies.begin(), model.policies.find("dense")))};
}

}  // namespace

absl::StatusOr<ValidRequest> Validate(const GenerationRequest& request, const ServedModel& model) {
  ValidRequest valid;
  TokenRequest& work = valid.work;
  SFI_RETURN_IF_ERROR(model.CheckName(request.model));
  SFI_RETURN_IF_ERROR(SetPolicy(request, model, valid));
  SFI_RETURN_IF_ERROR(SetSampling(request, model, work));
  SFI_RETURN_IF_ERROR(SetStopTokens(request, model, work));
  SFI_RETURN_IF_ERROR(CheckStopStrings(request, model));
  SFI_RETURN_IF_ERROR(CheckSize("cache_salt", request.cache_salt.size(), kMaxCacheSaltBytes, "bytes"));
  SFI_RETURN_IF_ERROR(model.CheckTokens(request.names.forced_tokens, request.forced_tokens));
  if (request.max_tokens && *request.max_tokens < 1) {
    return absl::InvalidArgumentError(
        absl::StrCat(request.names.max_tokens, " must be at least 1, but is ", *request.max_tokens));
  }

  // The costly part comes after the cheap refusals.
  work.cache_salt = request.cache_scope + request.cache_salt;
  SFI_ASSIGN_OR_RETURN(work.prompt,
                       model.Encode(request.prompt, /*to_generate=*/!request.truncation, &work.cache_salt));
  if (request.truncation) SFI_RETURN_IF_ERROR(Truncate(request, model, work.prompt));
  if (work.prompt.empty()) return absl::InvalidArgumentError("the prompt is empty");
  SFI_RETURN_IF_ERROR(model.CheckTokens("the prompt", work.prompt));
  SFI_RETURN_IF_ERROR(SetLengths(request, model, work));

  work.forced_tokens = request.forced_tokens;
  work.priority = request.priority;
  valid.output = {.tokenizer = model.tokenizer ? &*model.tokenizer : nullptr,
                  .continues_text = true,
                  .skip_special_tokens = request.skip_special_tokens,
                  .logprobs = request.logprobs || request.top_logprobs > 0,
                  .stop_strings = request.stop_strings,
                  .includes_stop = request.includes_stop,
                  .end_tokens = model.defaults.end_tokens,
                  .min_tokens = request.min_tokens,
                  .forced_tokens = static_cast<int32_t>(request.forced_tokens.size()),
                  .prompt_tokens = static_cast<int32_t>(work.prompt.size()),
                  .reply = {.streams_calls = request.streams_calls}};
  if (request.returns_prompt) valid.output.returned_prompt = std::make_shared<const std::vector<int32_t>>(work.prompt);
  if (const auto* chat = std::get_if<ChatPrompt>(&request.prompt.content)) {
    SFI_RETURN_IF_ERROR(SetChatRules(*chat, model, valid));
  }
  SFI_RETURN_IF_ERROR(SetGrammar(request, model, valid));
  ExpectUnaskedThought(valid);
  return valid;
}

absl::StatusOr<std::vector<ValidRequest>> ValidateChoices(GenerationRequest request, const ServedModel& model) {
  const size_t prompts = 1 + request.further_prompts.size();
  SFI_RETURN_IF_ERROR(CheckRange("n", request.n, 1, kMaxChoices));
  SFI_RETURN_IF_ERROR(CheckSize("n for each prompt", prompts * request.n, kMaxChoices, "choices in all"));
  std::vector<ValidRequest> choices;
  size_t returned_tokens = 0;
  for (size_t i = 0; i < prompts; ++i) {
    if (i > 0) request.prompt = std::move(request.further_prompts[i - 1]);
    SFI_ASSIGN_OR_RETURN(choices.emplace_back(), Validate(request, model));
    if (request.returns_prompt) returned_tokens += request.n * choices.back().work.prompt.size();
    SFI_RETURN_IF_ERROR(
        CheckSize("return_token_ids", returned_tokens, kMaxReturnedPromptTokens, "prompt tokens over all choices"));
    for (int32_t copy = 1; copy < request.n; ++copy) {
      choices.push_back(choices.back());
      ++choices.back().work.sampling.seed;
    }
  }
  for (size_t i = 0; request.scores_prompts && i < prompts; ++i)
    choices.push_back(ScoringOf(choices[i * request.n], model));
  return choices;
}

}  // namespace sfi
