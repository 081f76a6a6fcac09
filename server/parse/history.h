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

// Gives each call a turn of its own, followed by its result, for templates that refuse parallel calls. nullopt if no
// turn has several.
std::optional<nlohmann::ordered_json> WithOneCallPerTurn(const nlohmann::ordered_json& messages);

// For templates that allow one system message, and only first. The leading ones are joined, and a later one becomes
// part of the user's turn or of the tool's result. nullopt if there is no other.
std::optional<nlohmann::ordered_json> WithOneSystemMessage(const nlohmann::ordered_json& messages);

// Replaces arguments and tools' results that came as JSON values with their text in `body`, the request that `messages`
// was parsed from, so that their numbers keep their digits.
void RestoreArgumentsText(std::string_view body, nlohmann::ordered_json& messages);

}  // namespace sfi
