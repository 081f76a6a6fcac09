#include "server/parse/history.h"

#include <algorithm>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "server/parse/call_syntax.h"
#include "server/parse/cursor.h"
#include "server/parse/json_input.h"
#include "server/parse/json_repair.h"
#include "server/parse/json_text.h"

namespace sfi {
namespace {

using Json = nlohmann::ordered_json;

// Calls usually have their name and arguments under "function", but templates also accept them at the top.
template <typename Call>
Call& Invocation(Call& call) {
  return Member(call, "function").is_object() ? call["function"] : call;
}

const Json& CallsOf(const Json& message) {
  static const Json none = Json::array();
  return Member(message, "tool_calls").is_array() ? message["tool_calls"] : none;
}

bool AreSound(const Json& arguments) {
  if (!arguments.is_string()) return arguments.is_object() || arguments.is_null();
  const std::string_view text = Trimmed(arguments.get_ref<const std::string&>());
  return text.empty() || text == "null" ||
         (text.starts_with('{') && text.find('\0') == std::string_view::npos && Json::accept(text));
}

// Templates iterate over the arguments, so text that cannot be made an object goes inside one.
std::string MendArguments(const std::string& text) {
  const JsonRepairer repairer = JsonRepairer::Of(text);
  std::string json = repairer.Closed();
  json = WithoutLoneSurrogates(json).value_or(json);
  if (!repairer.broken() && json.starts_with('{')) return json;
  if (repairer.done() && json.starts_with("\"{")) return MendArguments(Json::parse(json).get<std::string>());
  return R"({"raw_arguments": )" + JsonString(text) + "}";
}

bool IsOneOfTypes(const Json& part, std::initializer_list<const char*> types) {
  return std::ranges::any_of(types, [&](const char* type) { return Member(part, "type") == type; });
}

// The first of these members that is not null, since protocols differ in their names.
const Json& AnyMember(const Json& object, std::initializer_list<const char*> keys) {
  const auto* key = std::ranges::find_if(keys, [&](const char* own) { return !Member(object, own).is_null(); });
  return Member(object, key != keys.end() ? *key : *keys.begin());
}

bool IsCallPart(const Json& part) { return IsOneOfTypes(part, {"tool_use", "tool_call", "tool-call"}); }
bool IsResultPart(const Json& part) { return IsOneOfTypes(part, {"tool_result", "tool-result"}); }
const std::initializer_list<const char*> kArgumentKeys = {"input", "args", "arguments"};

bool HasForeignPart(const Json& content) {
  return content.is_array() && std::ranges::any_of(content, [](const Json& part) {
           return part.is_object() && (Member(part, "type") != "text" || Member(part, "text").is_null());
         });
}

// Whether a tool's result is a JSON value of its own, and not text or a list of content parts.
bool IsData(const Json& content) {
  const auto is_part = [](const Json& part) {
    return part.is_string() || IsResultPart(part) ||
           IsOneOfTypes(part,
                        {"text", "input_text", "output_text", "image", "image_url", "input_image", "input_audio"});
  };
  return content.is_array() ? !std::ranges::all_of(content, is_part) : !content.is_string() && !content.is_null();
}

bool HasDataResult(const Json& message) {
  return Member(message, "role") == "tool" && IsData(Member(message, "content"));
}

bool IsEmptyText(const Json& value) { return value.is_string() && value.get_ref<const std::string&>().empty(); }

bool NeedsMending(const Json& message) {
  const Json& content = Member(message, "content");
  const bool hides_reasoning = IsEmptyText(Member(message, "reasoning")) && message.contains("reasoning_content");
  return HasDataResult(message) || Member(message, "reasoning").is_structured() || hides_reasoning ||
         HasForeignPart(content) || !std::ranges::all_of(CallsOf(message), [](const Json& call) {
           return AreSound(Member(Invocation(call), "arguments"));
         });
}

// `text` is a string, a part that holds one, or a list of those.
void AppendThought(const Json& text, std::string& reasoning) {
  if (text.is_string()) {
    reasoning.append(reasoning.empty() ? "" : "\n").append(text.get_ref<const std::string&>());
  } else if (text.is_object()) {
    AppendThought(AnyMember(text, {"thinking", "reasoning", "reasoning_content", "text", "content"}), reasoning);
  } else {
    for (size_t i = 0; text.is_array() && i < text.size(); ++i) AppendThought(text[i], reasoning);
  }
}

void MendParts(Json& message) {
  const bool is_assistant = Member(message, "role") == "assistant";
  Json kept = Json::array();
  Json calls = Json::array();
  std::string reasoning;
  for (Json& part : message["content"]) {
    if (is_assistant && IsOneOfTypes(part, {"thinking", "reasoning", "reasoning_content", "redacted_thinking"})) {
      AppendThought(part, reasoning);
    } else if (is_assistant && IsCallPart(part)) {
      const Json& call = Invocation(std::as_const(part));
      const Json function = {{"name", AnyMember(call, {"name", "toolName"})},
                             {"arguments", AnyMember(call, kArgumentKeys)}};
      calls.push_back({{"id", AnyMember(part, {"id", "toolCallId"})}, {"type", "function"}, {"function", function}});
    } else {
      if (IsOneOfTypes(part, {"input_text", "output_text"})) part["type"] = "text";
      if (Member(part, "type") == "text" && Member(part, "text").is_null()) continue;
      kept.push_back(std::move(part));
    }
  }
  message["content"] = std::move(kept);
  // Some clients keep both forms, and then the fields stand.
  const auto is_blank = [&](const char* key) {
    return Member(message, key).is_null() || IsEmptyText(Member(message, key));
  };
  if (!reasoning.empty() && is_blank("reasoning") && is_blank("reasoning_content")) message["reasoning"] = reasoning;
  if (!calls.empty() && CallsOf(message).empty()) message["tool_calls"] = std::move(calls);
}

void Mend(Json& message) {
  if (Member(message, "reasoning").is_structured()) {
    std::string reasoning;
    AppendThought(message["reasoning"], reasoning);
    message["reasoning"] = reasoning;
  }
  if (HasDataResult(message)) message["content"] = message["content"].dump();
  if (Member(message, "content").is_array()) MendParts(message);
  if (IsEmptyText(Member(message, "reasoning")) && message.contains("reasoning_content")) message.erase("reasoning");
  if (CallsOf(message).empty()) return;
  for (Json& call : message["tool_calls"]) {
    if (AreSound(Member(Invocation(call), "arguments"))) continue;
    Json& arguments = Invocation(call)["arguments"];
    arguments = MendArguments(arguments.is_string() ? arguments.get<std::string>() : arguments.dump());
  }
}

// Results that came as content parts become messages of their own, before what is left of this one.
void AppendMended(Json message, Json& messages) {
  if (const Json& content = Member(message, "content");
      content.is_array() && std::ranges::any_of(content, IsResultPart)) {
    Json others = Json::array();
    for (const Json& part : content) {
      if (!IsResultPart(part)) {
        others.push_back(part);
        continue;
      }
      messages.push_back({{"role", "tool"},
                          {"tool_call_id", AnyMember(part, {"tool_use_id", "tool_call_id", "toolCallId"})},
                          {"content", AnyMember(part, {"content", "result", "output"})}});
      Mend(messages.back());
    }
    if (others.empty()) return;
    message["content"] = std::move(others);
  }
  Mend(message);
  messages.push_back(std::move(message));
}

// Puts the text of `object`'s member `key` in its place, if that is a JSON value whose numbers could be respelled.
void RestoreMember(std::string_view text, Json& object, const char* key) {
  const std::string_view written = JsonMember(text, key);
  if (IsData(Member(object, key)) && !written.empty()) object[key] = CompactJson(written);
}

// Calls `restore(text, item)` for each item of the array `key`.
template <typename Restore>
void ForEachItem(std::string_view text, Json& object, const char* key, Restore restore) {
  if (!Member(object, key).is_array()) return;
  const std::vector<std::string_view> items = JsonParts(JsonMember(text, key));
  for (size_t i = 0; i < items.size() && items.size() == object[key].size(); ++i) restore(items[i], object[key][i]);
}

void RestoreCall(std::string_view text, Json& call) {
  const std::string_view function = JsonMember(text, "function");
  for (const char* key : kArgumentKeys)
    RestoreMember(function.starts_with('{') ? function : text, Invocation(call), key);
}

}  // namespace

std::optional<Json> MendHistory(const Json& messages) {
  if (!messages.is_array() || std::ranges::none_of(messages, NeedsMending)) return std::nullopt;
  std::optional<Json> mended(std::in_place, Json::array());
  for (const Json& message : messages) {
    NeedsMending(message) ? AppendMended(message, *mended) : mended->push_back(message);
  }
  return mended;
}

void RestoreArgumentsText(std::string_view body, Json& messages) {
  const auto has_object = [](const Json& call) { return Member(Invocation(call), "arguments").is_object(); };
  std::vector<std::string_view> texts;
  for (size_t i = 0; messages.is_array() && i < messages.size(); ++i) {
    Json& message = messages[i];
    const bool has_values = HasDataResult(message) || HasForeignPart(Member(message, "content"));
    if (!has_values && std::ranges::none_of(CallsOf(message), has_object)) continue;
    if (texts.empty()) texts = JsonParts(JsonMember(body, "messages"));
    // The text is not found if its key was written with escapes. The parsed object then stays.
    if (texts.size() != messages.size()) return;
    if (HasDataResult(message)) RestoreMember(texts[i], message, "content");
    ForEachItem(texts[i], message, "tool_calls", RestoreCall);
    ForEachItem(texts[i], message, "content", [](std::string_view text, Json& part) {
      if (IsCallPart(part)) RestoreCall(text, part);
      for (const char* key : {"content", "result", "output"}) {
        if (IsResultPart(part)) RestoreMember(text, part, key);
      }
    });
  }
}

}  // namespace sfi
