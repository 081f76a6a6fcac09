#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "server/core/request.h"

// The Responses and Messages APIs state a conversation as a flat list of pieces, where chat templates want messages.
namespace sfi::rest {

struct Piece {
  enum class Kind { kSystem, kUser, kReasoning, kAnswer, kCall, kResult };

  Kind kind = Kind::kUser;
  std::string text;     // of a call, its arguments as JSON text
  std::string call_id;  // of a call or a result
  std::string name;     // of a call

  size_t bytes() const { return sizeof(Piece) + text.size() + call_id.size() + name.size(); }
  bool operator==(const Piece&) const = default;
};
using Conversation = std::vector<Piece>;

size_t BytesOf(std::span<const Piece> conversation);

// Stands for an image or a file in a tool's result. A client repeats that result in every later turn, so a refusal
// would end the conversation for good.
inline constexpr const char* kOmittedMedia = "[An image or a file was left out, since this model reads only text.]";

// Messages in OpenAI's form. Neighbouring pieces of one speaker become one message, since some templates demand that
// speakers take turns. A later system piece stays in its place, so that what comes before it stays cached.
SharedJson ToMessages(std::span<const Piece> conversation);

}  // namespace sfi::rest
