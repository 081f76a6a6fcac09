#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/generation.h"
#include "server/core/request.h"
#include "server/parse/reply.h"
#include "server/text/tokenizer.h"

namespace sfi {

// For WorkerOptions::token_bytes. Special tokens are left out, but for the tags of reasoning and tool calls.
std::vector<std::string> GrammarVocabulary(const Tokenizer& tokenizer, int32_t vocab_size);

// One grammar for the whole reply, as it will be read by `rules`: its reasoning, then the request's constraint or its
// tool calls. Empty if the request asks for neither. The worker checks it further when it compiles it.
absl::StatusOr<GrammarSpec> MakeGrammar(const GenerationRequest& request, const ReplyRules& rules);

}  // namespace sfi
