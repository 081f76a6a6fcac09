#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

// What this process may use of the machine. In a container that is what its control groups allow, in either version.
// `root` is where /proc and /sys are found.
namespace sfi {

// The cores that it may run on, cut to its CPU quota. At least 1.
int32_t UsableCores(const std::filesystem::path& root = "/");

// The bytes that it could still allocate, counting file caches as free.
int64_t AvailableMemory(const std::filesystem::path& root = "/");

// The bytes that it and the other processes of its control group could hold together.
int64_t TotalMemory(const std::filesystem::path& root = "/");

std::string ProcessorName(const std::filesystem::path& root = "/");

}  // namespace sfi
