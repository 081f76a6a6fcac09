#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace sfi {

// Which of `keys`, counted from 1, an Authorization value of "Bearer KEY" holds. The time taken does not depend on how
// much of a key was right. With no keys, every value gives 0.
std::optional<int32_t> FindApiKey(std::span<const std::string> keys, std::string_view authorization);

}  // namespace sfi
