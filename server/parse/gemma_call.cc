#include "server/parse/gemma_call.h"

#include <utility>

#include "server/parse/call_syntax.h"
#include "server/parse/cursor.h"

namespace sfi {

CallState GemmaCall::Read(char byte) {
  if (!head_) return ReadName();
  if (json_.in_string() || (tag_.empty() && byte != '<')) return ReadArguments({&byte, 1});
  tag_ += byte;
  if (tag_ == kGemmaCallClose) return Close();
  if (tag_ == kGemmaCallOpen) {
    GiveBack({.next_opening = tag_});
    return json_.done() ? CallState::kEnded : CallState::kMalformed;
  }
  if (kGemmaCallClose.starts_with(tag_) || kGemmaCallOpen.starts_with(tag_)) return CallState::kOpen;
  return ReadArguments(std::exchange(tag_, {}));
}

// The head is short, so it is matched anew at each byte.
CallState GemmaCall::ReadName() {
  Cursor head(std::string_view{text()}.substr(head_begin_));
  const bool has_word = head.Take(" call : ");
  std::string name = has_word || head.Take(" : ") ? TakeToolName(head, rules()) : "";
  if (!name.empty() && head.Take(" ")) {
    const bool has_arguments = head.Take("{");
    if (has_arguments || head.Take(kGemmaCallClose)) {
      head_ = {.name = std::move(name), .json_begin = text().size() - 1, .is_gemma_notation = true};
      has_slip_ = !has_word;
      translator_.Push('{', json_);
      return has_arguments ? CallState::kOpen : Close();
    }
  }
  if (head.ran_out() && text().size() - head_begin_ <= kLongestCallHead) return CallState::kOpen;
  GiveBack({.text = text().substr(head_begin_)});
  return CallState::kMalformed;
}

CallState GemmaCall::ReadArguments(std::string_view bytes) {
  for (const char byte : bytes) {
    if (!json_.done()) {
      translator_.Push(byte, json_);
    } else if (byte == '}') {  // models add a brace too many
      has_slip_ = true;
    } else if (!IsSpace(byte)) {  // a brace that came too early would lose the arguments after it
      json_.Break();
    }
  }
  if (!json_.broken()) return CallState::kOpen;
  // The byte that breaks a call may begin the next one.
  GiveBack({.text = std::string(1, bytes.back())});
  return CallState::kMalformed;
}

CallState GemmaCall::Close() {
  if (json_.depth() == 1) {
    has_slip_ = true;
    translator_.Push('}', json_);
  }
  return json_.done() ? CallState::kClosed : CallState::kMalformed;
}

CallState GemmaCall::ReadEnd(bool /*stopped_by_itself*/) {
  return json_.done() ? CallState::kEnded : CallState::kMalformed;
}

std::optional<ToolCall> GemmaCall::ReadCall() const {
  const bool is_repaired = has_slip_ || translator_.repaired() || json_.repaired();
  if (!head_ || (is_repaired && !IsOffered(head_->name, rules()))) return std::nullopt;
  return ToolCall{head_->name, json_.json()};
}

}  // namespace sfi
