#include "server/text/tokenizer.h"

#include <gtest/gtest.h>

#include <random>

#include "absl/strings/str_replace.h"
#include "server/text/boundary_tokens.h"
#include "server/text/detokenizer.h"
#include "server/text/utf8.h"
#include "tests/text/text_testing.h"

namespace sfi {
namespace {

using Ids = std::vector<int32_t>;

// "ä", "¸" and "Ń" spell the three bytes of 中, "Ġ" a space and "Ċ" a newline. No token has the id 12.
constexpr const char* kTinyJson = R"({
  "added_tokens": [{"id": 13, "content": "<s>", "special": true}, {"id": 14, "content": "<é>", "special": false}],
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
  "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [13]}},
                     "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
  "decoder": {"type": "ByteLevel"},
  "model": {"type": "BPE", "dropout": null, "ignore_merges": false, "merges": ["a b", "a a"],
            "vocab": {"a": 0, "b": 1, "ab": 2, "aa": 3, "ba": 4, "ä": 5, "¸": 6, "Ń": 7, "Ġ": 8, "Ċ": 9, ".": 10,
                      "7": 11}}})";

absl::StatusOr<Tokenizer> TinyWith(const char* from, const char* to) {
  return Tokenizer::FromJson(absl::StrReplaceAll(kTinyJson, {{from, to}}));
}

Tokenizer Tiny() { return Tokenizer::FromJson(kTinyJson).value(); }

TEST(SegmentCache, ChangesNoIdAndStaysWithinItsCapacity) {
  const Tokenizer tokenizer = Tiny();
  std::mt19937 random(1);
  std::vector<std::string> messages(40);
  for (std::string& message : messages) {
    for (size_t i = random() % 400; i > 0; --i) message += "ab .\n"[random() % 5];
  }
  constexpr size_t kCapacity = 20'000;
  SegmentCache cache(kCapacity);
  for (int turn = 0; turn < 300; ++turn) {
    std::string text;
    for (int i = 0; i < 4; ++i) text += messages[random() % messages.size()] + "<s>";
    ASSERT_EQ(tokenizer.Encode(text, true, nullptr, {&cache, "key"}).value(), tokenizer.Encode(text, true).value());
    ASSERT_LE(cache.bytes(), kCapacity);
  }
  EXPECT_GT(cache.bytes(), kCapacity / 2);
}

TEST(SegmentCache, ServesARepeatOnlyWithinItsScope) {
  SegmentCache cache(1 << 20);
  const std::string text = std::string(200, 'a') + "<s>";
  // Only a cache that was filled by another tokenizer shows its hits.
  const Tokenizer other = TinyWith(R"("a b", "a a")", R"("a b")").value();
  const Ids first = Tiny().Encode(text, false, nullptr, {&cache, "mine"}).value();
  EXPECT_EQ(other.Encode(text, false, nullptr, {&cache, "mine"}).value(), first);
  EXPECT_NE(other.Encode(text, false, nullptr, {&cache, "theirs"}).value(), first);
}

TEST(Tokenizer, MergesByRankThenFromTheLeft) {
  EXPECT_EQ(Tiny().Encode("aab aaa", false).value(), (Ids{0, 2, 8, 3, 0}));
  EXPECT_EQ(TinyWith(R"("a b", "a a")", R"(["a", "a"], ["a", "b"])")->Encode("aab", false).value(), (Ids{3, 1}));
}

TEST(Tokenizer, IgnoreMergesTakesWholeWords) {
  EXPECT_EQ(Tiny().Encode("ba", false).value(), (Ids{1, 0}));
  EXPECT_EQ(TinyWith(R"(merges": false)", R"(merges": true)")->Encode("ba", false).value(), Ids{4});
}

TEST(Tokenizer, AddsBosOnlyWhenAsked) {
  EXPECT_EQ(Tiny().Encode("a", true).value(), (Ids{13, 0}));
  EXPECT_EQ(Tiny().Encode("<s>a", false).value(), (Ids{13, 0}));
}

TEST(Tokenizer, RefusesInvalidUtf8) { EXPECT_TRUE(FailsWith(Tiny().Encode("a\xFF", false), "UTF-8 at byte 1")); }

// Each would take minutes if it were quadratic.
TEST(Tokenizer, EncodesAMegabyteRun) {
  constexpr size_t kSize = 1 << 20;
  EXPECT_EQ(Tiny().Encode(std::string(kSize, 'a'), false).value(), Ids(kSize / 2, 3));
  for (const char byte : {'\n', ' ', '7'}) EXPECT_EQ(Tiny().Encode(std::string(kSize, byte), false)->size(), kSize);
  std::string marks = "b";
  while (marks.size() < 4 * kSize) marks += "\u0301\u0316";
  EXPECT_EQ(Tiny().Encode(marks, false).value(), Ids{1});
}

TEST(Tokenizer, DescribesItsTokens) {
  const Tokenizer tokenizer = Tiny();
  EXPECT_EQ(tokenizer.size(), 15);
  EXPECT_EQ(tokenizer.TokenBytes(5), "\xE4");
  EXPECT_TRUE(tokenizer.IsSpecial(13));
  EXPECT_FALSE(tokenizer.IsSpecial(14));
  EXPECT_EQ(tokenizer.FindToken("<s>"), 13);
  EXPECT_EQ(tokenizer.FindToken("\n"), 9);
  EXPECT_EQ(tokenizer.FindToken("abab"), std::nullopt);
  EXPECT_EQ(BoundaryTokens(tokenizer), (Ids{9, 10}));
}

