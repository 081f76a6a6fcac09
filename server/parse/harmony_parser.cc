#include "server/parse/harmony_parser.h"

#include <algorithm>
#include <array>
#include <utility>

#include "server/parse/call_syntax.h"
#include "server/parse/harmony_header.h"

namespace sfi {
namespace {

// A body ends only where a header follows, so that it can quote a single tag. Models sometimes leave out <|end|> or
// <|start|>assistant. The reply's own ends are seen only under ignore_eos.
constexpr auto kMessageBoundaries = std::to_array<std::string_view>(
    {"<|end|><|start|>", "<|end|><|channel|>", "<|return|><|start|>", "<|call|><|start|>", "<|start|>assistant",
     "<|channel|>analysis", "<|channel|>commentary", "<|channel|>final"});

bool BeginsMessageBoundary(std::string_view text) {
  return std::ranges::any_of(kMessageBoundaries, [&](std::string_view whole) { return whole.starts_with(text); });
}

}  // namespace

HarmonyParser::HarmonyParser(std::shared_ptr<const ReplyRules> rules)
    : rules_(std::move(rules)),
      calls_(rules_),
      place_(rules_->harmony == HarmonyStart::kInAnswer ? Place::kContent : Place::kHeader) {}

void HarmonyParser::Push(char byte, ReplyEvents& out) {
  place_ == Place::kHeader ? PushToHeader(byte, out) : PushToBody(byte, out);
}

void HarmonyParser::Finish(bool stopped_by_itself, ReplyEvents& out) {
  // A header that is cut off has no body. One that the model ends itself may only lack its <|message|>.
  while (place_ == Place::kHeader) {
    if (!stopped_by_itself) return;
    BeginBody(/*header_is_whole=*/false, out);
  }
  const bool holds_tag = held_.find('>') != std::string::npos;
  if (!holds_tag) {
    for (const char byte : held_) Write(byte, out);
  }
  EndBody(stopped_by_itself, out);
}

bool HarmonyParser::IsTag(std::string_view text) {
  return std::ranges::count(harmony::kTags, text) > 0 || std::ranges::count(harmony::kReplyEnds, text) > 0;
}

void HarmonyParser::PushToHeader(char byte, ReplyEvents& out) {
  held_ += byte;
  if (held_.ends_with(harmony::kMessage)) return BeginBody(/*header_is_whole=*/true, out);
  if (held_.size() > kLongestCallHead || !harmony::MayBeginHeader(held_)) BeginBody(/*header_is_whole=*/false, out);
}

void HarmonyParser::BeginBody(bool header_is_whole, ReplyEvents& out) {
  const std::string text = std::exchange(held_, {});
  const harmony::Header header = harmony::ReadHeader(text, header_is_whole, *rules_);
  body_has_text_ = false;
  if (header.function.empty()) {
    place_ = header.is_analysis ? Place::kReasoning : Place::kContent;
  } else if (rules_->tool_format == ToolFormat::kNone) {
    place_ = Place::kContent;
  } else {
    place_ = Place::kCall;
    auto call = std::make_unique<HarmonyCall>(*rules_, header.function);
    call_ = call.get();
    calls_.OpenCall(std::move(call));
  }
  for (const char byte : header.rest) Push(byte, out);
}

void HarmonyParser::PushToBody(char byte, ReplyEvents& out) {
  if (held_.empty() && call_ != nullptr && call_->in_string()) return Write(byte, out);
  held_ += byte;
  while (!BeginsMessageBoundary(held_)) {
    Write(held_.front(), out);
    held_.erase(0, 1);
  }
  if (std::ranges::count(kMessageBoundaries, held_) == 0) return;
  held_.erase(0, held_.rfind('<'));  // what is left begins the header
  EndBody(/*stopped_by_itself=*/true, out);
}

// A blank line comes between two messages of one kind.
void HarmonyParser::Write(char byte, ReplyEvents& out) {
  if (place_ == Place::kCall) return calls_.PushToCall(byte, out);
  const bool is_reasoning = place_ == Place::kReasoning;
  const bool kind_had_text = std::exchange(is_reasoning ? has_reasoning_ : has_content_, true);
  std::string text = !std::exchange(body_has_text_, true) && kind_had_text ? "\n\n" : "";
  text += byte;
  is_reasoning ? Append(out, Reasoning{std::move(text)}) : Append(out, Content{std::move(text)});
}

void HarmonyParser::EndBody(bool stopped_by_itself, ReplyEvents& out) {
  if (std::exchange(call_, nullptr) != nullptr) calls_.CloseCall(stopped_by_itself, out);
  place_ = Place::kHeader;
}

}  // namespace sfi
