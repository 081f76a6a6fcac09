#include "server/parse/call_syntax.h"

#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "server/parse/json_input.h"

namespace sfi {
namespace {

using Json = nlohmann::ordered_json;
using Text = absl::string_view;

// Null if `object` is no object or has no such key.
const Json& Member(const Json& object, const std::string& key) {
  static const Json missing;
  const auto entry = object.find(key);
  return entry == object.end() ? missing : *entry;
}

// The offered function of this name, or null.
const Json* FindFunction(const ReplyRules& rules, const std::string& name) {
  if (!rules.tools) return nullptr;
  for (const Json& tool : *rules.tools) {
    const Json& function = Member(tool, "function");
    if (Member(function, "name") == name) return &function;
  }
  return nullptr;
}

// Null if the function is unknown.
const Json& SchemaOf(const ReplyRules& rules, const std::string& name) {
  static const Json unknown;
  const Json* function = FindFunction(rules, name);
  return function != nullptr ? Member(*function, "parameters") : unknown;
}

std::string Dump(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::optional<ToolCall> ParseJsonCall(std::string_view text, const ReplyRules& rules) {
  const absl::StatusOr<Json> call = ParseJsonObject(text, "a call");
  if (!call.ok() || !Member(*call, "name").is_string()) return std::nullopt;
  const auto name = Member(*call, "name").get<std::string>();
  if (!MayBeCalled(name, rules)) return std::nullopt;

  const Json& arguments = Member(*call, call->contains("arguments") ? "arguments" : "parameters");
  if (arguments.is_null()) {
    // Arguments under another key must not be lost.
    const size_t understood = call->count("name") + call->count("arguments") + call->count("parameters");
    if (call->size() > understood + call->count("type")) return std::nullopt;
    return ToolCall{name, "{}"};
  }
  if (arguments.is_object()) return ToolCall{name, Dump(arguments)};
  if (!arguments.is_string()) return std::nullopt;
  const absl::StatusOr<Json> quoted = ParseJsonObject(arguments.get_ref<const std::string&>(), "arguments");
  return quoted.ok() ? std::optional(ToolCall{name, Dump(*quoted)}) : std::nullopt;
}

// The JSON types that a schema allows, with integers as "number". Empty if it names none.
std::set<std::string> AllowedTypes(const Json& schema, const Json& root) {
  constexpr size_t kMaxSchemas = 64;  // references may form a cycle
  std::set<std::string> types;
  std::vector<const Json*> schemas = {&schema};
  for (size_t i = 0; i < schemas.size() && i < kMaxSchemas; ++i) {
    const Json& next = *schemas[i];
    for (const Json& type : Member(next, "type")) {  // a single value iterates as itself
      if (type.is_string()) types.insert(type == "integer" ? "number" : type.get<std::string>());
    }
    for (const Json& value : Member(next, "enum")) types.insert(value.type_name());
    if (next.contains("const")) types.insert(Member(next, "const").type_name());
    for (const char* key : {"anyOf", "oneOf", "allOf"}) {
      for (const Json& branch : Member(next, key)) schemas.push_back(&branch);
    }
    if (const Json& reference = Member(next, "$ref"); reference.is_string()) {
      const auto& path = reference.get_ref<const std::string&>();
      const Json& definitions = Member(root, path.starts_with("#/$defs/") ? "$defs" : "definitions");
      schemas.push_back(&Member(definitions, path.substr(path.rfind('/') + 1)));
    }
  }
  return types;
}

// A value stays text unless it reads as another type that its schema allows.
Json TypedValue(Text text, const Json& schema, const Json& root) {
  if (schema.is_null()) return std::string{text};
  Text literal = absl::StripAsciiWhitespace(text);
  // Templates write past values as Python does, and models follow.
  if (literal == "True") literal = "true";
  if (literal == "False") literal = "false";
  if (literal == "None") literal = "null";
  if (!Json::accept(literal)) return std::string{text};  // or it could go on as the object that it is put in
  absl::StatusOr<Json> parsed = ParseJsonObject(absl::StrCat("{\"\":", literal, "}"), "a value");
  if (!parsed.ok() || parsed->front().is_string()) return std::string{text};
  const std::set<std::string> types = AllowedTypes(schema, root);
  if (types.empty() || types.contains(parsed->front().type_name())) return std::move(parsed->front());
  return std::string{text};
}

// Takes `opening`, a name and ">" off `text`. Empty if they are not there.
std::string TakeName(Text& text, Text opening) {
  if (!absl::ConsumePrefix(&text, opening)) return "";
  const size_t end = text.find_first_of("<>\n");
  if (end == Text::npos || text[end] != '>') return "";
  const Text name = absl::StripAsciiWhitespace(text.substr(0, end));
  text.remove_prefix(end + 1);
  return std::string{name};
}

constexpr Text kParameter = "<parameter=";

// Takes a value and its closing tag off `text`. The tag closes only before another parameter or the end, so a value may
// quote it. Models sometimes leave it out.
Text TakeValue(Text& text) {
  const Text all = std::exchange(text, {});
  size_t end = all.find('<');
  for (; end != Text::npos; end = all.find('<', end + 1)) {
    Text rest = all.substr(end);
    const bool closed = absl::ConsumePrefix(&rest, "</parameter>");
    rest = absl::StripLeadingAsciiWhitespace(rest);
    const bool begins_line = end > 0 && all[end - 1] == '\n';
    if (rest.empty() || ((closed || begins_line) && absl::StartsWith(rest, kParameter))) {
      text = rest;
      break;
    }
  }
  return absl::StripSuffix(absl::StripPrefix(all.substr(0, end), "\n"), "\n");
}

std::optional<ToolCall> ParseXmlCall(Text text, const ReplyRules& rules) {
  text = absl::StripAsciiWhitespace(text);
  const std::string name = TakeName(text, "<function=");
  if (name.empty() || !absl::ConsumeSuffix(&text, "</function>")) return std::nullopt;
  const Json& schema = SchemaOf(rules, name);

  Json arguments = Json::object();
  for (text = absl::StripLeadingAsciiWhitespace(text); !text.empty();) {
    const std::string key = TakeName(text, kParameter);
    if (key.empty() || arguments.size() == kMaxJsonKeys) return std::nullopt;
    arguments[key] = TypedValue(TakeValue(text), Member(Member(schema, "properties"), key), schema);
  }
  return ToolCall{name, Dump(arguments)};
}

}  // namespace

ToolFormat ToolFormatOf(std::string_view chat_template) {
  const auto has = [&](std::string_view part) { return chat_template.find(part) != std::string_view::npos; };
  if (has("<tool_call>")) {
    if (has("<function=") && has("<parameter=")) return ToolFormat::kQwenXml;
    if (has(R"("arguments\": )") || has(R"("arguments": )")) return ToolFormat::kHermes;
  }
  return has("<|start_header_id|>") && has(R"("parameters": )") ? ToolFormat::kLlama3 : ToolFormat::kNone;
}

std::optional<ToolCall> ParseToolCall(std::string_view text, const ReplyRules& rules) {
  if (rules.tool_format == ToolFormat::kQwenXml) return ParseXmlCall({text.data(), text.size()}, rules);
  return ParseJsonCall(text, rules);
}

bool MayBeCalled(const std::string& name, const ReplyRules& rules) {
  return !name.empty() && (rules.tool_format != ToolFormat::kLlama3 || FindFunction(rules, name) != nullptr);
}

std::string XmlValueJson(const std::string& name, const std::string& key, const std::string& value,
                         const ReplyRules& rules) {
  const Json& schema = SchemaOf(rules, name);
  return Dump(TypedValue(value, Member(Member(schema, "properties"), key), schema));
}

bool IsTextWhenLong(const std::string& name, const std::string& key, const ReplyRules& rules) {
  const Json& root = SchemaOf(rules, name);
  const Json& schema = Member(Member(root, "properties"), key);
  const std::set<std::string> types = AllowedTypes(schema, root);
  return schema.is_null() || (types.contains("string") && !types.contains("number") && !types.contains("array") &&
                              !types.contains("object"));
}

std::string JsonString(std::string_view text) { return Dump(text); }

std::string CompactJsonObject(std::string_view text) {
  const absl::StatusOr<Json> object = ParseJsonObject(text, "arguments");
  return object.ok() ? Dump(*object) : "";
}

}  // namespace sfi
