#pragma once

#include <string_view>

#include "server/parse/reply.h"

namespace sfi {

// What a model writes around its reasoning. Neither tag has its first byte twice.
struct ReasoningTags {
  std::string_view open;
  std::string_view open_token;  // the start of `open`, which is one token
  std::string_view close;
};

inline constexpr ReasoningTags kThinkTags = {"<think>", "<think>", "</think>"};
inline constexpr ReasoningTags kGemmaThoughtTags = {"<|channel>thought", "<|channel>", "<channel|>"};

inline const ReasoningTags& TagsOf(ReasoningFormat format) {
  return format == ReasoningFormat::kGemma ? kGemmaThoughtTags : kThinkTags;
}

// The format in which a chat template's model reasons, judged by its source.
inline ReasoningFormat ReasoningFormatOf(std::string_view chat_template) {
  if (chat_template.find(kGemmaThoughtTags.close) != std::string_view::npos) return ReasoningFormat::kGemma;
  return chat_template.find("think>") != std::string_view::npos ? ReasoningFormat::kThink : ReasoningFormat::kNone;
}

}  // namespace sfi
