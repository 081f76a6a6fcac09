#include "server/text/stop_strings.h"

#include <algorithm>
#include <utility>

namespace sfi {

void StopStringMatcher::Pattern::Advance(char byte) {
  while (progress > 0 && text[progress] != byte) progress = border[progress - 1];
  if (text[progress] == byte) ++progress;
}

StopStringMatcher::StopStringMatcher(std::vector<std::string> stop_strings, bool include_stop_string)
    : include_stop_string_(include_stop_string) {
  std::erase(stop_strings, "");
  std::ranges::sort(stop_strings, std::greater(), &std::string::size);
  for (std::string& text : stop_strings) {
    Pattern& pattern = patterns_.emplace_back(Pattern{.text = std::move(text), .border = {0}});
    for (size_t i = 1; i < pattern.text.size(); ++i) {
      pattern.Advance(pattern.text[i]);
      pattern.border.push_back(pattern.progress);
    }
    pattern.progress = 0;
  }
}

std::string StopStringMatcher::Push(std::string_view delta) {
  if (stopped()) return "";
  for (const char byte : delta) {
    held_ += byte;
    for (size_t i = 0; i < patterns_.size(); ++i) {
      Pattern& pattern = patterns_[i];
      pattern.Advance(byte);
      if (pattern.progress < pattern.text.size()) continue;
      matched_ = i;
      if (!include_stop_string_) held_.resize(held_.size() - pattern.text.size());
      return Finish();
    }
  }
  if (include_stop_string_) return std::exchange(held_, {});

  size_t keep = 0;
  for (const Pattern& pattern : patterns_) keep = std::max(keep, pattern.progress);
  std::string released = held_.substr(0, held_.size() - keep);
  held_.erase(0, released.size());
  return released;
}

std::string StopStringMatcher::Finish() {
  for (Pattern& pattern : patterns_) pattern.progress = 0;
  return std::exchange(held_, {});
}

}  // namespace sfi
