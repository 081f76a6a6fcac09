#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"

namespace sfi {

inline bool IsSpace(char byte) { return absl::ascii_isspace(static_cast<unsigned char>(byte)); }

inline std::string_view Trimmed(std::string_view text) {
  while (!text.empty() && IsSpace(text.front())) text.remove_prefix(1);
  while (!text.empty() && IsSpace(text.back())) text.remove_suffix(1);
  return text;
}

// Whether `held`, which is a proper prefix of `tag`, goes on with `byte`. No tag has its first byte twice, so a match
// that fails can only begin again at the byte that failed it.
inline bool Continues(std::string_view tag, const std::string& held, char byte) { return tag[held.size()] == byte; }

// Matches the front of a text that the model may still be writing. A match that fails takes nothing.
class Cursor {
 public:
  explicit Cursor(std::string_view text) : rest_(text) {}

  // A space in `pattern` stands for any amount of whitespace, or none.
  bool Take(std::string_view pattern) {
    size_t at = 0;
    for (const char expected : pattern) {
      if (expected == ' ') {
        while (at < rest_.size() && IsSpace(rest_[at])) ++at;
        continue;
      }
      ran_out_ |= at == rest_.size();
      if (at == rest_.size() || rest_[at] != expected) return false;
      ++at;
    }
    rest_.remove_prefix(at);
    return true;
  }

  // The same, but it takes nothing.
  bool StartsWith(std::string_view pattern) {
    const std::string_view before = rest_;
    const bool matches = Take(pattern);
    rest_ = before;
    return matches;
  }

  // Takes the letters, digits and marks of which tools' names are usually made.
  std::string TakeWord() {
    const auto* end = std::ranges::find_if_not(rest_, [](char byte) {
      return absl::ascii_isalnum(byte) || std::string_view("_-.:/").find(byte) != std::string_view::npos;
    });
    ran_out_ |= end == rest_.end();
    std::string word(rest_.begin(), end);
    rest_.remove_prefix(word.size());
    return word;
  }

  // Takes a name and the `end` after it, which is the '>' of a tag or a closing quote. Empty if there is no such name.
  std::string TakeName(char end) {
    const size_t size = rest_.find_first_of(end == '>' ? "<>\n" : "\"\\\n");
    ran_out_ |= size == std::string_view::npos;
    if (size == std::string_view::npos || rest_[size] != end) return "";
    std::string_view name = rest_.substr(0, size);
    rest_.remove_prefix(size + 1);
    if (end == '>') name = Trimmed(name);
    if (name.size() > 2 && name.front() == '"' && name.back() == '"') name = name.substr(1, name.size() - 2);
    return std::string(name);
  }

  std::string_view rest() const { return rest_; }
  // Whether some match has failed only because the text ended, so that more text could change the outcome.
  bool ran_out() const { return ran_out_; }

 private:
  std::string_view rest_;
  bool ran_out_ = false;
};

}  // namespace sfi
