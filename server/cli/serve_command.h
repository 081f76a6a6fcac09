#pragma once

#include "server/cli/command.h"

namespace sfi {

Command ServeCommand();

}  // namespace sfi
