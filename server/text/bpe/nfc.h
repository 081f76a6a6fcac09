#pragma once

#include <string>
#include <string_view>

namespace sfi::bpe {

// Unicode's normalization form C of valid UTF-8 shorter than 2 GiB, in O(n log n).
std::string ToNfc(std::string_view text);

}  // namespace sfi::bpe
