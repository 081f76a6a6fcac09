#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/parse/reply.h"
#include "server/text/traced_text.h"

namespace sfi {

// The pointers are borrowed for the call. A null pointer and a JSON null both mean "not given".
struct ChatRenderOptions {
  const nlohmann::ordered_json* tools = nullptr;          // an array of tools in OpenAI's form
  const nlohmann::ordered_json* kwargs = nullptr;         // an object of further variables, such as enable_thinking
  const nlohmann::ordered_json* server_kwargs = nullptr;  // the same from the operator: trusted, but `kwargs` win
  bool add_generation_prompt = true;
  bool continue_final_message = false;         // end inside the last message; an error with add_generation_prompt
  ToolFormat tool_format = ToolFormat::kNone;  // says how past calls and results must be shown
};

// A model's chat template, rendered as transformers renders it. Immutable: any number of threads may share one.
class ChatTemplate {
 public:
  // The template in `model_dir`'s chat_template.jinja or else its tokenizer_config.json, with the folder's special
  // tokens; nullopt if it has none. `source`, if not empty, is used in place of the folder's template.
  // Bad syntax is an error here. An unknown filter, test, method or function is one only when a rendering reaches it.
  static absl::StatusOr<std::optional<ChatTemplate>> Load(const std::filesystem::path& model_dir,
                                                          std::string_view source = {});

  // A template that knows no special tokens.
  static absl::StatusOr<ChatTemplate> FromSource(std::string_view source);

  // `messages` is an array in OpenAI's form. Before rendering, null fields are dropped, null content becomes "", text
  // parts are joined by newlines, the role `developer` becomes `system` unless the template knows it, tool-call
  // arguments given as a JSON string are parsed, and `reasoning` and `reasoning_content` stand for each other.
  // A chat that the template would refuse or show only in part gets another shape: see history_shapes.h.
  // Every error is InvalidArgument, the template's own raise_exception included, or ResourceExhausted for a limit.
  // Encode the result with its origins, so that no string of the request makes a special token, and without
  // add_special_tokens.
  absl::StatusOr<TracedText> Render(const nlohmann::ordered_json& messages, const ChatRenderOptions& options) const;

  // The text of the template; where the model names several, of the default one.
  std::string_view source() const;

  // The text of "bos_token", "eos_token" and the like in the model's tokenizer configuration.
  std::optional<std::string> SpecialToken(std::string_view name) const;

 private:
  struct Impl;
  explicit ChatTemplate(std::shared_ptr<const Impl> impl);

  std::shared_ptr<const Impl> impl_;
};

}  // namespace sfi
