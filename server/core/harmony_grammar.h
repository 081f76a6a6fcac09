#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "server/core/request.h"
#include "server/parse/reply.h"

namespace sfi {

// The format of a whole harmony reply: free reasoning, and then `answer` in the final channel or one `call`, as the
// chat's tool_choice allows. Either is null if it is not enforced. `end_token` is <|end|>.
nlohmann::ordered_json HarmonyFormat(const ChatPrompt& chat, HarmonyStart start, nlohmann::ordered_json answer,
                                     nlohmann::ordered_json call, std::optional<int32_t> end_token);

}  // namespace sfi
