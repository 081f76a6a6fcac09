#include "server/parse/harmony_call.h"

#include "server/parse/cursor.h"
#include "server/parse/json_text.h"

namespace sfi {

std::optional<CallReader::Head> HarmonyCall::ReadHead() const {
  return json_.json().starts_with('{') ? std::optional(Head{name_}) : std::nullopt;
}

CallState HarmonyCall::Read(char byte) {
  const bool is_surplus = json_.done() && (byte == '}' || IsSpace(byte));  // models add a brace too many
  if (!is_surplus && !json_.broken()) json_.Push(byte);
  return CallState::kOpen;
}

// After a slip the state is kEnded, in which only an offered tool is called.
CallState HarmonyCall::ReadEnd(bool stopped_by_itself) {
  if (IsComplete()) return json_.repaired() ? CallState::kEnded : CallState::kClosed;
  return stopped_by_itself && Trimmed(text()).empty() ? CallState::kEnded : CallState::kMalformed;
}

std::optional<ToolCall> HarmonyCall::ReadCall() const {
  return ToolCall{name_, IsComplete() ? CompactJson(json_.json()) : "{}"};
}

}  // namespace sfi
