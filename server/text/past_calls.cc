#include "server/text/past_calls.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "base/status_macros.h"
#include "server/parse/call_format.h"
#include "server/text/chat_messages.h"
#include "server/text/history_shapes.h"
#include "server/text/jinja/evaluator.h"
#include "server/text/jinja/json.h"
#include "server/text/jinja/parser.h"
#include "server/text/jinja/status.h"

namespace sfi {
namespace {

using jinja::Value;

// The called function's name stands nowhere else, so it is in the prompt only if the template writes the call.
constexpr std::string_view kSampleName = "sfi_sample_call";
constexpr std::string_view kSampleChat = R"([
  {"role": "user", "content": "Hello"},
  {"role": "assistant", "content": "", "tool_calls": [
    {"id": "call00001", "type": "function", "function": {"name": "sfi_sample_call", "arguments": {"a": "b"}}}]},
  {"role": "tool", "tool_call_id": "call00001", "content": "Done"}])";

// The new content of `message`. As a template, it spells values just as the models' own templates do.
const jinja::Block& WriterOf(ToolFormat format) {
  static const auto writers = [] {
    std::map<ToolFormat, jinja::Block> parsed;
    for (const CallFormat& one : CallFormats()) {
      parsed.emplace(one.id, jinja::Parse("{{ content }}" + std::string(one.past_calls)).value());
    }
    return parsed;
  }();
  return writers.at(format);
}

// A template that refuses the sample is left to deal with calls itself.
bool IgnoresCalls(const jinja::Block& program, const jinja::Dict& variables) {
  static const Value sample = jinja::ParseJson(kSampleChat).value();
  const std::optional<std::string> prompt = RenderSample(program, variables, sample);
  return prompt && prompt->find(kSampleName) == std::string::npos;
}

absl::StatusOr<Value> WithCallsInContent(const Value& message, ToolFormat format) {
  jinja::Dict variables;
  variables.Set("content", ContentOf(message));
  SFI_ASSIGN_OR_RETURN(const Value calls, jinja::CatchErrors([&] {
                         jinja::List functions;
                         for (const Value& call : message.AsDict().Find("tool_calls")->AsList()) {
                           functions.push_back(FunctionOf(call));
                         }
                         return Value::FromList(std::move(functions));
                       }));
  variables.Set("calls", calls);
  SFI_ASSIGN_OR_RETURN(TracedText content, jinja::Render(WriterOf(format), variables));
  return jinja::CatchErrors([&] {
    jinja::Dict fields;
    for (const auto& [key, value] : message.AsDict().entries()) {
      if (key.AsString() != "tool_calls") fields.Set(key, value);
    }
    fields.Set("content", Value::String(std::move(content)));
    return Value::FromDict(std::move(fields));
  });
}

}  // namespace

absl::StatusOr<Value> WithPastCallsShown(const Value& messages, ToolFormat format, const jinja::Block& program,
                                         const jinja::Dict& variables) {
  if (format == ToolFormat::kNone || std::ranges::none_of(messages.AsList(), HasCalls) ||
      !IgnoresCalls(program, variables)) {
    return messages;
  }
  jinja::List shown = messages.AsList();
  for (Value& message : shown) {
    if (!HasCalls(message)) continue;
    SFI_ASSIGN_OR_RETURN(message, WithCallsInContent(message, format));
  }
  return jinja::CatchErrors([&] { return Value::FromList(std::move(shown)); });
}

}  // namespace sfi
