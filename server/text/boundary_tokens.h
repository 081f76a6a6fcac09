#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "server/text/tokenizer.h"

namespace sfi {

// Whether the text holds a newline or ends, apart from spaces and closing quotes, in `;` or a sentence terminal.
bool IsBoundaryText(std::string_view bytes);

// The ids, ascending, of the tokens that can trigger a slow step.
std::vector<int32_t> BoundaryTokens(const Tokenizer& tokenizer);

}  // namespace sfi
