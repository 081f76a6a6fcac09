#include "server/hub/download_progress.h"

#include <spdlog/spdlog.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "absl/strings/str_format.h"

namespace sfi {

std::string FormatBytes(int64_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (value >= 1e9) return absl::StrFormat("%.2f GB", value / 1e9);
  if (value >= 1e6) return absl::StrFormat("%.1f MB", value / 1e6);
  if (value >= 1e3) return absl::StrFormat("%.1f kB", value / 1e3);
  return absl::StrFormat("%d B", bytes);
}

DownloadProgress::DownloadProgress(std::string name, int64_t done, int64_t total)
    : name_(std::move(name)), first_(done), total_(total), terminal_(isatty(STDERR_FILENO) != 0) {
  if (done > 0) {
    spdlog::info("Resuming {} at {} of {}", name_, FormatBytes(done), FormatBytes(total));
  } else {
    spdlog::info("Downloading {} ({})", name_, FormatBytes(total));
  }
  if (terminal_) DrawBar(done);
}

DownloadProgress::~DownloadProgress() {
  if (terminal_) absl::FPrintF(stderr, "\r\x1b[K");
}

void DownloadProgress::Update(int64_t done) {
  using std::chrono_literals::operator""ms;
  const Clock::time_point now = Clock::now();
  if (now - shown_ < (terminal_ ? 100ms : 5000ms)) return;
  shown_ = now;
  if (terminal_) {
    DrawBar(done);
  } else {
    spdlog::info("{}: {}", name_, Figures(done));
  }
}

std::string DownloadProgress::Figures(int64_t done) const {
  std::string text = absl::StrFormat("%d%% of %s", 100 * done / std::max<int64_t>(total_, 1), FormatBytes(total_));
  const double rate = static_cast<double>(done - first_) / std::chrono::duration<double>(Clock::now() - start_).count();
  if (done > first_) {
    absl::StrAppendFormat(&text, ", %s/s, %.0f s left", FormatBytes(static_cast<int64_t>(rate)),
                          static_cast<double>(total_ - done) / rate);
  }
  return text;
}

void DownloadProgress::DrawBar(int64_t done) const {
  constexpr int64_t kWidth = 30;
  std::string bar(kWidth * done / std::max<int64_t>(total_, 1), '#');
  bar.resize(kWidth, '-');
  const std::string line = absl::StrFormat("[%s] %s", bar, Figures(done));
  // A line that wraps cannot be drawn over.
  winsize window{};
  const size_t columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col : 80;
  absl::FPrintF(stderr, "\r%s\x1b[K", line.substr(0, columns - 1));
}

}  // namespace sfi
