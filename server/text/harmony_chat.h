#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "server/text/jinja/value.h"

// gpt-oss's template drops or refuses parts of what OpenAI's API accepts. These functions bring a chat into its form.
namespace sfi {

// For normalized `messages`. Reasoning becomes `thinking`, and each call gets a turn of its own, since the template
// shows only a turn's first call and gives its name to every result.
absl::StatusOr<jinja::Value> HarmonyMessages(const jinja::Value& messages);

// Mends `tools`, and maps `reasoning_effort` to one of the model's three. Returns what must follow the generation
// prompt: the template cannot turn thinking off, so the reply is then begun with an empty analysis.
absl::StatusOr<std::string_view> SetHarmonyVariables(jinja::Dict& variables);

}  // namespace sfi
