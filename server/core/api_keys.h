#pragma once

#include <span>
#include <string>
#include <string_view>

namespace sfi {

// Whether an Authorization value is "Bearer KEY" for one of `keys`. The time taken does not depend on how much of a key
// was right. With no keys, everything is authorized.
bool IsAuthorized(std::span<const std::string> keys, std::string_view authorization);

}  // namespace sfi
