#pragma once

#include <optional>
#include <string_view>

#include "server/parse/reply.h"

namespace sfi {

// The format in which a chat template writes calls, judged by its source.
ToolFormat ToolFormatOf(std::string_view chat_template);

// Reads the whole text of one call, without its <tool_call> tags. nullopt if it is malformed.
std::optional<ToolCall> ParseToolCall(std::string_view text, const ReplyRules& rules);

}  // namespace sfi
