#include "server/responses/requests.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "server/responses/input.h"
#include "server/rest/constraints.h"
#include "server/rest/json_reply.h"
#include "server/rest/shared_fields.h"

namespace sfi::responses {
namespace {

using rest::Fields;
using rest::Json;

// A response repeats these fields of its request, with their defaults.
std::string RepeatedFields(const Fields& fields) {
  static const Json defaults = Json::parse(R"({
    "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
    "previous_response_id": null, "reasoning": null, "store": true, "temperature": null,
    "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": null, "truncation": "disabled"})");
  Json repeated = defaults;
  for (const auto& field : repeated.items()) {
    if (const Json& given = fields.Peek(field.key().c_str()); !given.is_null()) field.value() = given;
  }
  return rest::Dump(repeated);
}

void RefuseUnsupported(Fields& fields) {
  fields.Object("metadata");
  rest::ScreenFields(fields);
  rest::RefuseCompletionFields(fields);
  fields.Refuse({"max_tokens"}, "is not a field of this API: use max_output_tokens");
  fields.Refuse({"conversation"}, "is not supported: use previous_response_id");
  fields.Refuse({"background", "context_management", "enable_response_messages", "previous_input_messages", "prompt"});
  // The first limits only tools that the server runs. Under either truncation, a prompt that is too long is refused.
  fields.Skip({"max_tool_calls", "truncation", "stream_options"});
  std::vector<std::string> included;
  int32_t top_logprobs = 0;
  fields.Read("include", included);
  fields.Read("top_logprobs", top_logprobs);
  fields.Require(top_logprobs == 0 && std::ranges::count(included, "message.output_text.logprobs") == 0, "logprobs",
                 "are not supported here: use /v1/chat/completions");
}

}  // namespace

absl::StatusOr<ResponseRequest> ReadResponseRequest(rest::RequestBody& body, ResponseStore& store) {
  SFI_ASSIGN_OR_RETURN(Fields fields, body.Open());
  GenerationRequest request{.max_tokens_yields = true, .names = {.max_tokens = "max_output_tokens"}};
  ResponseOptions reply{.repeated = RepeatedFields(fields)};
  RefuseUnsupported(fields);
  rest::ReadGenerationFields(fields, request);
  fields.Read("max_output_tokens", request.max_tokens);
  fields.Read("stream", reply.blocks.stream);
  fields.Read("include_reasoning", reply.blocks.includes_reasoning);
  fields.Read("store", reply.store);
  request.constraint =
      rest::ReadConstraint(fields, rest::ReadOutputFormat(fields.Object("text").Object("format"), "text.format"));

  ChatPrompt chat;
  std::optional<std::string> effort;
  fields.Object("reasoning").Read("effort", effort);
  rest::ReadTemplateFields(fields, effort, chat);
  reply.tools = ReadTools(fields, chat);
  // A custom tool's input cannot be read from a part of its function's arguments.
  const auto is_custom = [](const auto& tool) { return tool.second.is_custom; };
  reply.blocks.streams_calls = request.streams_calls =
      reply.blocks.stream && std::ranges::none_of(reply.tools, is_custom);

  // Instructions hold for one response, and so are not stored with the conversation.
  rest::Piece instructions{.kind = rest::Piece::Kind::kSystem};
  fields.Read("instructions", instructions.text);
  SFI_ASSIGN_OR_RETURN(rest::Conversation input, ReadInput(fields, store, body.caller.key()));
  fields.Require(!input.empty() || !instructions.text.empty(), "input", "is required, and must not be empty");
  input.insert(input.begin(), std::move(instructions));
  chat.messages = rest::ToMessages(input);
  input.erase(input.begin());
  if (reply.store) reply.input = std::move(input);
  request.prompt.content = std::move(chat);
  SFI_ASSIGN_OR_RETURN(const std::string model, body.Close(fields));
  reply.repeated = rest::WithMember(std::move(reply.repeated), "model", rest::Dump(model));
  return ResponseRequest{std::move(request), std::move(reply)};
}

}  // namespace sfi::responses
