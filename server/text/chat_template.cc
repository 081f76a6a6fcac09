#include "server/text/chat_template.h"

#include <functional>
#include <utility>
#include <vector>

#include "base/status_context.h"
#include "base/status_macros.h"
#include "server/parse/call_format.h"
#include "server/text/call_ids.h"
#include "server/text/chat_files.h"
#include "server/text/chat_messages.h"
#include "server/text/gemma_chat.h"
#include "server/text/harmony_chat.h"
#include "server/text/history_shapes.h"
#include "server/text/jinja/evaluator.h"
#include "server/text/jinja/json.h"
#include "server/text/jinja/parser.h"
#include "server/text/jinja/python_strings.h"
#include "server/text/jinja/status.h"
#include "server/text/past_calls.h"
#include "server/text/text_util.h"

namespace sfi {
namespace {

using jinja::Value;

// Follows the last message's text, to show where the template put its end. The space shows whether it trims.
constexpr std::string_view kEndMark = "SFI_END_OF_FINAL_MESSAGE ";

struct Program {
  jinja::Block block;
  bool knows_developer_role = false;
  bool knows_tool_responses = false;
};

absl::StatusOr<Program> Compile(const std::string& source) {
  absl::StatusOr<jinja::Block> block = jinja::Parse(source);
  if (!block.ok()) return At("chat template", block.status());
  return Program{*std::move(block),
                 source.find("'developer'") != std::string::npos || source.find("\"developer\"") != std::string::npos,
                 source.find("tool_responses") != std::string::npos};
}

absl::StatusOr<Value> Import(const nlohmann::ordered_json* json, const std::string& name) {
  if (json == nullptr) return Value::None();
  absl::StatusOr<Value> value = jinja::FromJson(*json);
  if (!value.ok()) return At(name, value.status());
  return value;
}

absl::Status AddKwargs(const nlohmann::ordered_json* json, Origin origin, jinja::Dict& variables) {
  SFI_ASSIGN_OR_RETURN(const Value kwargs, Import(json, "chat_template_kwargs"));
  if (kwargs.is_none()) return absl::OkStatus();
  if (!kwargs.is_dict()) return absl::InvalidArgumentError("chat_template_kwargs must be an object");
  for (const auto& [key, value] : kwargs.AsDict().entries()) {
    const std::string& name = key.AsString();
    if (name == "messages" || name == "tools" || name == "add_generation_prompt") {
      return absl::InvalidArgumentError("chat_template_kwargs cannot set " + name + ", which is a field of its own");
    }
    variables.Set(key, value.WithOrigin(origin));
  }
  return absl::OkStatus();
}

absl::StatusOr<Value> WithEndMark(const Value& messages) {
  return jinja::CatchErrors([&] {
    jinja::List marked = messages.AsList();
    jinja::Dict last = marked.back().AsDict();
    TracedText content = last.Find("content")->AsTraced();
    content.Append(kEndMark, Origin::kCaller);
    last.Set("content", Value::String(std::move(content)));
    marked.back() = Value::FromDict(std::move(last));
    return Value::FromList(std::move(marked));
  });
}

absl::StatusOr<TracedText> CutAtEndMark(const TracedText& prompt, const Value& marked_messages) {
  const std::string_view text = prompt.text();
  std::string_view content = marked_messages.AsList().back().AsDict().Find("content")->AsString();
  content = jinja::StripLeft(jinja::StripRight(content.substr(0, content.size() - kEndMark.size())));
  const size_t mark = text.rfind(jinja::StripRight(kEndMark));
  if (mark == std::string_view::npos || jinja::FindText(text, content) == std::string_view::npos) {
    return absl::InvalidArgumentError("continue_final_message is set, but the template drops or changes that message");
  }
  const std::string_view before = text.substr(0, mark);
  return TracedText().Append(prompt, text.substr(mark).starts_with(kEndMark) ? before : jinja::StripRight(before));
}

// Renders normalized messages, once they have what the format of calls asks for.
absl::StatusOr<TracedText> RenderMessages(const Program& program, jinja::Dict variables, Value messages,
                                          const ChatRenderOptions& options) {
  if (const size_t length = CallFormatOf(options.tool_format).id_length; length > 0) {
    SFI_ASSIGN_OR_RETURN(messages, WithCallIdsOfLength(messages, length));
  }
  if (options.tool_format == ToolFormat::kHarmony) {
    SFI_ASSIGN_OR_RETURN(messages, HarmonyMessages(messages));
  } else if (options.tool_format == ToolFormat::kGemma && program.knows_tool_responses) {
    SFI_ASSIGN_OR_RETURN(messages, GemmaMessages(messages, program.block, variables));
  } else {
    SFI_ASSIGN_OR_RETURN(messages, WithPastCallsShown(messages, options.tool_format, program.block, variables));
  }
  if (options.continue_final_message) {
    SFI_ASSIGN_OR_RETURN(messages, WithEndMark(messages));
  }
  variables.Set("messages", messages);
  absl::StatusOr<TracedText> text = jinja::Render(program.block, variables);
  if (!text.ok()) return At("chat template", text.status());
  if (options.continue_final_message) return CutAtEndMark(*text, messages);
  return text;
}

// If the template refuses the messages, this tries every combination of other shapes. The error is that of the first
// try.
absl::StatusOr<TracedText> RenderInSomeShape(const Program& program, const jinja::Dict& variables, Value messages,
                                             const ChatRenderOptions& options) {
  using Reshape = std::function<std::optional<Value>(const Value&)>;
  const Reshape with_one_system_message = [&](const Value& given) {
    return WithOneSystemMessage(given, /*joins_results=*/options.tool_format != ToolFormat::kHarmony);
  };
  // A template may also drop a system message without a word.
  SFI_ASSIGN_OR_RETURN(const auto joined, jinja::CatchErrors([&] { return with_one_system_message(messages); }));
  if (joined && !ShowsLaterSystemMessage(program.block, variables)) messages = *joined;
  absl::StatusOr<TracedText> first = RenderMessages(program, variables, messages, options);
  if (!absl::IsInvalidArgument(first.status())) return first;

  std::vector<Reshape> reshapes;
  if (options.tool_format != ToolFormat::kNone) {
    if (!options.continue_final_message) reshapes.emplace_back(WithoutWordsBesideCalls);
    reshapes.emplace_back(WithOneCallPerTurn);
  }
  reshapes.push_back(with_one_system_message);
  std::vector<Value> tried = {messages};
  for (const Reshape& reshape : reshapes) {
    for (size_t i = 0, count = tried.size(); i < count; ++i) {
      SFI_ASSIGN_OR_RETURN(const auto reshaped, jinja::CatchErrors([&] { return reshape(tried[i]); }));
      if (!reshaped) continue;
      if (auto text = RenderMessages(program, variables, *reshaped, options); text.ok()) return text;
      tried.push_back(*reshaped);
    }
  }
  return first;
}

}  // namespace

struct ChatTemplate::Impl {
  static absl::StatusOr<ChatTemplate> Create(ChatFiles files) {
    auto impl = std::make_shared<Impl>();
    SFI_ASSIGN_OR_RETURN(impl->plain, Compile(files.default_template));
    if (!files.tool_use_template.empty()) {
      SFI_ASSIGN_OR_RETURN(impl->with_tools, Compile(files.tool_use_template));
    }
    impl->files = std::move(files);
    return ChatTemplate(std::move(impl));
  }

