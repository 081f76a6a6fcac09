#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "server/parse/argument_stream.h"
#include "server/parse/call_format.h"
#include "server/parse/call_reader.h"
#include "server/parse/code_quotes.h"
#include "server/parse/reply.h"
#include "server/parse/trailing_calls.h"

namespace sfi {

// A call this short is checked before any of it is sent. A longer one must not keep its client waiting.
inline constexpr size_t kMaxSilentCallBytes = 256;

// Takes tool calls out of content. A call's text is kept until it is complete, since a malformed one comes back as
// content. The whitespace before a call, and after the last, is dropped.
class ToolCallParser {
 public:
  explicit ToolCallParser(std::shared_ptr<const ReplyRules> rules);

  void Push(char byte, ReplyEvents& out);
  void Finish(bool stopped_by_itself, ReplyEvents& out);
  // Gives a call that was found elsewhere.
  void Add(ToolCall call, ReplyEvents& out);

  // These take the place of Push and Finish where the caller knows the bounds of each call. `call` must stay open until
  // CloseCall.
  void OpenCall(std::unique_ptr<CallReader> call) { call_ = std::move(call); }
  void PushToCall(char byte, ReplyEvents& out) { Read(byte, out); }
  void CloseCall(bool stopped_by_itself, ReplyEvents& out);

  bool IsTag(std::string_view text) const;

 private:
  void BeginCall(std::string_view opening);
  TrailingCalls::Openings Openings() const;
  void Read(char byte, ReplyEvents& out);
  void SeekTag(char byte, ReplyEvents& out);
  void SeekObject(char byte, ReplyEvents& out);
  void StreamArguments(ReplyEvents& out);
  void EndCall(ReplyEvents& out);
  void GiveUpCall(const CallReader& call, ReplyEvents& out);
  void Release(ReplyEvents& out);

  std::shared_ptr<const ReplyRules> rules_;  // readers refer to it, also after a move
  const CallFormat* format_;
  TrailingCalls trailing_;  // sees each byte first
  CodeQuotes quotes_;
  bool expects_object_;               // in a format without tags, until the reply has had something other than calls
  std::string gap_;                   // held separators, which come before `held_` or `call_`
  std::string held_;                  // part of an opening tag
  std::unique_ptr<CallReader> call_;  // the open call
  std::optional<ArgumentStream> stream_;  // of a long call
  bool after_call_ = false;
  int32_t calls_ = 0;
};

}  // namespace sfi
