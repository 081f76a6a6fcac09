#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string_view>

// A client stores what it was sent, often in a form of its own or cut short, and repeats it in every later turn. To
// refuse such a message would end the conversation for good. `messages` is in OpenAI's form, and need not be valid.
namespace sfi {

// Gives each call's arguments as a JSON object, and moves thinking, calls and results out of the content's parts.
// nullopt if nothing needs to change.
std::optional<nlohmann::ordered_json> MendHistory(const nlohmann::ordered_json& messages);

// Replaces arguments and tools' results that came as JSON values with their text in `body`, the request that `messages`
// was parsed from, so that their numbers keep their digits.
void RestoreArgumentsText(std::string_view body, nlohmann::ordered_json& messages);

}  // namespace sfi
