#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/parse/reply.h"

namespace sfi {

// The format in which a chat template writes calls, judged by its source.
ToolFormat ToolFormatOf(std::string_view chat_template);

// Reads the whole text of one call, without its <tool_call> tags. nullopt if it is malformed.
std::optional<ToolCall> ParseToolCall(std::string_view text, const ReplyRules& rules);

// The steps of that, for a call that is still being written.

// Where no tag marks a call, other JSON that has a name is an answer.
bool MayBeCalled(const std::string& name, const ReplyRules& rules);
// The JSON of one XML parameter's value.
std::string XmlValueJson(const std::string& name, const std::string& key, const std::string& value,
                         const ReplyRules& rules);
// Whether the parameter's schema allows no number, array or object.
bool IsTextWhenLong(const std::string& name, const std::string& key, const ReplyRules& rules);
std::string JsonString(std::string_view text);
// Empty unless `text` is an object.
std::string CompactJsonObject(std::string_view text);

}  // namespace sfi
