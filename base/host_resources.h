#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

// What this process may use of the machine. In a container that is what its control groups allow, in either version.
// `root` is where /proc and /sys are found.
namespace sfi {

// The cores that it may run on, cut to its CPU quota. At least 1.
int32_t UsableCores(const std::filesystem::path& root = "/");

struct HostMemory {
  int64_t total_bytes = 0;      // that this process and the others of its control group could hold together
  int64_t available_bytes = 0;  // that it could still allocate, counting file caches as free
};
HostMemory ReadHostMemory(const std::filesystem::path& root = "/");

std::string ProcessorName(const std::filesystem::path& root = "/");

}  // namespace sfi
