#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace sfi {

std::string FormatBytes(int64_t bytes);

// Shows one file's download on stderr: a bar on a terminal, and a log line every few seconds elsewhere.
class DownloadProgress {
 public:
  DownloadProgress(std::string name, int64_t done, int64_t total);
  DownloadProgress(const DownloadProgress&) = delete;
  DownloadProgress& operator=(const DownloadProgress&) = delete;
  ~DownloadProgress();

  void Update(int64_t done);

 private:
  using Clock = std::chrono::steady_clock;

  std::string Figures(int64_t done) const;
  void DrawBar(int64_t done) const;

  std::string name_;
  int64_t first_;
  int64_t total_;
  bool terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

}  // namespace sfi
