#pragma once

#include <string>
#include <string_view>

#include "server/parse/json_repair.h"

// Gemma 4 writes values as JSON does, but that keys are bare, and a string stands between two kGemmaQuote and has no
// escapes.
namespace sfi {

inline constexpr std::string_view kGemmaQuote = "<|\"|>";
// The keys that read as themselves before any value. Others can be written as strings.
inline constexpr std::string_view kGemmaBareKeys = R"(^[^:,{}<"'\s]([^:,{}<\n]*[^:,{}<\s])?$)";

// Translates that notation into JSON, a byte at a time. Strings in JSON's or Python's quotes pass through.
class GemmaTranslator {
 public:
  // `json` must be the same in every call, and get no other bytes.
  void Push(char byte, JsonRepairer& json);

  // Whether some string had no quotes.
  bool repaired() const { return repaired_; }

 private:
  void PushInString(char byte, JsonRepairer& json);
  void PushBetweenStrings(char byte, JsonRepairer& json);
  bool MayBeginValue(const JsonRepairer& json) const;
  void BeginValue(JsonRepairer& json);
  void EndBareValue(JsonRepairer& json);

  bool in_string_ = false;  // that kGemmaQuote has opened
  std::string quote_;       // part of kGemmaQuote
  std::string bare_;        // a key and its colon, a value without quotes, or both
  bool repaired_ = false;
};

}  // namespace sfi
