#pragma once

#include "absl/status/statusor.h"
#include "server/parse/reply.h"
#include "server/text/jinja/syntax.h"
#include "server/text/jinja/value.h"

namespace sfi {

// Some templates ignore `tool_calls`, so the model would see a tool's result without the call that it made. For such a
// template, this returns the normalized `messages` with each call written after its message's content, as a model of
// `format` writes it. Otherwise it returns them unchanged. `variables` are those that `program` will be rendered with.
absl::StatusOr<jinja::Value> WithPastCallsShown(const jinja::Value& messages, ToolFormat format,
                                                const jinja::Block& program, const jinja::Dict& variables);

}  // namespace sfi
