#include "server/parse/call_syntax.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "server/parse/cursor.h"
#include "server/parse/json_input.h"
#include "server/parse/json_repair.h"
#include "server/parse/json_text.h"

namespace sfi {
namespace {

using Json = nlohmann::ordered_json;
using Types = std::set<std::string_view>;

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

// Empty unless `json` is a string.
std::string StringValue(std::string_view json) {
  const Json value = json.starts_with('"') ? Json::parse(json, nullptr, /*allow_exceptions=*/false) : Json();
  return value.is_string() ? value.get<std::string>() : "";
}

// Adds the schemas that these refer to or combine.
std::vector<const Json*> WithBranches(std::vector<const Json*> schemas, const Json& root) {
  constexpr size_t kMaxSchemas = 64;  // references may form a cycle
  for (size_t i = 0; i < schemas.size() && i < kMaxSchemas; ++i) {
    const Json& next = *schemas[i];
    for (const char* key : {"anyOf", "oneOf", "allOf", "dependentSchemas", "dependencies"}) {
      for (const Json& branch : Member(next, key)) schemas.push_back(&branch);
    }
    for (const char* key : {"then", "else"}) {
      if (next.contains(key)) schemas.push_back(&next[key]);
    }
    if (const Json& reference = Member(next, "$ref"); reference.is_string()) {
      if (const Json* target = FindLocalReference(root, reference.get<std::string>())) schemas.push_back(target);
    }
  }
  return schemas;
}

// The JSON type for a schema's type, with integers as "number". Tools written by hand often use Python's names.
std::string_view JsonType(const std::string& written) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 13> kPrefixes = {{{"int", "number"},
                                                                                        {"uint", "number"},
                                                                                        {"long", "number"},
                                                                                        {"num", "number"},
                                                                                        {"float", "number"},
                                                                                        {"double", "number"},
                                                                                        {"bool", "boolean"},
                                                                                        {"arr", "array"},
                                                                                        {"list", "array"},
                                                                                        {"tuple", "array"},
                                                                                        {"obj", "object"},
                                                                                        {"dict", "object"},
                                                                                        {"null", "null"}}};
  const std::string name = absl::AsciiStrToLower(written);
  for (const auto& [prefix, type] : kPrefixes) {
    if (name.starts_with(prefix)) return type;
  }
  return "string";
}

// The JSON types that a parameter may have. Empty if its schema names none. An unknown parameter is a string.
Types AllowedTypes(const std::string& name, const std::string& key, const ReplyRules& rules) {
  const Json& root = SchemaOf(rules, name);
  std::vector<const Json*> schemas;
  for (const Json* object : WithBranches({&root}, root)) {
    const Json& listed = Member(Member(*object, "properties"), key);
    if (listed.is_object() || listed == true) schemas.push_back(&listed);
    if (!listed.is_null()) continue;
    for (const char* keyword : {"additionalProperties", "unevaluatedProperties"}) {
      const Json& others = Member(*object, keyword);
      if (others.is_object() || others == true) schemas.push_back(&others);
    }
    for (const Json& schema : Member(*object, "patternProperties")) schemas.push_back(&schema);
  }
  if (schemas.empty()) return {"string"};
  Types types;
  for (const Json* schema : WithBranches(std::move(schemas), root)) {
    for (const Json& type : Member(*schema, "type")) {  // a single value iterates as itself
      if (type.is_string()) types.insert(JsonType(type.get<std::string>()));
    }
    for (const Json& value : Member(*schema, "enum")) types.insert(value.type_name());
    if (schema->contains("const")) types.insert(Member(*schema, "const").type_name());
  }
  return types;
}

std::string_view TypeOfValue(std::string_view json) {
  constexpr std::string_view kFirstBytes = "\"[{tfn";
  constexpr std::array kTypes = {"string", "array", "object", "boolean", "boolean", "null", "number"};
  return kTypes[std::min(kFirstBytes.find(json.front()), kFirstBytes.size())];
}

// JSON's spelling of what Python would also read, such as TRUE, +5, 007 or .5. Other text stays as it is.
std::string RespelledScalar(std::string_view text) {
  std::string word = absl::AsciiStrToLower({text.data(), text.size()});
  if (word == "true" || word == "false" || word == "null") return word;
  const std::string sign = word.starts_with('-') ? "-" : "";
  if (word.starts_with('-') || word.starts_with('+')) word.erase(0, 1);
  if (IsJsonNumber(text) || word.find_first_of("0123456789") > 1) return std::string(text);
  word.erase(0, word.find_first_not_of('0'));
  if (word.empty() || !absl::ascii_isdigit(word.front())) word.insert(word.begin(), '0');
  if (word.ends_with('.')) word += '0';
  return IsJsonNumber(sign + word) ? sign + word : std::string(text);
}

// A value stays text unless it reads as another type that its schema allows. If it cannot be text, it is read loosely.
std::string TypedValue(std::string_view text, const Types& types) {
  if (types == Types{"string"}) return JsonString(text);
  const bool may_be_text = types.empty() || types.contains("string");
  const JsonRepairer value = JsonRepairer::Of(may_be_text ? std::string(text) : RespelledScalar(Trimmed(text)));
  if (!value.done()) return JsonString(text);
  const std::string_view type = TypeOfValue(value.json());
  const bool is_allowed = types.empty() || types.contains(type) || (type == "null" && !may_be_text);
  // Templates write past values as Python does, so True and None count even where text is allowed.
  const bool is_doubtful = may_be_text && value.repaired() && (type == "array" || type == "object");
  return type != "string" && is_allowed && !is_doubtful ? CompactJson(value.json()) : JsonString(text);
}

// A brace that comes too early leaves the later arguments beside "name", where they would be lost.
std::string WithStrayArguments(std::string arguments, std::string_view call, const std::string& name,
                               const ReplyRules& rules) {
  const Json& properties = Member(SchemaOf(rules, name), "properties");
  const std::vector<std::string_view> parts = JsonParts(call);
  std::set<std::string> seen = {"name", "arguments", "parameters", "type", "id"};
  for (size_t i = 0; i + 1 < parts.size(); i += 2) {
    const std::string key = StringValue(parts[i]);
    if (!properties.contains(key) || !seen.insert(key).second || !JsonMember(arguments, key).empty()) continue;
    arguments.back() = ',';
    arguments.append(parts[i]).append(":").append(CompactJson(parts[i + 1])).append("}");
    if (arguments.starts_with("{,")) arguments.erase(1, 1);
  }
  return arguments;
}

}  // namespace

