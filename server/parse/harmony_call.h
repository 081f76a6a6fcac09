#pragma once

#include <optional>
#include <string>
#include <utility>

#include "server/parse/call_reader.h"
#include "server/parse/json_repair.h"

namespace sfi {

// Reads the body of a harmony message whose header has named a function. The call stays open until its message ends.
class HarmonyCall final : public CallReader {
 public:
  HarmonyCall(const ReplyRules& rules, std::string name) : CallReader(rules, ""), name_(std::move(name)) {}

  std::optional<Head> ReadHead() const override;
  bool IsComplete() const override { return json_.done() && json_.json().starts_with('{'); }
  bool in_string() const { return json_.in_string() && !json_.broken(); }

 private:
  CallState Read(char byte) override;
  CallState ReadEnd(bool stopped_by_itself) override;
  std::optional<ToolCall> ReadCall() const override;

  std::string name_;
  JsonRepairer json_;
};

}  // namespace sfi
