#include "server/text/harmony_chat.h"

#include <string>
#include <utility>

#include "server/text/chat_messages.h"
#include "server/text/history_shapes.h"
#include "server/text/jinja/format.h"
#include "server/text/jinja/status.h"

namespace sfi {
namespace {

using jinja::Dict;
using jinja::Fail;
using jinja::List;
using jinja::Value;

// The template writes the words beside a call as analysis, and refuses a turn that has both them and thinking.
void SetThinking(Dict& turn) {
  const Value* given = turn.Find(turn.Find("thinking") != nullptr ? "thinking" : "reasoning");
  if (given == nullptr) return;
  if (!given->is_string()) Fail("a message's thinking must be a string");
  if (turn.Find("tool_calls") == nullptr) return turn.Set("thinking", Value(*given));
  turn.Set("thinking", Paragraphs(*given, *turn.Find("content")));
  turn.Set("content", Value::String(""));
}

// Replaces the member `key` with what `change` makes of it, if both `object` and that member are objects.
template <typename Change>
Value WithChanged(const Value& object, std::string_view key, Change change) {
  const Value* member = object.is_dict() ? object.AsDict().Find(key) : nullptr;
  if (member == nullptr || !member->is_dict()) return object;
  return WithField(object, key, change(*member));
}

// The template adds the default of an `enum` or a `oneOf` to a string, which fails for any other type.
Value WithPrintableDefaults(const Value& properties) {
  Dict mended = properties.AsDict();
  for (const auto& [name, schema] : properties.AsDict().entries()) {
    if (!schema.is_dict()) continue;
    Dict keywords = schema.AsDict();
    const Value* fallback = keywords.Find("default");
    const bool is_choice = keywords.Find("enum") != nullptr || keywords.Find("oneOf") != nullptr;
    if (!is_choice || fallback == nullptr || fallback->is_string()) continue;
    keywords.Set("default", Value::String(jinja::ToJson(*fallback, {})));
    mended.Set(name, Value::FromDict(std::move(keywords)));
  }
  return Value::FromDict(std::move(mended));
}

Value HarmonyFunction(const Value& function) {
  Dict fields = function.AsDict();
  if (fields.Find("description") == nullptr) fields.Set("description", Value::String(""));
  return WithChanged(Value::FromDict(std::move(fields)), "parameters", [](const Value& parameters) {
    return WithChanged(parameters, "properties", WithPrintableDefaults);
  });
}

std::string_view NearestEffort(std::string_view effort) {
  if (effort == "none" || effort == "minimal" || effort == "low") return "low";
  if (effort == "high" || effort == "xhigh" || effort == "max") return "high";
  if (effort != "medium") Fail("reasoning_effort must be none, minimal, low, medium, high, xhigh or max");
  return "medium";
}

}  // namespace

absl::StatusOr<Value> HarmonyMessages(const Value& messages) {
  return jinja::CatchErrors([&] {
    List turns;
    const Value serial = WithOneCallPerTurn(messages).value_or(messages);
    for (const Value& message : serial.AsList()) {
      Dict turn = message.AsDict();
      const std::string& role = RoleOf(message);
      if (role == "assistant") {
        SetThinking(turn);
      } else if (role != "system" && role != "developer" && role != "user" && role != "tool") {
        Fail("in the harmony format, a message's role must be system, developer, user, assistant or tool");
      }
      turns.push_back(Value::FromDict(std::move(turn)));
    }
    return Value::FromList(std::move(turns));
  });
}

absl::StatusOr<std::string_view> SetHarmonyVariables(Dict& variables) {
  return jinja::CatchErrors([&]() -> std::string_view {
    if (const Value* tools = variables.Find("tools"); tools->is_list()) {
      List mended;
      for (const Value& tool : tools->AsList()) mended.push_back(WithChanged(tool, "function", HarmonyFunction));
      variables.Set("tools", Value::FromList(std::move(mended)));
    }
    if (const Value* builtin = variables.Find("builtin_tools"); builtin != nullptr && builtin->Truthy()) {
      Fail("builtin_tools is not supported: offer a browser or Python as a function in tools");
    }
    const Value* given = variables.Find("reasoning_effort");
    const std::string effort = given == nullptr || given->is_none() ? "medium"
                               : given->is_string()                 ? given->AsString()
                                                                    : "";
    variables.Set("reasoning_effort", Value::String(NearestEffort(effort)));
    const Value* enabled = variables.Find("enable_thinking");
    const bool thinks = enabled != nullptr ? enabled->Truthy() : effort != "none";
    return thinks ? "" : "<|channel|>analysis<|message|><|end|><|start|>assistant";
  });
}

}  // namespace sfi
