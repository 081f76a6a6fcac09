#include "server/text/history_shapes.h"

#include <algorithm>
#include <map>
#include <utility>

#include "server/text/chat_messages.h"
#include "server/text/jinja/evaluator.h"
#include "server/text/jinja/json.h"

namespace sfi {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Value;

bool Instructs(const Value& message) { return RoleOf(message) == "system" || RoleOf(message) == "developer"; }

bool HasSeveralCalls(const Value& message) {
  return HasCalls(message) && message.AsDict().Find("tool_calls")->AsList().size() > 1;
}

const std::string* IdOf(const Value& object, const char* key) {
  const Value* id = object.AsDict().Find(key);
  return id != nullptr && id->is_string() ? &id->AsString() : nullptr;
}

void AppendParagraph(const Value& paragraph, TracedText& text) {
  if (text.size() > 0 && paragraph.Truthy()) text.Append("\n\n", Origin::kTemplate);
  text.Append(paragraph.AsTraced());
}

}  // namespace

std::optional<Value> WithOneCallPerTurn(const Value& messages) {
  const List& given = messages.AsList();
  if (std::ranges::none_of(given, HasSeveralCalls)) return std::nullopt;
  List turns;
  for (size_t at = 0; at < given.size(); ++at) {
    if (!HasSeveralCalls(given[at])) {
      turns.push_back(given[at]);
      continue;
    }
    Value turn = given[at];
    for (const auto& [call, results] : TakeAnsweredCalls(given, at)) {
      turns.push_back(WithField(turn, "tool_calls", Value::FromList({call})));
      turns.insert(turns.end(), results.begin(), results.end());
      turn = EmptyMessage("assistant");
    }
  }
  return Value::FromList(std::move(turns));
}

std::optional<Value> WithoutWordsBesideCalls(const Value& messages) {
  const auto has_both = [](const Value& message) { return HasCalls(message) && ContentOf(message).Truthy(); };
  if (std::ranges::none_of(messages.AsList(), has_both)) return std::nullopt;
  List bare = messages.AsList();
  for (Value& message : bare) {
    if (has_both(message)) message = WithField(message, "content", Value::String(""));
  }
  return Value::FromList(std::move(bare));
}

std::optional<Value> WithOneSystemMessage(const Value& messages, bool joins_results) {
  const List& given = messages.AsList();
  if (std::none_of(given.begin() + 1, given.end(), Instructs)) return std::nullopt;
  List turns;
  for (size_t next = 0; next < given.size();) {
    Value turn = given[next];
    if (next > 0 && Instructs(turn)) turn = WithRole(turn, "user");
    const bool is_users = RoleOf(turn) == "user";
    const bool takes_instructions = is_users || Instructs(turn) || (joins_results && RoleOf(turn) == "tool");
    const auto joins = [&](size_t at) {
      return Instructs(given[at]) ? takes_instructions
                                  : is_users && RoleOf(given[at]) == "user" && Instructs(given[at - 1]);
    };
    TracedText text = ContentOf(turn).AsTraced();
    for (++next; next < given.size() && joins(next); ++next) AppendParagraph(ContentOf(given[next]), text);
    turns.push_back(WithField(turn, "content", Value::String(std::move(text))));
  }
  return Value::FromList(std::move(turns));
}

bool ShowsLaterSystemMessage(const jinja::Block& program, const Dict& variables) {
  static const Value sample = jinja::ParseJson(R"([{"role": "system", "content": "a"},
    {"role": "user", "content": "sfi_first"}, {"role": "system", "content": "sfi_second"}])")
                                  .value();
  const std::optional<std::string> prompt = RenderSample(program, variables, sample);
  return prompt && prompt->find("sfi_second", prompt->find("sfi_first")) != std::string::npos;
}

std::optional<std::string> RenderSample(const jinja::Block& program, Dict variables, const Value& sample) {
  variables.Set("messages", sample);
  const absl::StatusOr<TracedText> prompt = jinja::Render(program, variables);
  return prompt.ok() ? std::optional(prompt->text()) : std::nullopt;
}

Value Paragraphs(const Value& first, const Value& second) {
  TracedText text = first.AsTraced();
  AppendParagraph(second, text);
  return Value::String(std::move(text));
}

std::vector<AnsweredCall> TakeAnsweredCalls(const List& messages, size_t& at) {
  std::vector<AnsweredCall> calls;
  std::map<std::string, size_t> places;
  for (const Value& call : messages[at].AsDict().Find("tool_calls")->AsList()) {
    if (const std::string* id = IdOf(call, "id")) places.emplace(*id, calls.size());
    calls.push_back({.call = call});
  }
  for (size_t i = 0; at + 1 < messages.size() && RoleOf(messages[at + 1]) == "tool"; ++i) {
    const Value& result = messages[++at];
    const std::string* id = IdOf(result, "tool_call_id");
    const auto place = id != nullptr ? places.find(*id) : places.end();
    calls[place != places.end() ? place->second : std::min(i, calls.size() - 1)].results.push_back(result);
  }
  return calls;
}

}  // namespace sfi
