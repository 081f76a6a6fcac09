#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/generation.h"
#include "server/core/reply_schemas.h"
#include "server/core/request.h"
#include "server/parse/reply.h"
#include "server/text/tokenizer.h"

namespace sfi {

inline constexpr size_t kMaxConstraintBytes = size_t{1} << 20U;

// For WorkerOptions::token_bytes. Special tokens are left out, but for the tags of reasoning and tool calls.
std::vector<std::string> GrammarVocabulary(const Tokenizer& tokenizer, int32_t vocab_size);

struct ReplyGrammar {
  GrammarSpec spec;
  std::shared_ptr<const ReplySchemas> schemas;  // null if no schema is enforced
};

// What a grammar must know of how the reply's tokens become text.
struct GrammarTokens {
  std::optional<int32_t> think_close;  // the token that ends the reasoning
  bool drops_first_space = false;      // as the Detokenizer does for a SentencePiece vocabulary
};

// One grammar for the whole reply, as it will be read by `rules`: its reasoning, then the request's constraint or its
// tool calls. Empty if the request asks for neither. The worker checks it further when it compiles it.
absl::StatusOr<ReplyGrammar> MakeGrammar(const GenerationRequest& request, const ReplyRules& rules,
                                         const GrammarTokens& tokens = {});

}  // namespace sfi
