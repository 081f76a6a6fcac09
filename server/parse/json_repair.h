#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace sfi {

// Reads one value as models write it, a byte at a time, and writes it as JSON. It repairs only slips that have a single
// meaning: raw control characters in strings, \', trailing commas, and Python's quotes, True, False and None. All else
// keeps its spelling, numbers included.
class JsonRepairer {
 public:
  // Reads a whole text.
  static JsonRepairer Of(std::string_view text);

  void Push(char byte);
  // For a caller that translates another notation, and finds a fault in it.
  void Break() { broken_ = true; }

  // Only ever grows. Whitespace around the value is left out.
  const std::string& json() const { return json_; }
  // The same with the brackets closed, for a text that was cut off. A key without its value is dropped.
  std::string Closed() const;

  bool done() const { return expected_ == Expected::kEnd && !broken_; }
  bool broken() const { return broken_; }  // no further text can make it a value
  bool repaired() const { return repaired_; }
  bool in_string() const { return quote_ != 0; }
  bool expects_key() const { return expected_ == Expected::kKey; }
  size_t depth() const { return closers_.size(); }

 private:
  enum class Expected { kValue, kKey, kColon, kComma, kEnd };

  void PushInString(char byte);
  void PushInEscape(char byte);
  void PushBetweenTokens(char byte);
  void EndWord();
  void Write(std::string_view token);
  void EndValue();

  std::string json_;
  std::string closers_;  // of the open arrays and objects, the innermost last
  Expected expected_ = Expected::kValue;
  char quote_ = 0;            // of the open string
  std::string token_;         // an unfinished escape, number or literal
  std::string gap_;           // a comma and whitespace, held because the comma may be a trailing one
  size_t closable_size_ = 0;  // how much of `json_` needs only `closers_` to be valid
  bool broken_ = false;
  bool repaired_ = false;
};

}  // namespace sfi
