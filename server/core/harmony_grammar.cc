#include "server/core/harmony_grammar.h"

#include <string>
#include <utility>

#include "server/core/grammar_formats.h"
#include "server/parse/harmony_header.h"

namespace sfi {
namespace {

using formats::Either;
using formats::Format;
using formats::InTurn;
using formats::Json;
using formats::Optional;
using formats::Tag;
using formats::Text;

// It cannot hold a header, which would begin a message that the grammar does not govern.
Json FreeBody() {
  return Format("any_text", "excludes", Json::array({harmony::kStart, harmony::kChannel, harmony::kEnd}));
}

// A message that another follows, up to that one's role.
Json EarlierMessage(const std::string& channel, std::optional<int32_t> budget, std::optional<int32_t> end_token) {
  Json message = Tag("<|channel|>" + channel + "<|message|>", FreeBody(), std::string(harmony::kEnd));
  if (budget) message["content"]["max_tokens"] = *budget;
  // At the budget the model must get the very token that it was trained to end with, and not its letters.
  if (budget && end_token) message["end"] = Format("token", "token", *end_token);
  return InTurn(std::move(message), Text("<|start|>assistant"));
}

Json FinalMessage(Json body) {
  return InTurn(Format("regex", "pattern", R"(<\|channel\|>final( ?<\|constrain\|>(json|JSON))?<\|message\|>)"),
                std::move(body));
}

Json AnythingButReasoning() {
  return InTurn(Format("regex", "pattern", R"(<\|channel\|>(final|commentary)| to=)"),
                Format("any_text", "excludes", Json::array({"<|channel|>analysis"})));
}

Json AnswerOrCall(bool needs_call, Json answer, Json call) {
  if (call.is_null()) return answer.is_null() ? AnythingButReasoning() : FinalMessage(std::move(answer));
  if (needs_call) return call;
  // A preamble is content, so it would break a constraint on the answer.
  if (!answer.is_null()) return Either(std::move(call), FinalMessage(std::move(answer)));
  return InTurn(Optional(EarlierMessage("commentary", std::nullopt, std::nullopt)),
                Either(std::move(call), FinalMessage(FreeBody())));
}

}  // namespace

Json HarmonyFormat(const ChatPrompt& chat, HarmonyStart start, Json answer, Json call,
                   std::optional<int32_t> end_token) {
  const bool needs_call = !call.is_null() && chat.tool_choice != ToolChoice::kAuto;
  if (start == HarmonyStart::kInHeader) {
    return InTurn(Optional(EarlierMessage("analysis", chat.thinking_token_budget, end_token)),
                  AnswerOrCall(needs_call, std::move(answer), std::move(call)));
  }
  if (needs_call) return InTurn(Text("<|end|><|start|>assistant"), std::move(call));
  return answer.is_null() ? FreeBody() : answer;
}

}  // namespace sfi
