#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "server/text/jinja/syntax.h"
#include "server/text/jinja/value.h"

// Other shapes for a chat that a template would refuse or show only in part. All take normalized messages, give nullopt
// if nothing would change, and may throw jinja::Error.
namespace sfi {

// Gives each call a turn of its own, followed by its result. Llama's template refuses the parallel calls that its
// models make.
std::optional<jinja::Value> WithOneCallPerTurn(const jinja::Value& messages);

// Empties the content of the messages that have calls. Mistral's older templates refuse a message with both, which
// their models do write.
std::optional<jinja::Value> WithoutWordsBesideCalls(const jinja::Value& messages);

// For templates that take one system message, and only first. The leading ones are joined, and a later one becomes part
// of the user's text. With `joins_results`, one that follows a tool's result becomes part of that, since some templates
// allow only the assistant there.
std::optional<jinja::Value> WithOneSystemMessage(const jinja::Value& messages, bool joins_results);

// Whether the template shows a later system message, and in its place.
bool ShowsLaterSystemMessage(const jinja::Block& program, const jinja::Dict& variables);

// What the template makes of the chat `sample`, to learn its ways from. nullopt if it refuses.
std::optional<std::string> RenderSample(const jinja::Block& program, jinja::Dict variables, const jinja::Value& sample);

// Two strings, with an empty line between them unless one is empty.
jinja::Value Paragraphs(const jinja::Value& first, const jinja::Value& second);

// A call of an assistant's message, and the results that answer it.
struct AnsweredCall {
  jinja::Value call;
  jinja::List results;
};
// For the message at `at`, which must have calls. Moves `at` to the last of the results that follow it. A result
// without a known id answers the call at its own position.
std::vector<AnsweredCall> TakeAnsweredCalls(const jinja::List& messages, size_t& at);

}  // namespace sfi
