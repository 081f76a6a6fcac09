#include "server/parse/argument_stream.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "server/parse/call_syntax.h"

namespace sfi {
namespace {

using Text = absl::string_view;

constexpr Text kParameter = "<parameter=";
constexpr Text kParameterEnd = "</parameter>";
constexpr Text kFunctionEnd = "</function>";
constexpr size_t kLongestKey = 256;
constexpr size_t kLongestLiteral = 32;  // a value that may be null or a boolean is text once it is longer

Text From(std::string_view call, size_t at) { return {call.data() + at, call.size() - at}; }

bool Take(Text& text, Text word) {
  text = absl::StripLeadingAsciiWhitespace(text);
  return absl::ConsumePrefix(&text, word);
}

// Takes the bytes before `end`, and `end`. Empty if there is none, or they are no plain name.
std::string TakeName(Text& text, char end) {
  const size_t size = text.find_first_of("\"\\<>\n");
  if (size == Text::npos || text[size] != end) return "";
  std::string name(text.substr(0, size));
  text.remove_prefix(size + 1);
  if (end == '>') absl::StripAsciiWhitespace(&name);
  return name;
}

enum class Ending { kNo, kPerhaps, kYes };

// Whether an XML value ends where `rest` begins, with another parameter after it.
Ending ValueEnds(Text rest) {
  const bool begins_line = absl::ConsumePrefix(&rest, "\n");
  if (absl::StartsWith(kParameterEnd, rest)) return Ending::kPerhaps;
  const bool closed = absl::ConsumePrefix(&rest, kParameterEnd);
  if (closed) rest = absl::StripLeadingAsciiWhitespace(rest);
  if (closed || begins_line) {
    if (absl::StartsWith(rest, kParameter)) return Ending::kYes;
    if (absl::StartsWith(kParameter, rest)) return Ending::kPerhaps;
  }
  if (absl::StartsWith(kFunctionEnd, rest)) return Ending::kPerhaps;
  const bool may_end_call = absl::ConsumePrefix(&rest, kFunctionEnd) &&
                            absl::StartsWith("</tool_call>", absl::StripLeadingAsciiWhitespace(rest));
  return may_end_call ? Ending::kPerhaps : Ending::kNo;
}

// Byte by byte, as the whole string would be written.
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

}  // namespace

std::optional<ArgumentStream> ArgumentStream::Open(std::string_view call, const ReplyRules& rules) {
  Text text = From(call, 0);
  const bool is_xml = rules.tool_format == ToolFormat::kQwenXml;
  std::string name;
  if (is_xml) {
    if (Take(text, "<function=")) name = TakeName(text, '>');
  } else {
    if (!(Take(text, "{") && Take(text, "\"name\"") && Take(text, ":") && Take(text, "\""))) return std::nullopt;
    name = TakeName(text, '"');
    const bool has_key = Take(text, ",") && (Take(text, "\"arguments\"") || Take(text, "\"parameters\""));
    if (!has_key || !Take(text, ":") || !Take(text, "{")) return std::nullopt;
  }
  if (!MayBeCalled(name, rules)) return std::nullopt;
  return ArgumentStream(std::move(name), is_xml, call.size() - text.size() - (is_xml ? 0 : 1));
}

std::string_view ArgumentStream::Advance(std::string_view call, const ReplyRules& rules) {
  const size_t before = sent_.size();
  if (!is_xml_) {
    CopyJson(call);
  } else if (!absl::ascii_isspace(call.back())) {  // whitespace settles nothing, and a run of it must be read only once
    while (!stopped_ && (key_.empty() ? ReadXmlKey(call) : ReadXmlValue(call, rules))) {
    }
  }
  return std::string_view{sent_}.substr(before);
}

std::optional<std::string> ArgumentStream::Rest(ToolCall& call) const {
  if (call.name != name_) return std::nullopt;
  if (!is_xml_ && CompactJsonObject(sent_ + "}") == call.arguments) call.arguments = sent_ + "}";
  return call.arguments.starts_with(sent_) ? std::optional(call.arguments.substr(sent_.size())) : std::nullopt;
}

void ArgumentStream::CopyJson(std::string_view call) {
  for (; read_ < call.size() && !stopped_; ++read_) {
    const char byte = call[read_];
    if (in_string_) {
      in_string_ = escaped_ || byte != '"';
      escaped_ = !escaped_ && byte == '\\';
    } else {
      in_string_ = byte == '"';
      if (byte == '{') ++depth_;
      stopped_ = byte == '}' && --depth_ == 0;
    }
    if (!stopped_) sent_ += byte;
  }
}

// Both return whether they got to the end of what they read.
bool ArgumentStream::ReadXmlKey(std::string_view call) {
  Text text = absl::StripLeadingAsciiWhitespace(From(call, read_));
  read_ = call.size() - text.size();
  if (absl::ConsumePrefix(&text, kParameter)) key_ = TakeName(text, '>');
  if (key_.empty()) {
    stopped_ = call.size() - read_ > kLongestKey;
    return false;
  }
  value_begin_ = read_ = call.size() - text.size();
  sent_.append(sent_.empty() ? "{" : ",").append(JsonString(key_)).append(":");
  return true;
}

bool ArgumentStream::ReadXmlValue(std::string_view call, const ReplyRules& rules) {
  for (; read_ < call.size(); ++read_) {
    const Ending ending = ValueEnds(From(call, read_));
    if (ending == Ending::kPerhaps) return false;
    if (ending == Ending::kYes) {
      sent_ += std::exchange(in_string_, false) ? "\"" : XmlValueJson(name_, key_, value_, rules);
      key_.clear();
      value_.clear();
      read_ = call.find(std::string{kParameter}, read_);
      return true;
    }
    if (in_string_) {
      AppendEscaped(call.substr(read_, 1), sent_);
    } else if (read_ > value_begin_ || call[read_] != '\n') {
      value_ += call[read_];
      in_string_ = value_.size() == kLongestLiteral && IsTextWhenLong(name_, key_, rules);
      if (in_string_) AppendEscaped(value_, sent_ += '"');
    }
  }
  return false;
}

}  // namespace sfi
