#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace sfi {

// The text and the match that StopStringMatcher must give, by trying every prefix of the text, shortest first.
inline std::pair<std::string, std::string> CutAtStop(const std::string& text, const std::vector<std::string>& stops,
                                                     bool include) {
  for (size_t end = 1; end <= text.size(); ++end) {
    std::string longest;
    for (const std::string& stop : stops) {
      if (std::string_view{text}.substr(0, end).ends_with(stop) && stop.size() > longest.size()) longest = stop;
    }
    if (!longest.empty()) return {text.substr(0, include ? end : end - longest.size()), longest};
  }
  return {text, ""};
}

}  // namespace sfi
