#include "server/responses/input.h"

#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/error_code.h"
#include "base/status_macros.h"
#include "server/core/served_model.h"
#include "server/responses/tools.h"

namespace sfi::responses {
namespace {

using rest::Fields;
using rest::Piece;

// The field is a string or a list of parts.
std::string TextOfParts(Fields& item, const char* field, bool is_result = false) {
  if (item.Peek(field).is_string()) return item.Text(field);
  std::vector<std::string> texts;
  item.ForEach(field, [&](Fields& part) {
    const std::string type = part.Text("type");
    if (type == "text" || type.ends_with("_text")) {
      texts.push_back(part.Text("text"));
    } else if (type == "refusal" || type == "encrypted_content") {  // Codex puts plain text into the second
      texts.push_back(part.Text(type.c_str()));
    } else if (is_result && (type == "input_image" || type == "input_file")) {
      texts.emplace_back(rest::kOmittedMedia);
    } else {
      part.Fail("type", Quoted(type) + " is not supported: the model reads only text");
    }
  });
  return absl::StrJoin(texts, "\n");
}

Piece MessagePiece(Fields& item) {
  const std::string role = item.Text("role");
  const bool is_system = role == "system" || role == "developer";
  item.Require(is_system || role == "user" || role == "assistant", "role",
               "must be user, assistant, system or developer");
  const Piece::Kind kind = is_system        ? Piece::Kind::kSystem
                           : role == "user" ? Piece::Kind::kUser
                                            : Piece::Kind::kAnswer;
  return {kind, TextOfParts(item, "content")};
}

Piece ReadItem(Fields& item, ResponseStore& store, int32_t key) {
  std::string type = item.Peek("role").is_null() && !item.Peek("id").is_null() ? "item_reference" : "message";
  item.Read("type", type);
  if (type == "message") return MessagePiece(item);
  if (type == "agent_message") return {Piece::Kind::kUser, TextOfParts(item, "content")};
  if (type == "reasoning") {
    const char* field = item.Peek("content").empty() ? "summary" : "content";
    return {Piece::Kind::kReasoning, TextOfParts(item, field)};
  }
  if (type == "function_call" || type == "custom_tool_call") {
    std::string arguments = type == "function_call" ? item.Text("arguments") : ArgumentsOfInput(item.Text("input"));
    return {Piece::Kind::kCall, std::move(arguments), item.Text("call_id"), ReadFunctionName(item)};
  }
  if (type == "function_call_output" || type == "custom_tool_call_output") {
    return {Piece::Kind::kResult, TextOfParts(item, "output", /*is_result=*/true), item.Text("call_id")};
  }
  if (type == "item_reference") {
    const std::string id = item.Text("id");
    if (std::optional<Piece> piece = FindItem(store, key, id)) return *std::move(piece);
    item.Fail("id", NotStored("names a stored item, but", id));
  }
  item.Fail("type", Quoted(type) + " is not supported");
  return {};
}

}  // namespace

absl::StatusOr<rest::Conversation> ReadInput(Fields& fields, ResponseStore& store, int32_t key) {
  std::optional<std::string> previous;
  fields.Read("previous_response_id", previous);
  SFI_RETURN_IF_ERROR(fields.status());
  std::optional<rest::Conversation> conversation =
      previous ? store.ConversationOf(key, *previous) : rest::Conversation();
  if (!conversation) {
    return WithCode(ErrorCode::kPreviousResponseNotFound,
                    absl::InvalidArgumentError(NotStored("previous_response_id", *previous)));
  }
  size_t bytes = rest::BytesOf(*conversation);
  const auto add = [&](Piece piece) {
    bytes += piece.bytes();
    if (bytes > size_t{kMaxRequestBytes}) {
      fields.Fail("input",
                  absl::StrCat("and the stored items that it follows or names pass ", kMaxRequestBytes >> 20U, " MiB"));
    }
    conversation->push_back(std::move(piece));
  };
  if (fields.Peek("input").is_string()) add({Piece::Kind::kUser, fields.Text("input")});
  fields.ForEach("input", [&](Fields& item) { add(ReadItem(item, store, key)); });
  SFI_RETURN_IF_ERROR(fields.status());
  return *std::move(conversation);
}

}  // namespace sfi::responses
