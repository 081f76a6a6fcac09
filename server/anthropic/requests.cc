#include "server/anthropic/requests.h"

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "base/error_code.h"
#include "base/status_macros.h"
#include "server/anthropic/content.h"
#include "server/rest/constraints.h"
#include "server/rest/shared_fields.h"

namespace sfi::anthropic {
namespace {

using rest::Fields;
using rest::Json;

void RefuseUnsupported(Fields& fields) {
  rest::ScreenFields(fields);
  rest::RefuseCompletionFields(fields);
  fields.Refuse({"compaction", "container", "mcp_servers", "resumption"});
  fields.Skip({"diagnostics", "inference_geo", "speed"});
  fields.Object("context_management").ForEach("edits", [](Fields& edit) {
    // The chat template decides which of the earlier thinking the model sees.
    edit.Require(edit.Text("type").starts_with("clear_thinking"), "type",
                 "is not supported, apart from clear_thinking");
  });
}

void ReadTools(Fields& fields, ChatPrompt& chat) {
  Json tools = Json::array();
  fields.ForEach("tools", [&](Fields& tool) {
    std::string type = "custom";
    tool.Read("type", type);
    if (type != "custom") tool.Fail("type", Quoted(type) + " is not supported: a tool needs its own input_schema");
    const std::string name = tool.Text("name");
    tool.Require(tool.Peek("input_schema").is_object(), "input_schema", "is required, and must be an object");
    Json& function = tools.emplace_back(rest::FunctionTool(name, tool, tool.Take("input_schema")))["function"];
    if (const Json examples = tool.Take("input_examples"); !examples.empty()) {
      function["description"].get_ref<std::string&>() += "\n\nExamples of its input: " + examples.dump();
    }
  });
  chat.tools = std::make_shared<const Json>(std::move(tools));

  Fields choice = fields.Object("tool_choice");
  std::string type = "auto";
  bool is_serial = false;
  choice.Read("type", type);
  choice.Read("disable_parallel_tool_use", is_serial);
  chat.parallel_tool_calls = !is_serial;
  if (type == "tool") {
    chat.tool_choice = ToolChoice::kNamed;
    chat.tool_name = choice.Text("name");
  } else if (type == "any" || type == "none") {
    chat.tool_choice = type == "any" ? ToolChoice::kRequired : ToolChoice::kNone;
  } else {
    choice.Require(type == "auto", "type", "must be auto, any, tool or none");
  }
}

// Needs max_tokens.
void ReadThinking(Fields& fields, const ServedModel& model, ChatPrompt& chat, MessageRequest& read) {
  if (fields.Peek("thinking").is_null()) {
    // In this API a model thinks only when asked to, and clients take the first block for the answer.
    const SharedJson& defaults = model.default_template_kwargs;
    chat.enable_thinking = defaults && Member(*defaults, "enable_thinking") == true;
    return;
  }
  Fields thinking = fields.Object("thinking");
  const std::string type = thinking.Text("type");
  chat.enable_thinking = type == "enabled" || type == "adaptive";
  thinking.Require(*chat.enable_thinking || type == "disabled" || type == "between_tools", "type",
                   "must be enabled, adaptive or disabled");
  read.reply.hides_thinking = thinking.Take("display") == "omitted";
  std::optional<int32_t> budget;
  thinking.Read("budget_tokens", budget);
  thinking.Require(budget.value_or(0) >= 0, "budget_tokens", "must not be negative");
  // A budget costs a mask for each token, and one that leaves no room for an answer changes nothing.
  if (budget && int64_t{*budget} + 1 < read.request.max_tokens.value_or(0)) chat.thinking_token_budget = budget;
}

}  // namespace

absl::StatusOr<MessageRequest> ReadMessageRequest(rest::RequestBody& body) {
  SFI_ASSIGN_OR_RETURN(Fields fields, body.Open());
  if (!fields.Peek("thread").is_null()) {
    return WithCode(ErrorCode::kThreadUnsupported,
                    absl::InvalidArgumentError("thread is not supported: send all the messages in each request"));
  }
  // Calls are sent whole: see MessageFormat.
  MessageRequest read{.request = {.max_tokens_yields = true, .streams_calls = false}};
  GenerationRequest& request = read.request;
  RefuseUnsupported(fields);
  rest::ReadGenerationFields(fields, request);
  request.names.stop_strings = "stop_sequences";
  fields.Read("stop_sequences", request.stop_strings);
  fields.Read("max_tokens", request.max_tokens);
  fields.Read("stream", read.reply.blocks.stream);
  fields.Read("include_reasoning", read.reply.blocks.includes_reasoning);

  rest::Conversation conversation = ReadConversation(body.text, fields);
  // A last message of the assistant is the beginning of the reply.
  const auto ends_with_answer = [&] {
    return !conversation.empty() && conversation.back().kind == rest::Piece::Kind::kAnswer;
  };
  while (ends_with_answer() && conversation.back().text.empty()) conversation.pop_back();
  ChatPrompt chat{.messages = rest::ToMessages(conversation), .continue_final_message = ends_with_answer()};
  ReadTools(fields, chat);
  ReadThinking(fields, body.model, chat, read);

  Fields output = fields.Object("output_config");
  std::optional<std::string> effort;
  output.Read("effort", effort);
  rest::ReadTemplateFields(fields, effort, chat);
  std::optional<Constraint> format = rest::ReadOutputFormat(output.Object("format"), "output_config.format");
  if (!format) format = rest::ReadOutputFormat(fields.Object("output_format"), "output_format");
  request.constraint = rest::ReadConstraint(fields, std::move(format));
  request.prompt.content = std::move(chat);
  SFI_ASSIGN_OR_RETURN(read.reply.model, body.Close(fields));
  return read;
}

}  // namespace sfi::anthropic
