#pragma once

#include <optional>

#include "server/core/request.h"
#include "server/openai/fields.h"

namespace sfi::openai {

// Takes OpenAI's `response_format`, and vLLM's `structured_outputs` and its older `guided_` fields. At most one may
// ask for something.
std::optional<Constraint> ReadConstraint(Fields& fields);

}  // namespace sfi::openai
