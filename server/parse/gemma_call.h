#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "server/parse/call_reader.h"
#include "server/parse/gemma_notation.h"
#include "server/parse/json_repair.h"

namespace sfi {

inline constexpr std::string_view kGemmaCallOpen = "<|tool_call>";
inline constexpr std::string_view kGemmaCallClose = "<tool_call|>";
inline constexpr std::array kGemmaTags = {kGemmaCallOpen, kGemmaCallClose, kGemmaQuote};

// Reads one of Gemma 4's calls, from after its <|tool_call>: `call:`, a name, and an object in Gemma's notation. Within
// a string, the tags of calls are text.
class GemmaCall final : public CallReader {
 public:
  GemmaCall(const ReplyRules& rules, std::string_view opening, bool /*is_enforced*/)
      : CallReader(rules, opening), head_begin_(opening.size()) {}

  std::optional<Head> ReadHead() const override { return head_; }
  bool IsComplete() const override { return json_.done(); }

 private:
  CallState Read(char byte) override;
  CallState ReadEnd(bool stopped_by_itself) override;
  std::optional<ToolCall> ReadCall() const override;

  CallState ReadName();
  CallState ReadArguments(std::string_view bytes);
  CallState Close();

  size_t head_begin_;
  std::optional<Head> head_;
  std::string tag_;  // what may be the start of a call's tag
  GemmaTranslator translator_;
  JsonRepairer json_;
  bool has_slip_ = false;
};

}  // namespace sfi
