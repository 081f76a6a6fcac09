#pragma once

#include <array>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"

// Each target takes any bytes, throws if a property fails, and returns whether the input got past the parser's
// refusals.
namespace sfi::fuzz {

bool TokenizerText(std::string_view input);   // a text
bool TokenizerJson(std::string_view input);   // a tokenizer.json
bool TemplateSource(std::string_view input);  // a chat template
bool TemplateData(std::string_view input);    // {"messages": ..., "tools": ..., "kwargs": ...}
bool Safetensors(std::string_view input);     // a header or a weight index, a newline, and the data
bool ReplyStream(std::string_view input);     // a line of three digits that choose the rules, then the reply
bool TextStream(std::string_view input);      // a line of stop strings with '|' between them, then the tokens' bytes

struct Target {
  const char* name;  // also of its folder in inputs/ and its file in dictionaries/
  bool (*run)(std::string_view input);
};

inline constexpr auto kTargets = std::to_array<Target>({
    {"tokenizer_text", TokenizerText},
    {"tokenizer_json", TokenizerJson},
    {"template_source", TemplateSource},
    {"template_data", TemplateData},
    {"safetensors", Safetensors},
    {"reply_stream", ReplyStream},
    {"text_stream", TextStream},
});

inline void Require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

inline std::pair<std::string_view, std::string_view> SplitFirstLine(std::string_view input) {
  const size_t end = input.find('\n');
  return {input.substr(0, end), end == std::string_view::npos ? "" : input.substr(end + 1)};
}

// These go through ICU's converters, so that server/text/utf8.h is not its own judge.
std::string Repaired(std::string_view bytes);  // with U+FFFD for what is not UTF-8
inline bool IsText(std::string_view bytes) { return Repaired(bytes) == bytes; }

// Returns false, for a target to return.
inline bool RequireClearRefusal(const absl::Status& status) {
  Require(!status.message().empty() && IsText(std::string{status.message()}), "a refusal has a message in UTF-8");
  return false;
}

}  // namespace sfi::fuzz
