#pragma once

#include "absl/status/statusor.h"
#include "server/text/jinja/syntax.h"
#include "server/text/jinja/value.h"

namespace sfi {

// Brings normalized `messages` into the form of Gemma 4's templates, in which calls, their results and the answer are
// one turn of the model.
// - Results become the `tool_responses` of the message that called, which every revision of the template knows. A
//   result that follows no call would be dropped, so it becomes the user's text.
// - The template writes the words beside calls after the results, and then ends the turn without beginning another. So
//   they go before the calls, or are left out if the template cannot continue a turn.
absl::StatusOr<jinja::Value> GemmaMessages(const jinja::Value& messages, const jinja::Block& program,
                                           const jinja::Dict& variables);

}  // namespace sfi
