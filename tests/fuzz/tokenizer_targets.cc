#include <unicode/normalizer2.h>
#include <unicode/uniset.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "server/text/detokenizer.h"
#include "server/text/stop_strings.h"
#include "server/text/tokenizer.h"
#include "tests/fuzz/targets.h"
#include "tests/text/plain_stop_strings.h"

namespace sfi::fuzz {
namespace {

using Ids = std::vector<int32_t>;

icu::UnicodeString Wide(std::string_view bytes) {
  return icu::UnicodeString::fromUTF8({bytes.data(), static_cast<int32_t>(bytes.size())});
}

std::string Narrow(const icu::UnicodeString& wide) {
  std::string text;
  return wide.toUTF8String(text);
}

std::string Nfc(std::string_view text) {
  UErrorCode error = U_ZERO_ERROR;
  static const icu::UnicodeSet known(u"[:age=9.0:]", error);
  const icu::FilteredNormalizer2 nfc(*icu::Normalizer2::getNFCInstance(error), known);
  icu::UnicodeString normalized;
  return Narrow(nfc.normalize(Wide(text), normalized, error));
}

// In the byte-level vocabulary a byte's id is the byte, and merge i makes the id 256 + i. They overlap, so that their
// order matters, and some end inside a character.
constexpr auto kMerges = std::to_array<std::pair<int32_t, int32_t>>({{'a', 'b'},
                                                                     {'a', 'a'},
                                                                     {'b', 'a'},
                                                                     {257, 257},
                                                                     {256, 'a'},
                                                                     {'b', 256},
                                                                     {' ', 'a'},
                                                                     {' ', ' '},
                                                                     {0xE4, 0xB8},
                                                                     {264, 0xAD},
                                                                     {0xAD, 0xE4},
                                                                     {0x9F, 0x98}});
constexpr int32_t kSpecial = 256 + kMerges.size();

Tokenizer ByteLevel(const char* normalizer, const char* pre_tokenizer) {
  std::vector<std::string> spellings;
  int unprintable = 0;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
    spellings.push_back(absl::StrFormat("\\u%04x", printable ? byte : 256 + unprintable++));
  }
  std::vector<std::string> merges;
  for (const auto& [left, right] : kMerges) {
    merges.push_back(absl::StrFormat(R"(["%s", "%s"])", spellings[left], spellings[right]));
    spellings.push_back(spellings[left] + spellings[right]);
  }
  for (size_t id = 0; id < spellings.size(); ++id) spellings[id] = absl::StrFormat(R"("%s": %d)", spellings[id], id);
  return Tokenizer::FromJson(absl::StrFormat(R"({"normalizer": %s, "pre_tokenizer": %s,
      "decoder": {"type": "ByteLevel"}, "model": {"vocab": {%s}, "merges": [%s]},
      "added_tokens": [{"id": %d, "content": "<s>", "special": true}]})",
                                             normalizer, pre_tokenizer, absl::StrJoin(spellings, ","),
                                             absl::StrJoin(merges, ","), kSpecial))
      .value();
}

const Tokenizer& Unsplit() {
  static const Tokenizer tokenizer =
      ByteLevel("null", R"({"type": "ByteLevel", "add_prefix_space": false, "use_regex": false})");
  return tokenizer;
}