  ChatFiles files;
  Program plain;
  std::optional<Program> with_tools;
};

ChatTemplate::ChatTemplate(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

absl::StatusOr<std::optional<ChatTemplate>> ChatTemplate::Load(const std::filesystem::path& model_dir,
                                                               std::string_view source) {
  SFI_ASSIGN_OR_RETURN(ChatFiles files, ReadChatFiles(model_dir));
  if (!source.empty()) {
    files.default_template = source;
    files.tool_use_template.clear();
  }
  if (files.default_template.empty()) return std::optional<ChatTemplate>();
  SFI_ASSIGN_OR_RETURN(ChatTemplate loaded, Impl::Create(std::move(files)));
  return std::optional(std::move(loaded));
}

absl::StatusOr<ChatTemplate> ChatTemplate::FromSource(std::string_view source) {
  return Impl::Create({.default_template = std::string(source)});
}

absl::StatusOr<TracedText> ChatTemplate::Render(const nlohmann::ordered_json& messages,
                                                const ChatRenderOptions& options) const {
  if (options.continue_final_message && options.add_generation_prompt) {
    return absl::InvalidArgumentError("continue_final_message needs add_generation_prompt to be false");
  }
  SFI_ASSIGN_OR_RETURN(Value tools, Import(options.tools, "tools"));
  SFI_ASSIGN_OR_RETURN(tools, NormalizeTools(tools));
  const Program& program = !tools.is_none() && impl_->with_tools ? *impl_->with_tools : impl_->plain;

  SFI_ASSIGN_OR_RETURN(Value conversation, Import(&messages, "messages"));
  SFI_ASSIGN_OR_RETURN(conversation, NormalizeMessages(conversation, program.knows_developer_role));

  jinja::Dict variables = impl_->files.special_tokens;
  variables.Set("tools", tools);
  variables.Set("documents", Value::None());
  variables.Set("add_generation_prompt", Value::Bool(options.add_generation_prompt));
  SFI_RETURN_IF_ERROR(AddKwargs(options.server_kwargs, Origin::kTemplate, variables));
  SFI_RETURN_IF_ERROR(AddKwargs(options.kwargs, Origin::kCaller, variables));

  std::string_view reply_start;
  if (options.tool_format == ToolFormat::kHarmony) {
    SFI_ASSIGN_OR_RETURN(reply_start, SetHarmonyVariables(variables));
  }
  SFI_ASSIGN_OR_RETURN(TracedText text, RenderInSomeShape(program, variables, conversation, options));
  if (options.add_generation_prompt && !reply_start.empty()) text.Append(reply_start, Origin::kTemplate);
  return text;
}

std::string_view ChatTemplate::source() const { return impl_->files.default_template; }

std::optional<std::string> ChatTemplate::SpecialToken(std::string_view name) const {
  const Value* text = impl_->files.special_tokens.Find(name);
  return text != nullptr ? std::optional(text->AsString()) : std::nullopt;
}

}  // namespace sfi
