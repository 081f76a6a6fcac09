#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/parse/call_format.h"
#include "server/parse/call_reader.h"
#include "server/parse/reply.h"

// What the formats of tool calls share: turning a call's parts into a ToolCall, by the offered tools' schemas.
namespace sfi {

// Text that has not got to a call's arguments within so many bytes is no call, and is not held back any longer.
inline constexpr size_t kLongestCallHead = 256;

// Both give nullopt for a malformed call.
// `text` is an object with a name and arguments. Only that of an offered tool may have slips. Before its closing tag it
// may lack its last brace.
std::optional<ToolCall> ParseJsonCall(std::string_view text, const ReplyRules& rules, bool has_closing_tag);
std::optional<ToolCall> CallOfParameters(const std::string& name, const std::vector<XmlParameter>& parameters,
                                         const ReplyRules& rules);

// Takes a name that has no quotes around it: that of an offered tool, or else a word. Empty if there is none.
std::string TakeToolName(Cursor& text, const ReplyRules& rules);
bool IsOffered(const std::string& name, const ReplyRules& rules);

// The steps of that, for a call that is still being written.

// Where no tag marks a call, other JSON that has a name is an answer.
bool MayBeCalled(const std::string& name, const ReplyRules& rules);
// The JSON of one XML parameter's value.
std::string XmlValueJson(const std::string& name, const std::string& key, std::string_view value,
                         const ReplyRules& rules);
// Whether the parameter's schema allows no number, array or object.
bool IsTextWhenLong(const std::string& name, const std::string& key, const ReplyRules& rules);
std::string JsonString(std::string_view text);
// Appends a part of a string as JsonString would write it. The part may end within a character.
void AppendEscaped(std::string_view text, std::string& json);

}  // namespace sfi