Tokenizer SentencePiece() {
  std::string vocabulary = R"("▁": 256, "a": 257, "中": 258, "▁a": 259, "aa": 260, "▁▁": 261)";
  for (int byte = 0; byte < 256; ++byte) absl::StrAppendFormat(&vocabulary, R"(, "<0x%02X>": %d)", byte, byte);
  return Tokenizer::FromJson(absl::StrFormat(R"({
      "model": {"byte_fallback": true, "vocab": {%s}, "merges": ["a a", "▁ a", "▁ ▁"]},
      "normalizer": {"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
      "decoder": {"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0}]}})",
                                             vocabulary))
      .value();
}

// One pass for each merge, which gives BPE's result because none makes a pair of an earlier rank.
Ids PlainBpe(std::string_view bytes) {
  Ids ids;
  while (!bytes.empty()) {
    const bool special = bytes.starts_with("<s>");
    ids.push_back(special ? kSpecial : static_cast<uint8_t>(bytes.front()));
    bytes.remove_prefix(special ? 3 : 1);
  }
  for (int32_t rank = 0; rank < std::ssize(kMerges); ++rank) {
    for (size_t i = 1; i < ids.size(); ++i) {
      if (std::pair(ids[i - 1], ids[i]) != kMerges[rank]) continue;
      ids[i - 1] = 256 + rank;
      ids.erase(ids.begin() + static_cast<ptrdiff_t>(i));
    }
  }
  return ids;
}

std::string RoundTrip(const Tokenizer& tokenizer, std::string_view text) {
  return tokenizer.Decode(tokenizer.Encode(text, false).value(), false);
}

}  // namespace

std::string Repaired(std::string_view bytes) { return Narrow(Wide(bytes)); }

bool TokenizerText(std::string_view input) {
  static const Tokenizer normalizing = ByteLevel(R"({"type": "NFC"})", R"({"type": "Sequence", "pretokenizers": [
      {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "add_prefix_space": false}]})");
  static const Tokenizer sentence_piece = SentencePiece();
  const std::string text = Repaired(input);
  const absl::StatusOr<Ids> ids = Unsplit().Encode(input, false);
  Require(ids.ok() == (text == input), "UTF-8, and only that, is encoded");
  if (!ids.ok()) RequireClearRefusal(ids.status());
  Require(Unsplit().Encode(text, false).value() == PlainBpe(text), "merges go by rank, then from the left");

  const std::vector<std::string> between_specials = absl::StrSplit(text, "<s>");
  const auto append_nfc = [](std::string* out, const std::string& part) { *out += Nfc(part); };
  Require(RoundTrip(normalizing, text) == absl::StrJoin(between_specials, "<s>", append_nfc),
          "byte-level ids decode to the normalized text");
  Require(RoundTrip(sentence_piece, text) == absl::StrReplaceAll(text, {{"▁", " "}}),
          "SentencePiece ids decode to the text");
  return ids.ok();
}

bool TokenizerJson(std::string_view input) {
  const absl::StatusOr<Tokenizer> tokenizer = Tokenizer::FromJson(input);
  if (!tokenizer.ok()) return RequireClearRefusal(tokenizer.status());
  for (const char* text : {"", "aab ba!  <s>12,3 <e> \n", "中e\u0301\u0316▁😀 é"}) {
    const absl::StatusOr<Ids> plain = tokenizer->Encode(text, false);
    if (!plain.ok()) return RequireClearRefusal(plain.status());
    const Ids ids = tokenizer->Encode(text, true).value();
    Require(std::ranges::all_of(ids, [&](int32_t id) { return id >= 0 && id < tokenizer->size(); }),
            "ids are in the vocabulary");
    Require(plain->empty() || std::search(ids.begin(), ids.end(), plain->begin(), plain->end()) != ids.end(),
            "special tokens are only added around the text");
    Require(IsText(tokenizer->Decode(ids, false)), "ids decode to UTF-8");
  }
  return true;
}

bool TextStream(std::string_view input) {
  const auto [first_line, bytes] = SplitFirstLine(input);
  const std::vector<std::string> stops = absl::StrSplit(Repaired(first_line), '|');
  const Ids ids = PlainBpe(bytes);
  for (const bool keep : {false, true}) {  // both special tokens and the stop string
    Detokenizer detokenizer(Unsplit(), /*skip_special_tokens=*/!keep);
    StopStringMatcher matcher(stops, /*include_stop_string=*/keep);
    std::string text;
    std::string sent;
    for (size_t i = 0; i <= ids.size(); ++i) {
      const std::string delta = i < ids.size() ? detokenizer.Push(ids[i]) : detokenizer.Finish();
      const std::string piece = matcher.Push(delta);
      Require(IsText(delta) && IsText(piece), "each piece is UTF-8");
      text += delta;
      sent += piece;
      const std::string_view held = std::string_view{text}.substr(sent.size());
      const auto may_be = [&](const std::string& stop) { return stop.starts_with(held); };
      Require(matcher.stopped() || std::ranges::any_of(stops, may_be), "only what may begin a stop string is held");
    }
    sent += matcher.Finish();
    Require(text == Repaired(absl::StrReplaceAll(std::string(bytes), {{"<s>", keep ? "<s>" : ""}})),
            "the pieces join to the bytes decoded at once");
    Require(std::pair(sent, std::string(matcher.matched())) == CutAtStop(text, stops, keep),
            "the text ends at the first stop string");
  }
  return true;
}

}  // namespace sfi::fuzz
