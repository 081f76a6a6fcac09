#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sfi {

// Cuts one stream of text at the first stop string to be completed (the longest, if several end together). The result
// does not depend on how the stream is split. Given whole UTF-8 characters, it returns whole characters.
class StopStringMatcher {
 public:
  // Empty stop strings never match. With `include_stop_string`, the text ends after the stop string, not before it.
  explicit StopStringMatcher(std::vector<std::string> stop_strings, bool include_stop_string = false);

  // The text that can be sent now: what might begin a stop string is held. Returns nothing once stopped.
  std::string Push(std::string_view delta);

  // Ends the stream, and releases the held text.
  std::string Finish();

  bool stopped() const { return matched_.has_value(); }

  // The stop string that ended the stream; empty unless stopped().
  std::string_view matched() const { return matched_ ? std::string_view{patterns_[*matched_].text} : ""; }

 private:
  // A Knuth-Morris-Pratt automaton.
  struct Pattern {
    std::string text;
    std::vector<size_t> border;  // [i]: the longest proper prefix of text[0..i] that also ends it
    size_t progress = 0;         // bytes of `text` that the stream ends with

    void Advance(char byte);
  };

  std::vector<Pattern> patterns_;  // longest first
  bool include_stop_string_;
  std::string held_;
  std::optional<size_t> matched_;
};

}  // namespace sfi
