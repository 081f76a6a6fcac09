#pragma once

#include <sys/types.h>

namespace sfi {

// Logs each line that a worker writes to the pipe `descriptor`, at the level that the line names. Returns when the
// worker has gone, and closes the pipe.
void RelayLog(int descriptor, pid_t worker);

}  // namespace sfi
