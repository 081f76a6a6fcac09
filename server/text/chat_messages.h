#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/text/jinja/value.h"

// Brings what OpenAI's API accepts into the form that chat templates are written for. Errors name the field.
namespace sfi {

// See ChatTemplate::Render. Each string also gets its Origin.
absl::StatusOr<jinja::Value> NormalizeMessages(const jinja::Value& messages, bool keep_developer_role);

// Drops the null fields of each tool and of its function, but not of its schema. No tools become none.
absl::StatusOr<jinja::Value> NormalizeTools(const jinja::Value& tools);

// These are for a normalized message.
const std::string& RoleOf(const jinja::Value& message);
const jinja::Value& ContentOf(const jinja::Value& message);
bool HasCalls(const jinja::Value& message);
// The name and the arguments of one of its calls, which most clients put under `function`.
jinja::Value FunctionOf(const jinja::Value& call);

// These may throw jinja::Error.
jinja::Value EmptyMessage(std::string_view role);
jinja::Value WithRole(const jinja::Value& message, std::string_view role);
jinja::Value WithField(const jinja::Value& object, std::string_view key, jinja::Value value);

}  // namespace sfi
