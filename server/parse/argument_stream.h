#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/parse/call_reader.h"
#include "server/parse/gemma_notation.h"
#include "server/parse/json_repair.h"

namespace sfi {

// Gives the JSON of a call's arguments while the model is still writing them, all but the closing brace.
class ArgumentStream {
 public:
  // nullopt unless the call begins as the templates write it, with its name.
  static std::optional<ArgumentStream> Open(const CallReader& call, const ReplyRules& rules);

  const std::string& name() const { return name_; }
  // The JSON that has become certain. Valid until the next Advance.
  std::string_view Advance(const CallReader& call, const ReplyRules& rules);
  // What is left to send of the finished call, whose arguments get the spelling that was sent. nullopt if it
  // contradicts what was sent, as a repeated key can.
  std::optional<std::string> Rest(ToolCall& call) const;

  // What has not been sent of a call that is malformed or cut off.
  struct Unsent {
    std::string arguments;  // never completes them
    std::string text;       // from where the call stopped making sense
  };
  Unsent Abandon(const CallReader& call) const;

 private:
  ArgumentStream(CallReader::Head head, bool is_xml)
      : name_(std::move(head.name)), is_xml_(is_xml), read_(head.json_begin), sent_until_(head.json_begin) {
    if (head.is_gemma_notation) gemma_.emplace();
  }

  void CopyJson(std::string_view call);
  void CopyXml(const std::vector<XmlParameter>& parameters, const ReplyRules& rules);

  std::string name_;
  bool is_xml_;
  std::string sent_;
  // Within JSON.
  size_t read_;        // bytes of the call's text
  size_t sent_until_;  // those that `sent_` stands for
  JsonRepairer json_;
  std::optional<GemmaTranslator> gemma_;  // if set, it feeds `json_`
  // Within XML.
  size_t next_parameter_ = 0;
  std::set<std::string> sent_keys_;
  bool key_is_sent_ = false;  // that of the next parameter
  bool may_be_text_ = true;
  size_t sent_value_bytes_ = 0;  // above zero once the value is being sent as a string
};

}  // namespace sfi
