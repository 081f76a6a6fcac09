#pragma once

#include <string>
#include <vector>

#include "server/cli/option.h"

namespace sfi {

// Flags of a usual vLLM launch line that set nothing here. A value that would change the model's output or the use of
// the machine is refused. The rest are accepted, and those that ask for something are added to `without_effect`.
Options VllmOptions(std::vector<std::string>& without_effect);

}  // namespace sfi
