#include "server/rest/conversation.h"

#include <memory>
#include <utility>

#include "server/rest/fields.h"

namespace sfi::rest {
namespace {

void AppendParagraph(Json& message, const char* field, const std::string& text) {
  Json& value = message[field];
  if (value.is_null()) value = "";
  auto& all = value.get_ref<std::string&>();
  all.append(all.empty() || text.empty() ? "" : "\n\n").append(text);
}

class MessageList {
 public:
  void Add(const Piece& piece) {
    switch (piece.kind) {
      case Piece::Kind::kSystem:
        if (!piece.text.empty()) AppendParagraph(TurnOf("system"), "content", piece.text);
        return;
      case Piece::Kind::kUser:
        return AppendParagraph(TurnOf("user"), "content", piece.text);
      case Piece::Kind::kReasoning:
        return AppendParagraph(TurnOf("assistant"), "reasoning", piece.text);
      case Piece::Kind::kAnswer:
        return AppendParagraph(TurnOf("assistant"), "content", piece.text);
      case Piece::Kind::kCall:
        return TurnOf("assistant")["tool_calls"].push_back(
            {{"id", piece.call_id},
             {"type", "function"},
             {"function", {{"name", piece.name}, {"arguments", piece.text}}}});
      case Piece::Kind::kResult:
        return messages_.push_back({{"role", "tool"}, {"tool_call_id", piece.call_id}, {"content", piece.text}});
    }
  }

  SharedJson Finish() { return std::make_shared<const Json>(std::move(messages_)); }

 private:
  bool LastIs(const char* role) const { return !messages_.empty() && messages_.back()["role"] == role; }

  Json& TurnOf(const char* role) {
    if (!LastIs(role)) messages_.push_back({{"role", role}, {"content", ""}});
    return messages_.back();
  }

  Json messages_ = Json::array();
};

}  // namespace

size_t BytesOf(std::span<const Piece> conversation) {
  size_t bytes = 0;
  for (const Piece& piece : conversation) bytes += piece.bytes();
  return bytes;
}

SharedJson ToMessages(std::span<const Piece> conversation) {
  MessageList messages;
  for (const Piece& piece : conversation) messages.Add(piece);
  return messages.Finish();
}

}  // namespace sfi::rest
