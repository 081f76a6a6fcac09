#include "server/anthropic/content.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "server/anthropic/signature.h"
#include "server/core/served_model.h"
#include "server/parse/json_text.h"

namespace sfi::anthropic {
namespace {

using rest::Fields;
using rest::Piece;

// Claude Code begins its system prompt with such a line. It says nothing to the model, and it changes between requests,
// so no prefix would ever be found in the cache.
std::string WithoutBillingLine(std::string text) {
  if (text.starts_with("x-anthropic-billing-header:")) text.erase(0, std::min(text.find('\n'), text.size() - 1) + 1);
  return text;
}

std::string TextOfBlocks(Fields& owner, bool is_result);

// The text of a block that holds nothing but content.
std::string TextOfBlock(Fields& block, const std::string& type, bool is_result) {
  if (type == "text") return block.Text("text");
  if (type == "tool_reference") return absl::StrCat("The tool ", block.Text("tool_name"), " can be called.");
  const bool is_search = type == "search_result";
  const rest::Json source_type = Member(block.Peek("source"), "type");
  if (is_search || (type == "document" && (source_type == "text" || source_type == "content"))) {
    std::vector<std::string> lines;
    for (const char* field : {"title", is_search ? "source" : "context"}) {
      if (!block.Peek(field).is_null()) lines.push_back(block.Text(field));
    }
    Fields source = is_search ? std::move(block) : block.Object("source");
    lines.push_back(source_type == "text" ? source.Text("data") : TextOfBlocks(source, is_result));
    return absl::StrJoin(lines, "\n");
  }
  if (is_result && (type == "image" || type == "document")) return rest::kOmittedMedia;
  block.Fail("type", absl::StrCat(Quoted(type), " is not supported: the model reads only text"));
  return "";
}

std::string TextOfBlocks(Fields& owner, bool is_result) {
  if (owner.Peek("content").is_string()) return owner.Text("content");
  std::vector<std::string> texts;
  owner.ForEach("content", [&](Fields& block) { texts.push_back(TextOfBlock(block, block.Text("type"), is_result)); });
  return absl::StrJoin(texts, "\n");
}

class ConversationReader {
 public:
  explicit ConversationReader(std::string_view body) : body_(body) {}

  // The field is a string or a list of blocks. Its text becomes pieces of the kind `speaker`.
  void ReadContent(Fields& owner, const char* field, Piece::Kind speaker) {
    block_texts_.clear();
    if (owner.Peek(field).is_string()) return AddText(speaker, owner.Text(field));
    owner.ForEach(field, [&](Fields& block) { ReadBlock(block, speaker, owner.index()); });
  }

  rest::Conversation Finish() { return std::move(pieces_); }

 private:
  void AddText(Piece::Kind kind, std::string text) {
    pieces_.push_back({kind, kind == Piece::Kind::kSystem ? WithoutBillingLine(std::move(text)) : std::move(text)});
  }

  void ReadBlock(Fields& block, Piece::Kind speaker, size_t message) {
    const std::string type = block.Text("type");
    const bool is_reply = speaker == Piece::Kind::kAnswer;
    if (is_reply && type == "redacted_thinking") return;
    if (is_reply && type == "thinking") {
      std::string thinking;
      std::string signature;
      block.Read("thinking", thinking);
      block.Read("signature", signature);
      AddText(Piece::Kind::kReasoning, thinking.empty() ? HiddenThinking(signature) : std::move(thinking));
    } else if (is_reply && type == "tool_use") {
      pieces_.push_back({Piece::Kind::kCall, Arguments(block, message), block.Text("id"), block.Text("name")});
    } else if (speaker == Piece::Kind::kUser && type == "tool_result") {
      bool is_error = false;
      block.Read("is_error", is_error);
      const std::string text = TextOfBlocks(block, /*is_result=*/true);
      pieces_.push_back({Piece::Kind::kResult, (is_error ? "Error: " : "") + text, block.Text("tool_use_id")});
    } else {
      AddText(speaker, TextOfBlock(block, type, /*is_result=*/false));
    }
  }

  // From the body's own text, so that numbers keep their digits. That is not found if a key was written with escapes.
  std::string Arguments(Fields& block, size_t message) {
    const rest::Json input = block.Take("input");
    if (input.is_string()) return input.get<std::string>();
    if (message_texts_.empty()) message_texts_ = JsonParts(JsonMember(std::exchange(body_, ""), "messages"));
    if (block_texts_.empty() && message < message_texts_.size()) {
      block_texts_ = JsonParts(JsonMember(std::exchange(message_texts_[message], ""), "content"));
    }
    const std::string_view text =
        block.index() < block_texts_.size() ? JsonMember(block_texts_[block.index()], "input") : "";
    return text.empty() ? input.dump() : std::string(text);
  }

  std::string_view body_;  // this and each message's text are emptied once they have been split
  std::vector<std::string_view> message_texts_;
  std::vector<std::string_view> block_texts_;  // of the current message
  rest::Conversation pieces_;
};

}  // namespace

rest::Conversation ReadConversation(std::string_view body, Fields& fields) {
  ConversationReader reader(body);
  reader.ReadContent(fields, "system", Piece::Kind::kSystem);
  fields.Require(!fields.Peek("messages").empty(), "messages", "is required, and must not be empty");
  fields.ForEach("messages", [&](Fields& message) {
    const std::string role = message.Text("role");
    message.Require(role == "user" || role == "assistant" || role == "system", "role",
                    "must be user, assistant or system");
    const Piece::Kind speaker = role == "user"     ? Piece::Kind::kUser
                                : role == "system" ? Piece::Kind::kSystem
                                                   : Piece::Kind::kAnswer;
    reader.ReadContent(message, "content", speaker);
  });
  return reader.Finish();
}

}  // namespace sfi::anthropic
