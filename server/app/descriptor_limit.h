#pragma once

#include <sys/resource.h>

namespace sfi {

// Each connection takes a descriptor, and the usual soft limit is only 1,024.
inline void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace sfi
