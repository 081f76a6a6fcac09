#include "server/text/gemma_chat.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/text/chat_messages.h"
#include "server/text/history_shapes.h"
#include "server/text/jinja/json.h"
#include "server/text/jinja/status.h"

namespace sfi {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Value;

bool ContinuesTurns(const jinja::Block& program, const Dict& variables) {
  static const Value sample = jinja::ParseJson(R"([{"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "sfi_first"}, {"role": "assistant", "content": "sfi_second"}])")
                                  .value();
  return RenderSample(program, variables, sample).value_or("").find("sfi_firstsfi_second") != std::string::npos;
}

// In the order of the calls, since the prompt shows no ids.
Value ResponsesTo(const std::vector<AnsweredCall>& calls) {
  List responses;
  for (const auto& [call, results] : calls) {
    for (const Value& result : results) {
      Dict response;
      response.Set("name", *FunctionOf(call).AsDict().Find("name"));
      response.Set("response", ContentOf(result));
      responses.push_back(Value::FromDict(std::move(response)));
    }
  }
  return Value::FromList(std::move(responses));
}

// Moves the words of `turn` into a message of their own, and with them the reasoning that came first. But the template
// keeps the reasoning of earlier turns only beside calls, so it stays if those are to be kept.
Value TakeWords(Value& turn, bool preserves_thinking) {
  Value words = EmptyMessage("assistant");
  for (const std::string_view key : {"content", "reasoning", "reasoning_content"}) {
    const Value* text = turn.AsDict().Find(key);
    if (text == nullptr || (preserves_thinking && key != "content")) continue;
    words = WithField(words, key, *text);
    turn = WithField(turn, key, Value::String(""));
  }
  return words;
}

}  // namespace

absl::StatusOr<Value> GemmaMessages(const Value& messages, const jinja::Block& program, const Dict& variables) {
  return jinja::CatchErrors([&] {
    const Value* preserves = variables.Find("preserve_thinking");
    const List& given = messages.AsList();
    std::optional<bool> continues_turns;
    List turns;
    for (size_t at = 0; at < given.size(); ++at) {
      Value turn = given[at];
      if (RoleOf(turn) == "developer") turn = WithRole(turn, "system");
      if (RoleOf(turn) == "tool") turn = WithRole(turn, "user");
      if (HasCalls(turn) && at + 1 < given.size() && RoleOf(given[at + 1]) == "tool") {
        turn = WithField(turn, "tool_responses", ResponsesTo(TakeAnsweredCalls(given, at)));
        if (ContentOf(turn).Truthy()) {
          if (!continues_turns) continues_turns = ContinuesTurns(program, variables);
          if (*continues_turns) turns.push_back(TakeWords(turn, preserves != nullptr && preserves->Truthy()));
          turn = WithField(turn, "content", Value::String(""));
        }
      }
      turns.push_back(std::move(turn));
    }
    return Value::FromList(std::move(turns));
  });
}

}  // namespace sfi
