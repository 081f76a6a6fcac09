#pragma once

#include <memory>
#include <nlohmann/json.hpp>
#include <string>

#include "server/parse/json_text.h"
#include "server/parse/reply.h"

namespace sfi {

inline constexpr const char* kTools = R"([
  {"function": {"name": "now"}},
  {"function": {"name": "f", "parameters": {"$defs": {"Code": {"enum": ["1"]}, "Loop": {"$ref": "#/$defs/Loop"}},
    "properties": {"s": {"type": "string"}, "i": {"type": "integer"}, "b": {"type": "boolean"},
      "o": {"type": "object"}, "python": {"type": "float"},
      "maybe": {"anyOf": [{"type": "array"}, {"type": "null"}]},
      "either": {"type": ["string", "number"]}, "code": {"$ref": "#/$defs/Code"}, "any": {"$ref": "#/$defs/Loop"}}}}}
])";

inline ReplyRules Rules(ToolFormat format, ReasoningStart reasoning = ReasoningStart::kAtTag) {
  static const auto tools = std::make_shared<const nlohmann::ordered_json>(nlohmann::ordered_json::parse(kTools));
  if (format == ToolFormat::kHarmony)
    return {.tool_format = format, .harmony = HarmonyStart::kInHeader, .tools = tools};
  const ReasoningFormat thoughts = format == ToolFormat::kGemma ? ReasoningFormat::kGemma : ReasoningFormat::kThink;
  return {.reasoning = reasoning, .reasoning_format = thoughts, .tool_format = format, .tools = tools};
}

// The JSON library alone refuses numbers that overflow a double, and half a surrogate pair.
inline bool IsJson(const std::string& text) {
  return nlohmann::ordered_json::accept(WithZeroedNumbers(WithoutLoneSurrogates(text).value_or(text)));
}

inline std::string Tagged(const std::string& call) { return "<tool_call>\n" + call + "\n</tool_call>"; }

}  // namespace sfi
