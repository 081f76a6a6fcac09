#pragma once

#include <array>
#include <string>
#include <string_view>

#include "server/parse/reply.h"

// In gpt-oss's harmony format a reply is a series of messages, each <|start|>HEADER<|message|>BODY<|end|>. The last
// ends with <|return|> or <|call|> instead, and the prompt has the first one's <|start|>assistant.
namespace sfi::harmony {

inline constexpr std::string_view kStart = "<|start|>";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kConstrain = "<|constrain|>";
inline constexpr std::string_view kMessage = "<|message|>";
inline constexpr std::string_view kEnd = "<|end|>";
inline constexpr std::array kTags = {kStart, kChannel, kConstrain, kMessage, kEnd};
inline constexpr std::array<std::string_view, 2> kReplyEnds = {"<|return|>", "<|call|>"};

struct Header {
  bool is_analysis = false;
  std::string function;   // the one that the message calls, or empty
  std::string_view rest;  // of the text that was read
};

// Reads a header's parts, in any order. A header that `is_whole`, since <|message|> has followed it, may hold unknown
// words. Any other ends at the first.
Header ReadHeader(std::string_view text, bool is_whole, const ReplyRules& rules);

// Whether a reply that begins with `text` begins with a header, or still may.
bool MayBeginHeader(std::string_view text);

}  // namespace sfi::harmony
