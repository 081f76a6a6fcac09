#include "server/core/served_model.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/status_macros.h"
#include "server/core/json_input.h"
#include "worker/model/model_config.h"

namespace sfi {
namespace {

using Json = nlohmann::ordered_json;

// "{}" if there is no such file.
absl::StatusOr<std::string> ReadOptionalJson(const std::filesystem::path& folder, const char* name) {
  std::error_code error;
  // A link that leads nowhere is a damaged checkpoint, not a missing file.
  if (folder.empty() || !std::filesystem::exists(std::filesystem::symlink_status(folder / name, error))) return "{}";
  const std::ifstream file(folder / name, std::ios::binary);
  if (!file) return absl::FailedPreconditionError(absl::StrCat("cannot read ", (folder / name).string()));
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

absl::Status LoadText(const ServerOptions& options, ServedModel& model) {
  const std::string& folder = options.worker.model_dir;
  if (!options.default_chat_template_kwargs.empty()) {
    SFI_ASSIGN_OR_RETURN(Json kwargs,
                         ParseJsonObject(options.default_chat_template_kwargs, "--default-chat-template-kwargs"));
    model.default_template_kwargs = std::make_shared<const Json>(std::move(kwargs));
  }
  if (folder.empty()) return absl::OkStatus();
  absl::StatusOr<Tokenizer> tokenizer = Tokenizer::Load(folder);
  if (absl::IsNotFound(tokenizer.status())) return absl::OkStatus();
  SFI_ASSIGN_OR_RETURN(model.tokenizer, std::move(tokenizer));
  SFI_ASSIGN_OR_RETURN(model.chat_template, ChatTemplate::Load(folder, options.chat_template));
  return absl::OkStatus();
}

absl::Status LoadDefaults(const WorkerOptions& options, ServedModel& model) {
  SFI_ASSIGN_OR_RETURN(const std::string generation, ReadOptionalJson(options.model_dir, "generation_config.json"));
  SFI_ASSIGN_OR_RETURN(const std::string tokenizer, ReadOptionalJson(options.model_dir, "tokenizer_config.json"));
  SFI_ASSIGN_OR_RETURN(model.defaults, ParseGenerationDefaults(options.model_config, generation, tokenizer));

  std::set<int32_t> ends(model.defaults.end_tokens.begin(), model.defaults.end_tokens.end());
  if (model.tokenizer && !model.defaults.end_token_text.empty()) {
    if (const auto token = model.tokenizer->FindToken(model.defaults.end_token_text)) ends.insert(*token);
  }
  model.defaults.end_tokens.assign(ends.lower_bound(0), ends.lower_bound(model.vocab_size));
  return absl::OkStatus();
}

absl::StatusOr<std::string> RenderChat(const ServedModel& model, const ChatPrompt& chat) {
  if (!model.chat_template) {
    return absl::FailedPreconditionError(
        "chat needs a chat template, and the model has none: send a text prompt, or start the server with "
        "--chat-template");
  }
  if (!chat.messages || chat.messages->empty()) return absl::InvalidArgumentError("messages must not be empty");
  Json kwargs = model.default_template_kwargs ? *model.default_template_kwargs : Json::object();
  if (chat.template_kwargs) {
    if (!chat.template_kwargs->is_object()) return absl::InvalidArgumentError("template kwargs must be an object");
    kwargs.update(*chat.template_kwargs);
  }
  return model.chat_template->Render(
      *chat.messages, {.tools = chat.tools.get(),
                       .kwargs = &kwargs,
                       .add_generation_prompt = chat.add_generation_prompt.value_or(!chat.continue_final_message),
                       .continue_final_message = chat.continue_final_message});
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
                    .default_policy = options.default_policy};
  SFI_RETURN_IF_ERROR(LoadText(options, model));
  SFI_RETURN_IF_ERROR(LoadDefaults(options.worker, model));
  return model;
}

absl::Status ServedModel::CheckName(const std::string& name) const {
  if (name.empty() || std::find(names.begin(), names.end(), name) != names.end()) return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrCat("the model ", Quoted(name), " does not exist; this server has ", absl::StrJoin(names, ", ")));
}

absl::Status ServedModel::CheckTokens(const char* field, std::span<const int32_t> tokens) const {
  const auto bad =
      std::find_if(tokens.begin(), tokens.end(), [this](int32_t id) { return id < 0 || id >= vocab_size; });
  if (bad == tokens.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(field, " has the token id ", *bad, " at index ", bad - tokens.begin(),
                                                 ", but ids are from 0 to ", vocab_size - 1));
}

absl::StatusOr<const Tokenizer*> ServedModel::TokenizerFor(const char* feature) const {
  if (tokenizer) return &*tokenizer;
  return absl::FailedPreconditionError(
      absl::StrCat(feature, " needs a tokenizer, and the model has no tokenizer.json: use token ids"));
}

absl::StatusOr<std::vector<int32_t>> ServedModel::Encode(const Prompt& prompt) const {
  if (const auto* tokens = std::get_if<std::vector<int32_t>>(&prompt.content)) return *tokens;
  if (const auto* text = std::get_if<std::string>(&prompt.content)) {
    SFI_ASSIGN_OR_RETURN(const Tokenizer* encoder, TokenizerFor("a text prompt"));
    return encoder->Encode(*text, prompt.add_special_tokens.value_or(true));
  }
  if (const auto* chat = std::get_if<ChatPrompt>(&prompt.content)) {
    SFI_ASSIGN_OR_RETURN(const Tokenizer* encoder, TokenizerFor("chat"));
    SFI_ASSIGN_OR_RETURN(const std::string text, RenderChat(*this, *chat));
    return encoder->Encode(text, prompt.add_special_tokens.value_or(false));
  }
  return absl::InvalidArgumentError("the request has no prompt");
}

absl::StatusOr<std::string> ServedModel::Decode(std::span<const int32_t> tokens, bool skip_special_tokens) const {
  SFI_ASSIGN_OR_RETURN(const Tokenizer* decoder, TokenizerFor("detokenizing"));
  SFI_RETURN_IF_ERROR(CheckTokens("token_ids", tokens));
  return decoder->Decode(tokens, skip_special_tokens);
}

std::vector<std::string> ServedModel::PolicyNames() const {
  std::vector<std::string> policy_names;
  policy_names.reserve(policies.size());
  for (const auto& [name, policy] : policies) policy_names.push_back(name);
  return policy_names;
}

}  // namespace sfi
