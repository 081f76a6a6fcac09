#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "server/parse/reply_events.h"

namespace sfi {

// call_format.h describes each.
enum class ToolFormat {
  kNone,
  kHermes,   // Qwen3: <tool_call>{"name": ..., "arguments": {...}}</tool_call>
  kQwenXml,  // Qwen3-Coder: <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
  kLlama3,   // the whole reply is {"name": ..., "parameters": {...}}, or several with semicolons between
  kMistral,  // [TOOL_CALLS]NAME[ARGS]{...}, or [TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]
  kGlm,      // <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
  kHarmony,  // gpt-oss: <|channel|>commentary to=functions.NAME<|message|>{...}<|call|>
  kGemma,    // Gemma 4: <|tool_call>call:NAME{KEY:<|"|>VALUE<|"|>}<tool_call|>
};

// reasoning_tags.h has the tags of each.
enum class ReasoningFormat { kNone, kThink, kGemma };

enum class ReasoningStart {
  kNowhere,
  kAtTag,   // if the reply begins with the opening tag
  kAtOnce,  // the prompt ends after that tag
};

// Where the prompt leaves a reply in the harmony format.
enum class HarmonyStart { kInHeader, kInAnswer };

// How to read one reply. By default all of it is content.
struct ReplyRules {
  ReasoningStart reasoning = ReasoningStart::kNowhere;
  ReasoningFormat reasoning_format = ReasoningFormat::kThink;
  ToolFormat tool_format = ToolFormat::kNone;
  std::optional<HarmonyStart> harmony;                  // set for a reply in that format, even if it may call no tools
  std::shared_ptr<const nlohmann::ordered_json> tools;  // an array in OpenAI's form; may be null
  bool parallel_tool_calls = true;                      // if not, calls after the first are dropped
  bool streams_calls = true;  // the client gets each CallPart, so what they carried never comes as content too
  // Set if calls are held to their schemas: whether a function's parameter may have this JSON value. It decides between
  // the readings of an XML value, such as 7 and "7".
  std::function<bool(const std::string& name, const std::string& key, const std::string& json)> parameter_fits;
};

}  // namespace sfi
