#include "base/host_resources.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <thread>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

// The number that is word `index` of a file, counting from the word after `label` if there is one.
std::optional<int64_t> ReadNumber(const fs::path& path, const std::string& label = "", int index = 0) {
  std::ifstream file(path);
  std::string word;
  while (word != label && file >> word) {
  }
  for (int i = 0; i <= index; ++i) file >> word;
  int64_t number = 0;
  if (file && absl::SimpleAtoi(word, &number)) return number;
  return std::nullopt;
}

// The folders of this process's control group and all its ancestors, since any of them can hold the limit.
std::vector<fs::path> ControlGroups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    const bool unified = fields[1].empty();
    if (!unified && std::ranges::find(controllers, controller) == controllers.end()) continue;
    folders.push_back(root / "sys/fs/cgroup" / (unified ? "" : controller));
    for (const fs::path& part : fs::path(fields[2]).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

int64_t AvailableMemory(const fs::path& root) {
  const std::optional<int64_t> kibibytes = ReadNumber(root / "proc/meminfo", "MemAvailable:");
  int64_t available = kibibytes ? *kibibytes * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& group : ControlGroups(root, "memory")) {
    const auto cut = [&](const char* limit_file, const char* usage_file, const std::string& prefix) {
      const std::optional<int64_t> limit = ReadNumber(group / limit_file);
      if (!limit) return;
      const int64_t cached = ReadNumber(group / "memory.stat", prefix + "active_file").value_or(0) +
                             ReadNumber(group / "memory.stat", prefix + "inactive_file").value_or(0);
      const int64_t used = std::max<int64_t>(ReadNumber(group / usage_file).value_or(0) - cached, 0);
      available = std::min(available, *limit - used);
    };
    cut("memory.max", "memory.current", "");
    cut("memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  }
  return std::max<int64_t>(available, 0);
}

int64_t TotalMemory(const fs::path& root) {
  const std::optional<int64_t> kibibytes = ReadNumber(root / "proc/meminfo", "MemTotal:");
  int64_t total = kibibytes ? *kibibytes * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& group : ControlGroups(root, "memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      total = std::min(total, ReadNumber(group / file).value_or(total));
    }
  }
  return total;
}

}  // namespace

int32_t UsableCores(const fs::path& root) {
  cpu_set_t allowed;
  int64_t cores = std::thread::hardware_concurrency();
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  for (const fs::path& group : ControlGroups(root, "cpu")) {
    const int64_t quota = ReadNumber(group / "cpu.max").value_or(ReadNumber(group / "cpu.cfs_quota_us").value_or(0));
    const int64_t period =
        ReadNumber(group / "cpu.max", "", 1).value_or(ReadNumber(group / "cpu.cfs_period_us").value_or(0));
    // Rounded down, since one thread too many has all of them throttled.
    if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
  }
  return static_cast<int32_t>(std::max<int64_t>(cores, 1));
}

HostMemory ReadHostMemory(const fs::path& root) { return {TotalMemory(root), AvailableMemory(root)}; }

std::string ProcessorName(const fs::path& root) {
  std::ifstream file(root / "proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("model name")) return std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
  }
  return "CPU";
}

}  // namespace sfi