TEST(Tokenizer, DecodesSpecialAndPaddingIds) {
  const Ids ids = {13, 0, 12, 15, 151935, -1, 14};
  EXPECT_EQ(Tiny().Decode(ids, false), "<s>a<é>");
  EXPECT_EQ(Tiny().Decode(ids, true), "a<é>");
}

TEST(Tokenizer, NamesWhatItRefuses) {
  EXPECT_TRUE(FailsWith(TinyWith("BPE", "Unigram"), "model Unigram is not supported"));
  EXPECT_TRUE(FailsWith(TinyWith("NFC", "NFKC"), "normalizer NFKC"));
  EXPECT_TRUE(FailsWith(TinyWith(R"("ByteLevel", )", R"("Whitespace", )"), "pre-tokenizer Whitespace"));
  const char* by_byte = R"("Split", "behavior": "Isolated", "pattern": {"Regex": "\\C"}, )";
  EXPECT_TRUE(FailsWith(TinyWith(R"("ByteLevel", )", by_byte), R"(the pattern \C is not supported)"));
  EXPECT_TRUE(FailsWith(TinyWith(R"("ByteLevel"})", R"("WordPiece"})"), "decoder [WordPiece]"));
  EXPECT_TRUE(FailsWith(TinyWith("TemplateProcessing", "BertProcessing"), "post-processor BertProcessing"));
  EXPECT_TRUE(FailsWith(TinyWith("null", "0.1"), "dropout"));
  EXPECT_TRUE(FailsWith(TinyWith(R"("special": true)", R"("single_word": true)"), "single_word"));
  EXPECT_TRUE(FailsWith(TinyWith("a a", "b b"), "not in the vocabulary"));
  EXPECT_TRUE(FailsWith(TinyWith("[13]", "[99]"), "not in the vocabulary"));
  EXPECT_TRUE(FailsWith(TinyWith("11", "99999999999"), "out of range"));
  EXPECT_TRUE(FailsWith(TinyWith("vocab", "words"), "'vocab' not found"));
  EXPECT_TRUE(FailsWith(TinyWith("}}}", ""), "not a valid tokenizer file"));
}

TEST(Tokenizer, NamesABadFile) {
  const TemporaryFolder folder;
  EXPECT_TRUE(absl::IsNotFound(Tokenizer::Load(folder.path()).status()));
  folder.Write("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_TRUE(FailsWith(Tokenizer::Load(folder.path()), "tokenizer.json is a Git LFS pointer"));
  folder.Write("tokenizer.json", "[]");
  EXPECT_TRUE(FailsWith(Tokenizer::Load(folder.path()), "tokenizer.json: not a valid"));
}

TEST(Detokenizer, HoldsBytesUntilACharacterIsWhole) {
  const Tokenizer tokenizer = Tiny();
  Detokenizer stream(tokenizer, true);
  EXPECT_EQ(stream.Push(5), "");
  EXPECT_EQ(stream.Push(6), "");
  EXPECT_EQ(stream.Push(7), "中");
  EXPECT_EQ(stream.Push(5), "");
  EXPECT_EQ(stream.Finish(), "\uFFFD");
}

TEST(Detokenizer, KeepsALeadingSpaceOnlyAfterAPrompt) {
  const Tokenizer tokenizer = Tokenizer::FromJson(R"({
    "model": {"vocab": {"▁a": 0}, "merges": []},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]}})")
                                  .value();
  EXPECT_EQ(tokenizer.Decode(Ids{0, 0}, true), "a a");
  EXPECT_EQ(Detokenizer(tokenizer, true, /*continues_text=*/true).Push(0), " a");
  EXPECT_EQ(tokenizer.FindToken(" a"), 0);
}

// Such a text is one word. It would take minutes if that were quadratic.
TEST(Tokenizer, EncodesAMegabyteWithoutAPreTokenizer) {
  const Tokenizer tokenizer = Tokenizer::FromJson(R"({
    "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    "model": {"vocab": {"a": 0, "▁": 1, "aa": 2, "aa▁": 3, "<0x0A>": 4}, "merges": ["a a", "aa ▁"], "byte_fallback": true},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]}})")
                                  .value();
  constexpr size_t kSize = 1 << 20;
  EXPECT_EQ(tokenizer.Encode(std::string(kSize, 'a'), false).value(), Ids(kSize / 2, 2));
  EXPECT_EQ(tokenizer.Encode(std::string(kSize, '\n'), false).value(), Ids(kSize, 4));
  EXPECT_EQ(tokenizer.Encode(" aa a\naaa ", false).value(), (Ids{1, 3, 0, 4, 2, 0, 1}));
  EXPECT_EQ(tokenizer.FindToken("\n"), 4);
  EXPECT_EQ(tokenizer.FindToken("aa "), 3);
  EXPECT_EQ(tokenizer.FindToken("aa▁"), std::nullopt);
}

TEST(Detokenizer, AnyStreamJoinsToItsBytesDecodedAtOnce) {
  const Tokenizer tokenizer = Tiny();
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    Detokenizer stream(tokenizer, false);
    std::string bytes;
    std::string joined;
    for (int i = 0; i < round % 16; ++i) {
      const auto id = static_cast<int32_t>(random() % 2 == 0 ? 5 + random() % 3 : random() % 17);
      const std::string piece = stream.Push(id);
      ASSERT_TRUE(IsValidUtf8(piece));
      joined += piece;
      bytes += tokenizer.TokenBytes(id);
    }
    ASSERT_EQ(joined + stream.Finish(), ReplaceInvalidUtf8(bytes));
  }
}

}  // namespace
}  // namespace sfi