std::optional<ToolCall> ParseJsonCall(std::string_view text, const ReplyRules& rules, bool has_closing_tag) {
  JsonRepairer call = JsonRepairer::Of(text);
  const bool lacks_brace = has_closing_tag && call.depth() == 1 && Trimmed(text).ends_with('}');
  if (lacks_brace) call.Push('}');
  if (!call.done()) return std::nullopt;
  const auto member = [&](std::string_view key) { return JsonMember(call.json(), key); };
  const std::string name = StringValue(member("name"));
  if (!MayBeCalled(name, rules) || ((call.repaired() || lacks_brace) && !IsOffered(name, rules))) return std::nullopt;

  const std::string_view arguments = member(member("arguments").empty() ? "parameters" : "arguments");
  if (arguments.empty() || arguments == "null" || arguments == R"("")") {
    // Arguments under another key must not be lost.
    const std::array known = {"name", "arguments", "parameters", "type", "id"};
    const auto understood = std::ranges::count_if(known, [&](const char* key) { return !member(key).empty(); });
    if (std::ssize(JsonParts(call.json())) > 2 * understood) return std::nullopt;
    return ToolCall{name, "{}"};
  }
  if (arguments.starts_with('{'))
    return ToolCall{name, WithStrayArguments(CompactJson(arguments), call.json(), name, rules)};
  const JsonRepairer quoted = JsonRepairer::Of(StringValue(arguments));
  if (!quoted.done() || !quoted.json().starts_with('{')) return std::nullopt;
  return ToolCall{name, CompactJson(quoted.json())};
}

std::optional<ToolCall> CallOfParameters(const std::string& name, const std::vector<XmlParameter>& parameters,
                                         const ReplyRules& rules) {
  std::map<std::string_view, std::string_view> seen;
  std::string arguments = "{";
  for (const auto& [key, value, is_whole] : parameters) {
    const auto [first, is_new] = seen.emplace(key, value);
    if (first->second != value) return std::nullopt;  // a key with two values has no single reading
    if (!is_new) continue;
    arguments.append(seen.size() > 1 ? "," : "").append(JsonString(key) + ":" + XmlValueJson(name, key, value, rules));
  }
  return ToolCall{name, arguments + "}"};
}

std::string TakeToolName(Cursor& text, const ReplyRules& rules) {
  std::string name = Cursor(text).TakeWord();
  const size_t word_size = name.size();
  static const Json no_tools;
  for (const Json& tool : rules.tools ? *rules.tools : no_tools) {
    const auto* offered = Member(Member(tool, "function"), "name").get_ptr<const std::string*>();
    if (offered != nullptr && offered->size() > name.size() && text.StartsWith(*offered)) name = *offered;
  }
  if (name.size() == word_size) return text.TakeWord();
  text.Take(name);
  return name;
}

bool IsOffered(const std::string& name, const ReplyRules& rules) {
  return !name.empty() && FindFunction(rules, name) != nullptr;
}

bool MayBeCalled(const std::string& name, const ReplyRules& rules) {
  return CallFormatOf(rules.tool_format).is_tagged ? !name.empty() : IsOffered(name, rules);
}

std::string XmlValueJson(const std::string& name, const std::string& key, std::string_view value,
                         const ReplyRules& rules) {
  std::string usual = TypedValue(value, AllowedTypes(name, key, rules));
  if (!rules.parameter_fits || rules.parameter_fits(name, key, usual)) return usual;
  std::string other = usual.starts_with('"') ? TypedValue(value, {}) : JsonString(value);
  return other != usual && rules.parameter_fits(name, key, other) ? other : usual;
}

bool IsTextWhenLong(const std::string& name, const std::string& key, const ReplyRules& rules) {
  const Types types = AllowedTypes(name, key, rules);
  return types.contains("string") && !types.contains("number") && !types.contains("array") && !types.contains("object");
}

std::string JsonString(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

void AppendEscaped(std::string_view text, std::string& json) {
  for (const char byte : text) {
    if (static_cast<unsigned char>(byte) >= ' ' && byte != '"' && byte != '\\') {
      json += byte;
    } else {
      const std::string quoted = JsonString({&byte, 1});
      json.append(quoted, 1, quoted.size() - 2);
    }
  }
}

}  // namespace sfi
