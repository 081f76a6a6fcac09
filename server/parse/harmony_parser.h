#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "server/parse/harmony_call.h"
#include "server/parse/reply.h"
#include "server/parse/tool_call_parser.h"

namespace sfi {

// Splits a reply in the harmony format into its messages, a byte at a time. A message to a function is a call, one in
// the analysis channel is reasoning, and any other is content. Headers are dropped.
class HarmonyParser {
 public:
  explicit HarmonyParser(std::shared_ptr<const ReplyRules> rules);

  void Push(char byte, ReplyEvents& out);
  void Finish(bool stopped_by_itself, ReplyEvents& out);

  static bool IsTag(std::string_view text);

 private:
  enum class Place : uint8_t { kHeader, kReasoning, kContent, kCall };

  void PushToHeader(char byte, ReplyEvents& out);
  void BeginBody(bool header_is_whole, ReplyEvents& out);
  void PushToBody(char byte, ReplyEvents& out);
  void Write(char byte, ReplyEvents& out);
  void EndBody(bool stopped_by_itself, ReplyEvents& out);

  std::shared_ptr<const ReplyRules> rules_;
  ToolCallParser calls_;
  const HarmonyCall* call_ = nullptr;  // the open one, which `calls_` owns
  Place place_;
  std::string held_;  // the header, or in a body what may be its end
  bool body_has_text_ = false;
  bool has_reasoning_ = false;
  bool has_content_ = false;
};

}  // namespace sfi
