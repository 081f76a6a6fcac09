#include "server/core/served_model.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <random>
#include <set>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/error_code.h"
#include "base/status_macros.h"
#include "server/parse/call_format.h"
#include "server/parse/history.h"
#include "server/parse/json_input.h"
#include "server/parse/reasoning_tags.h"
#include "server/text/text_util.h"
#include "server/text/utf8.h"
#include "worker/model/model_config.h"

namespace sfi {
namespace {

using Json = nlohmann::ordered_json;

// "{}" if there is no such file.
absl::StatusOr<std::string> ReadOptionalJson(const std::filesystem::path& folder, const char* name) {
  std::error_code error;
  // A link that leads nowhere is a damaged checkpoint, not a missing file.
  if (folder.empty() || !std::filesystem::exists(std::filesystem::symlink_status(folder / name, error))) return "{}";
  return ReadTextFile(folder / name);
}

absl::Status LoadText(const ServerOptions& options, ServedModel& model) {
  const std::string& folder = options.tokenizer_folder();
  if (!options.default_chat_template_kwargs.empty()) {
    SFI_ASSIGN_OR_RETURN(Json kwargs,
                         ParseJsonObject(options.default_chat_template_kwargs, "--default-chat-template-kwargs"));
    model.default_template_kwargs = std::make_shared<const Json>(std::move(kwargs));
  }
  if (folder.empty()) return absl::OkStatus();
  absl::StatusOr<std::optional<ChatTemplate>> chat_template = ChatTemplate::Load(folder, options.chat_template);
  const std::string_view source = chat_template.ok() && *chat_template ? (*chat_template)->source() : "";
  absl::StatusOr<Tokenizer> tokenizer = Tokenizer::Load(folder, source);
  if (absl::IsNotFound(tokenizer.status())) return absl::OkStatus();
  SFI_ASSIGN_OR_RETURN(model.tokenizer, std::move(tokenizer));
  SFI_ASSIGN_OR_RETURN(model.chat_template, chat_template);
  if (!model.chat_template) return absl::OkStatus();
  model.tool_format = options.tool_format.value_or(ToolFormatOf(source));
  model.reasoning_format = options.reasoning_format.value_or(ReasoningFormatOf(source));
  const bool is_harmony = model.tool_format == ToolFormat::kHarmony;
  if (is_harmony ? options.reasoning_format == ReasoningFormat::kNone : ToolFormatOf(source) == ToolFormat::kHarmony) {
    return absl::InvalidArgumentError(
        "the model replies in the harmony format, which only its own parsers can read: leave out --tool-call-parser "
        "and --reasoning-parser, or set them to openai and openai_gptoss");
  }
  return absl::OkStatus();
}

absl::Status LoadDefaults(const ServerOptions& options, ServedModel& model) {
  const GenerationChoices& choices = options.generation;
  const std::string& folder = choices.folder.empty() ? options.worker.model_dir : choices.folder;
  SFI_ASSIGN_OR_RETURN(const std::string generation, ReadOptionalJson(folder, "generation_config.json"));
  SFI_ASSIGN_OR_RETURN(const std::string tokenizer,
                       ReadOptionalJson(options.tokenizer_folder(), "tokenizer_config.json"));
  SFI_ASSIGN_OR_RETURN(model.defaults,
                       ParseGenerationDefaults(options.worker.model_config, generation, tokenizer, choices));

  std::set<int32_t> ends(model.defaults.end_tokens.begin(), model.defaults.end_tokens.end());
  if (model.tokenizer && !model.defaults.end_token_text.empty()) {
    if (const auto token = model.tokenizer->FindToken(model.defaults.end_token_text)) ends.insert(*token);
  }
  // The first gpt-oss checkpoints do not list <|call|>, for example.
  if (model.tokenizer) {
    for (const std::string_view end : CallFormatOf(model.tool_format).reply_ends) {
      if (const auto token = model.tokenizer->FindToken(end)) ends.insert(*token);
    }
  }
  model.defaults.end_tokens.assign(ends.lower_bound(0), ends.lower_bound(model.vocab_size));
  std::erase_if(model.defaults.suppression,
                [&](const LogitBias& ban) { return ban.token < 0 || ban.token >= model.vocab_size; });
  return absl::OkStatus();
}

absl::StatusOr<TracedText> RenderChat(const ServedModel& model, const ChatPrompt& chat) {
  if (!model.chat_template) {
    return absl::FailedPreconditionError(
        "chat needs a chat template, and the model has none: send a text prompt, or start the server with "
        "--chat-template");
  }
  if (!chat.messages || chat.messages->empty()) return absl::InvalidArgumentError("messages must not be empty");
  Json kwargs = Json::object();
  if (chat.enable_thinking) kwargs["enable_thinking"] = *chat.enable_thinking;
  if (chat.template_kwargs) {
    if (!chat.template_kwargs->is_object()) return absl::InvalidArgumentError("template kwargs must be an object");
    kwargs.update(*chat.template_kwargs);
  }
  const ChatRenderOptions options{
      .tools = chat.tools.get(),
      .kwargs = &kwargs,
      .server_kwargs = model.default_template_kwargs.get(),
      .add_generation_prompt = chat.add_generation_prompt.value_or(!chat.continue_final_message),
      .continue_final_message = chat.continue_final_message,
      .tool_format = model.tool_format};
  const std::optional<Json> mended = MendHistory(*chat.messages);
  return model.chat_template->Render(mended ? *mended : *chat.messages, options);
}

// Tokenizes ever longer beginnings of a long text, so that the work is bounded by the context and not by the client.
absl::Status RefuseIfFarTooLong(const ServedModel& model, const Tokenizer& tokenizer, std::string_view text,
                                const TracedText* source) {
  constexpr size_t kShortestProbe = size_t{256} << 10U;
  constexpr size_t kProbeBytesPerToken = 16;  // several times the usual, so a prompt that fits is tokenized once
  constexpr size_t kCutTokens = 1024;         // far more than a cut can add to the tokens before it
  const auto context = static_cast<size_t>(model.limits.max_model_len);
  for (size_t size = std::max(kShortestProbe, kProbeBytesPerToken * context); size < text.size(); size *= 2) {
    std::string_view beginning = text.substr(0, size);
    beginning.remove_suffix(UnfinishedUtf8Suffix(beginning));
    SFI_ASSIGN_OR_RETURN(const std::vector<int32_t> tokens,
                         tokenizer.Encode(beginning, /*add_special_tokens=*/false, source));
    if (tokens.size() > context + kCutTokens) {
      return model.ContextOverflow(absl::StrCat("the prompt has ", tokens.size(), " tokens in the first ",
                                                beginning.size(), " of its ", text.size(),
                                                " bytes. Shorten the prompt."));
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string Quoted(const std::string& text) {
  constexpr size_t kMaxBytes = 80;
  return absl::StrCat("'", absl::CHexEscape(text.substr(0, kMaxBytes)), text.size() > kMaxBytes ? "...'" : "'");
}

absl::StatusOr<ServedModel> ServedModel::Load(const ServerOptions& options) {
  SFI_ASSIGN_OR_RETURN(const ModelConfig config, ParseModelConfig(options.worker.model_config));
  ServedModel model{.names = options.served_model_names,
                    .architecture = config.architecture,
                    .vocab_size = config.vocab_size,
                    .policies = options.policies,
                    .default_policy = options.default_policy,
                    .seed = options.seed};
  constexpr size_t kSegmentCacheBytes = size_t{64} << 20U;  // about eight million tokens
  if (options.worker.prefix_caching) model.segments = std::make_shared<SegmentCache>(kSegmentCacheBytes);
  SFI_RETURN_IF_ERROR(LoadText(options, model));
  SFI_RETURN_IF_ERROR(LoadDefaults(options, model));
  return model;
}

absl::Status ServedModel::CheckName(const std::string& name) const {
  if (name.empty() || std::find(names.begin(), names.end(), name) != names.end()) return absl::OkStatus();
  const std::string message =
      absl::StrCat("the model ", Quoted(name), " does not exist; this server has ", absl::StrJoin(names, ", "));
  return WithCode(ErrorCode::kModelNotFound, absl::NotFoundError(message));
}

absl::Status ServedModel::CheckTokens(const char* field, std::span<const int32_t> tokens) const {
  const auto bad =
      std::find_if(tokens.begin(), tokens.end(), [this](int32_t id) { return id < 0 || id >= vocab_size; });
  if (bad == tokens.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(field, " has the token id ", *bad, " at index ", bad - tokens.begin(),
                                                 ", but ids are from 0 to ", vocab_size - 1));
}

absl::Status ServedModel::ContextOverflow(const std::string& detail) const {
  const std::string message =
      absl::StrCat("This model's maximum context length is ", limits.max_model_len, " tokens. However, ", detail);
  return WithCode(ErrorCode::kContextLengthExceeded, absl::InvalidArgumentError(message));
}

absl::StatusOr<const Tokenizer*> ServedModel::TokenizerFor(const char* feature) const {
  if (tokenizer) return &*tokenizer;
  return absl::FailedPreconditionError(
      absl::StrCat(feature, " needs a tokenizer, and the model has no tokenizer.json: use token ids"));
}

absl::StatusOr<std::vector<int32_t>> ServedModel::Encode(const Prompt& prompt, bool to_generate,
                                                         const std::string* cache_salt) const {
  if (const auto* tokens = std::get_if<std::vector<int32_t>>(&prompt.content)) return *tokens;
  if (std::holds_alternative<std::monostate>(prompt.content)) {
    return absl::InvalidArgumentError("the request has no prompt");
  }
  const auto* chat = std::get_if<ChatPrompt>(&prompt.content);
  const bool is_chat = chat != nullptr;
  SFI_ASSIGN_OR_RETURN(const Tokenizer* encoder, TokenizerFor(is_chat ? "chat" : "a text prompt"));
  SFI_ASSIGN_OR_RETURN(const TracedText rendered, is_chat ? RenderChat(*this, *chat) : TracedText());
  const std::string& text = is_chat ? rendered.text() : std::get<std::string>(prompt.content);
  const TracedText* source = is_chat ? &rendered : nullptr;
  if (to_generate) SFI_RETURN_IF_ERROR(RefuseIfFarTooLong(*this, *encoder, text, source));
  const ScopedSegments own = cache_salt == nullptr ? ScopedSegments() : ScopedSegments{segments.get(), *cache_salt};
  return encoder->Encode(text, prompt.add_special_tokens.value_or(!is_chat), source, own);
}

absl::StatusOr<std::string> ServedModel::Decode(std::span<const int32_t> tokens, bool skip_special_tokens) const {
  SFI_ASSIGN_OR_RETURN(const Tokenizer* decoder, TokenizerFor("detokenizing"));
  SFI_RETURN_IF_ERROR(CheckTokens("token_ids", tokens));
  size_t bytes = 0;
  for (const int32_t token : tokens) bytes += decoder->TokenBytes(token).size();
  if (bytes > size_t{kMaxRequestBytes}) {
    return absl::InvalidArgumentError(
        absl::StrCat("the tokens make ", bytes, " bytes of text, and the limit is ", kMaxRequestBytes));
  }
  return decoder->Decode(tokens, skip_special_tokens);
}

uint64_t ServedModel::DrawSeed() const {
  if (!seed) {
    std::random_device source;
    return std::uniform_int_distribution<uint64_t>()(source);
  }
  // The count is hashed, since a request's choices already use the seeds that follow its own.
  const uint64_t count = seeds_drawn->fetch_add(1);
  std::array<uint32_t, 2> halves{};
  std::seed_seq{*seed, static_cast<uint32_t>(count), static_cast<uint32_t>(count >> 32U)}.generate(halves.begin(),
                                                                                                   halves.end());
  return uint64_t{halves[0]} << 32U | halves[1];
}

std::vector<std::string> ServedModel::PolicyNames() const {
  std::vector<std::string> policy_names;
  policy_names.reserve(policies.size());
  for (const auto& [name, policy] : policies) policy_names.push_back(name);
  return policy_names;
}

}  // namespace sfi
