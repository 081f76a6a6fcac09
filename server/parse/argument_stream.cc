#include "server/parse/argument_stream.h"

#include <utility>

#include "server/parse/call_syntax.h"
#include "server/parse/json_text.h"

namespace sfi {
namespace {

constexpr size_t kLongestLiteral = 32;  // a value that may be null or a boolean is text once it is longer

}  // namespace

std::optional<ArgumentStream> ArgumentStream::Open(const CallReader& call, const ReplyRules& rules) {
  std::optional<CallReader::Head> head = call.ReadHead();
  if (!head || !MayBeCalled(head->name, rules)) return std::nullopt;
  return ArgumentStream(*std::move(head), /*is_xml=*/call.parameters() != nullptr);
}

std::string_view ArgumentStream::Advance(const CallReader& call, const ReplyRules& rules) {
  const size_t before = sent_.size();
  is_xml_ ? CopyXml(*call.parameters(), rules) : CopyJson(call.text());
  return std::string_view{sent_}.substr(before);
}

std::optional<std::string> ArgumentStream::Rest(ToolCall& call) const {
  if (call.name != name_) return std::nullopt;
  if (!is_xml_ && json_.done()) {
    std::string compact = CompactJson(json_.json());
    compact.pop_back();
    if (call.arguments.starts_with(compact)) call.arguments.replace(0, compact.size(), sent_);
  }
  return call.arguments.starts_with(sent_) ? std::optional(call.arguments.substr(sent_.size())) : std::nullopt;
}

ArgumentStream::Unsent ArgumentStream::Abandon(const CallReader& call) const {
  if (!is_xml_) {
    const std::string rest = call.text().substr(sent_until_);
    return json_.done() || json_.broken() ? Unsent{.text = rest} : Unsent{.arguments = rest};
  }
  Unsent unsent;
  if (key_is_sent_ && sent_value_bytes_ == 0) {
    const std::string& value = (*call.parameters())[next_parameter_].value;
    if (!value.empty()) AppendEscaped(value, unsent.arguments += '"');
  }
  return unsent;
}

void ArgumentStream::CopyJson(std::string_view call) {
  while (read_ < call.size() && !json_.done() && !json_.broken()) {
    const char byte = call[read_++];
    gemma_ ? gemma_->Push(byte, json_) : json_.Push(byte);
    const size_t certain = json_.json().size() - (json_.done() ? 1 : 0);
    if (json_.json().size() > sent_.size()) sent_until_ = read_;
    sent_.append(json_.json(), sent_.size(), certain - sent_.size());
  }
}

void ArgumentStream::CopyXml(const std::vector<XmlParameter>& parameters, const ReplyRules& rules) {
  for (; next_parameter_ < parameters.size(); ++next_parameter_) {
    const auto& [key, value, is_whole] = parameters[next_parameter_];
    if (!key_is_sent_) {
      if (!sent_keys_.insert(key).second) continue;  // CallOfParameters decides what a repeated key means
      sent_.append(sent_.empty() ? "{" : ",").append(JsonString(key)).append(":");
      key_is_sent_ = may_be_text_ = true;
    }
    if (sent_value_bytes_ == 0 && may_be_text_ && value.size() >= kLongestLiteral) {
      may_be_text_ = IsTextWhenLong(name_, key, rules);
      if (may_be_text_) sent_ += '"';
    }
    if (may_be_text_ && value.size() >= kLongestLiteral) {
      AppendEscaped(std::string_view{value}.substr(std::exchange(sent_value_bytes_, value.size())), sent_);
    }
    if (!is_whole) return;
    sent_ += std::exchange(sent_value_bytes_, 0) > 0 ? "\"" : XmlValueJson(name_, key, value, rules);
    key_is_sent_ = false;
  }
}

}  // namespace sfi
