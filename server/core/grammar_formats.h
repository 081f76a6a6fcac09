#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

// Builds the JSON of xgrammar's structural tags, in which a `format` is a part of a grammar.
namespace sfi::formats {

using Json = nlohmann::ordered_json;

inline Json Format(const char* type, const char* key, Json value) { return {{"type", type}, {key, std::move(value)}}; }

inline Json Tag(const std::string& begin, Json content, const std::string& end) {
  return {{"type", "tag"}, {"begin", begin}, {"content", std::move(content)}, {"end", end}};
}

inline Json AnyText() { return {{"type", "any_text"}}; }
inline Json InTurn(Json first, Json second) {
  return Format("sequence", "elements", Json::array({std::move(first), std::move(second)}));
}
inline Json Either(Json first, Json second) {
  return Format("or", "elements", Json::array({std::move(first), std::move(second)}));
}

inline Json Optional(Json format) { return Format("optional", "content", std::move(format)); }
inline Json Text(const std::string& text) { return Format("const_string", "value", text); }

}  // namespace sfi::formats
