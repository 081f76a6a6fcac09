#include "server/text/chat_messages.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/text/jinja/json.h"
#include "server/text/jinja/python_strings.h"
#include "server/text/jinja/status.h"

namespace sfi {
namespace {

using jinja::Dict;
using jinja::Fail;
using jinja::List;
using jinja::Value;

template <typename Normalize>
List MapItems(const Value& list, const std::string& path, Normalize normalize) {
  if (!list.is_list()) Fail(path + " must be an array");
  List items;
  for (const Value& item : list.AsList()) {
    items.push_back(normalize(item, path + "[" + std::to_string(items.size()) + "]"));
  }
  return items;
}

// Templates ask whether a field is there, not whether it is null. A null `content` keeps its place, as "".
Dict WithoutNulls(const Value& object, const std::string& path) {
  if (!object.is_dict()) Fail(path + " must be an object");
  Dict fields;
  for (const auto& [key, value] : object.AsDict().entries()) {
    if (key.AsString() == "tool_calls" && value.is_list() && value.AsList().empty()) continue;
    if (!value.is_none()) {
      fields.Set(key, value);
    } else if (key.AsString() == "content") {
      fields.Set(key, Value::String(""));
    }
  }
  return fields;
}

const Value& StringField(const Dict& object, const char* name, const std::string& path) {
  const Value* field = object.Find(name);
  if (field == nullptr || !field->is_string()) Fail(path + "." + name + " must be a string");
  return *field;
}

Value PartText(const Value& part, const std::string& path) {
  if (part.is_string()) return part;
  const Dict fields = WithoutNulls(part, path);
  const std::string& type = StringField(fields, "type", path).AsString();
  if (type != "text" && type != "refusal") Fail(path + ".type must be \"text\": only text is supported");
  return StringField(fields, type.c_str(), path);
}

Value ContentText(const Value* content, const std::string& path) {
  if (content == nullptr) return Value::String("");
  if (content->is_string()) return *content;
  if (!content->is_list()) Fail(path + " must be a string, an array of text parts or null");
  std::string text;
  const char* separator = "";
  for (const Value& part : MapItems(*content, path, PartText)) {
    text.append(std::exchange(separator, "\n")).append(part.AsString());
  }
  return Value::String(std::move(text));
}

Value CallArguments(const Value* arguments, const std::string& path, size_t& values) {
  if (arguments == nullptr) return Value::FromDict({});
  if (!arguments->is_string()) return *arguments;
  if (jinja::StripLeft(arguments->AsString()).empty()) return Value::FromDict({});
  const absl::StatusOr<Value> parsed = jinja::ParseJson(arguments->AsString(), values);
  if (!parsed.ok()) {
    using Cause = jinja::Error::Cause;
    throw jinja::Error(absl::StrCat(path, ": ", parsed.status().message()),
                       absl::IsResourceExhausted(parsed.status()) ? Cause::kLimit : Cause::kInvalid);
  }
  return parsed->is_none() ? Value::FromDict({}) : *parsed;
}

Value Invocation(const Value& invocation, const std::string& path, size_t& values) {
  Dict fields = WithoutNulls(invocation, path);
  StringField(fields, "name", path);
  fields.Set("arguments", CallArguments(fields.Find("arguments"), path + ".arguments", values));
  return Value::FromDict(std::move(fields));
}

Value NormalizedCall(const Value& call, const std::string& path, size_t& values) {
  Dict fields = WithoutNulls(call, path);
  const Value* function = fields.Find("function");
  if (function == nullptr) return Invocation(call, path, values);
  fields.Set("function", Invocation(*function, path + ".function", values));
  return Value::FromDict(std::move(fields));
}

// Imported text is the caller's. This marks a tool's result as such, and makes the usual roles the template's own text,
// since templates build special tokens from them, as in '<|' + role + '|>'.
Dict WithOrigins(Dict fields) {
  constexpr auto kSpeakers = std::to_array<std::string_view>({"system", "developer", "user", "assistant"});
  constexpr auto kToolRoles = std::to_array<std::string_view>({"tool", "function", "ipython", "observation"});
  const Value role = *fields.Find("role");
  const bool is_result = std::ranges::count(kToolRoles, role.AsString()) > 0;
  if (is_result) fields = Value::FromDict(std::move(fields)).WithOrigin(Origin::kToolResult).AsDict();
  if (is_result || std::ranges::count(kSpeakers, role.AsString()) > 0) {
    fields.Set("role", role.WithOrigin(Origin::kTemplate));
  }
  return fields;
}

Value Message(const Value& message, const std::string& path, bool keep_developer_role, size_t& values) {
  Dict fields = WithoutNulls(message, path);
  if (StringField(fields, "role", path).AsString() == "developer" && !keep_developer_role) {
    fields.Set("role", Value::String("system"));
  }
  fields.Set("content", ContentText(fields.Find("content"), path + ".content"));
  if (const Value* calls = fields.Find("tool_calls")) {
    const auto normalize = [&](const Value& call, const std::string& at) { return NormalizedCall(call, at, values); };
    fields.Set("tool_calls", Value::FromList(MapItems(*calls, path + ".tool_calls", normalize)));
  }
  const char* given = fields.Find("reasoning") != nullptr ? "reasoning" : "reasoning_content";
  if (fields.Find(given) != nullptr) {
    const Value reasoning = StringField(fields, given, path);
    fields.Set("reasoning", reasoning);
    fields.Set("reasoning_content", reasoning);
  }
  return Value::FromDict(WithOrigins(std::move(fields)));
}

Value Tool(const Value& tool, const std::string& path) {
  Dict fields = WithoutNulls(tool, path);
  if (const Value* function = fields.Find("function")) {
    fields.Set("function", Value::FromDict(WithoutNulls(*function, path + ".function")));
  }
  return Value::FromDict(std::move(fields));
}

}  // namespace

absl::StatusOr<Value> NormalizeMessages(const Value& messages, bool keep_developer_role) {
  return jinja::CatchErrors([&] {
    size_t values = 0;  // in all the arguments that came as text
    List normalized = MapItems(messages, "messages", [&](const Value& message, const std::string& path) {
      return Message(message, path, keep_developer_role, values);
    });
    if (normalized.empty()) Fail("messages must not be empty");
    return Value::FromList(std::move(normalized));
  });
}

absl::StatusOr<Value> NormalizeTools(const Value& tools) {
  return jinja::CatchErrors([&] {
    List normalized = tools.is_none() ? List() : MapItems(tools, "tools", Tool);
    return normalized.empty() ? Value::None() : Value::FromList(std::move(normalized));
  });
}

const std::string& RoleOf(const Value& message) { return message.AsDict().Find("role")->AsString(); }

const Value& ContentOf(const Value& message) { return *message.AsDict().Find("content"); }

bool HasCalls(const Value& message) { return message.AsDict().Find("tool_calls") != nullptr; }

Value FunctionOf(const Value& call) {
  const Value* function = call.AsDict().Find("function");
  return function != nullptr ? *function : call;
}

Value EmptyMessage(std::string_view role) {
  return WithField(WithRole(Value::FromDict({}), role), "content", Value::String(""));
}

Value WithRole(const Value& message, std::string_view role) {
  return WithField(message, "role", Value::String(std::string(role), Origin::kTemplate));
}

Value WithField(const Value& object, std::string_view key, Value value) {
  Dict fields = object.AsDict();
  fields.Set(key, std::move(value));
  return Value::FromDict(std::move(fields));
}

}  // namespace sfi
