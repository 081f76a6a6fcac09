#include "server/pool/log_relay.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"

namespace sfi {
namespace {

// A worker's own lines are "DATE TIME LEVEL MESSAGE". Others come from a library or a crash.
void RelayLine(const std::string& line, pid_t worker) {
  const std::vector<std::string> words = absl::StrSplit(line, absl::MaxSplits(' ', 3));
  const auto level = words.size() == 4 ? spdlog::level::from_str(words[2]) : spdlog::level::off;
  level != spdlog::level::off ? spdlog::log(level, "{}", words[3]) : spdlog::error("process {}: {}", worker, line);
}

}  // namespace

void RelayLog(int descriptor, pid_t worker) {
  std::string unlogged;
  std::array<char, 4096> bytes{};
  while (true) {
    const ssize_t size = read(descriptor, bytes.data(), bytes.size());
    if (size < 0 && errno == EINTR) continue;
    if (size <= 0) break;
    unlogged.append(bytes.data(), size);
    for (size_t end = unlogged.find('\n'); end != std::string::npos; end = unlogged.find('\n')) {
      RelayLine(unlogged.substr(0, end), worker);
      unlogged.erase(0, end + 1);
    }
  }
  if (!unlogged.empty()) RelayLine(unlogged, worker);
  close(descriptor);
}

}  // namespace sfi
