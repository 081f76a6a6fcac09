#pragma once

#include <optional>
#include <string>

#include "server/text/jinja/value.h"

// Values as text, spelled as Python spells them.
namespace sfi::jinja {

std::string ToText(const Value& value);  // str()

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string ToJson(const Value& value, const JsonStyle& style);  // json.dumps()

// HTML-escaped, unless it is markup already.
std::string Escape(const Value& value);

}  // namespace sfi::jinja
