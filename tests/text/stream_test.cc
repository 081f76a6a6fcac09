// UTF-8, stop strings and boundary text: the parts that need no vocabulary.
#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "server/text/boundary_tokens.h"
#include "server/text/stop_strings.h"
#include "server/text/utf8.h"
#include "tests/text/plain_stop_strings.h"

namespace sfi {
namespace {

TEST(Utf8, AcceptsOnlyWellFormedText) {
  EXPECT_TRUE(IsValidUtf8(std::string_view("a\0é中😀\U0010FFFF", 15)));
  for (const char* bad : {"\x80", "\xC0\x80", "\xE4\xB8", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xFF"}) {
    EXPECT_FALSE(IsValidUtf8(bad));
  }
  EXPECT_EQ(ValidateUtf8("é\xFF", "prompt"), absl::InvalidArgumentError("prompt is not valid UTF-8 at byte 2"));
}

TEST(Utf8, ReplacesEachBrokenCharacterOnce) {
  EXPECT_EQ(ReplaceInvalidUtf8("\xF0\x9F\x98x\x80\x80\xED\xA0"), "\uFFFDx\uFFFD\uFFFD\uFFFD\uFFFD");
}

TEST(Utf8, HoldsOnlyWhatCanStillBeFinished) {
  EXPECT_EQ(UnfinishedUtf8Suffix("x\xF0\x9F\x98"), 3);
  EXPECT_EQ(UnfinishedUtf8Suffix("\xE4\xC3"), 1);
  for (const char* done : {"", "中", "\xE4x", "\xED\xA0", "\xFF", "\x80"}) EXPECT_EQ(UnfinishedUtf8Suffix(done), 0);
}

TEST(StopStrings, HoldsAPrefixUntilItIsRuledOut) {
  StopStringMatcher matcher({"STOP", ""});
  EXPECT_EQ(matcher.Push("a ST"), "a ");
  EXPECT_EQ(matcher.Push("O"), "");
  EXPECT_EQ(matcher.Push("RE S"), "STORE ");
  EXPECT_EQ(matcher.Finish(), "S");
  EXPECT_FALSE(matcher.stopped());
}

TEST(StopStrings, SendsNothingFromTheStopOn) {
  StopStringMatcher matcher({"END", "aab"});
  EXPECT_EQ(matcher.Push("aaa"), "a");
  EXPECT_EQ(matcher.Push("b END"), "");
  EXPECT_EQ(matcher.matched(), "aab");
  EXPECT_EQ(matcher.Push("more") + matcher.Finish(), "");
}

TEST(StopStrings, AnySplitGivesTheSameText) {
  std::mt19937 random(1);
  const auto word = [&](size_t least, size_t most) {
    const std::vector<std::string> letters = {"a", "b", "中", "丮"};  // the last two share their first bytes
    std::string text;
    for (size_t n = least + random() % (most - least + 1); n > 0; --n) text += letters[random() % letters.size()];
    return text;
  };
  for (int round = 0; round < 5000; ++round) {
    const std::vector<std::string> stops = {word(2, 3), word(3, 6), word(3, 6)};
    const bool include = round % 2 == 0;
    StopStringMatcher matcher(stops, include);
    std::string text;
    std::string sent;
    for (int i = 0; i < 8; ++i) {
      const std::string delta = word(0, 4);
      const std::string piece = matcher.Push(delta);
      ASSERT_TRUE(IsValidUtf8(piece));
      text += delta;
      sent += piece;
    }
    sent += matcher.Finish();
    ASSERT_EQ(std::pair(sent, std::string(matcher.matched())), CutAtStop(text, stops, include)) << text;
  }
}

TEST(BoundaryText, EndsASentenceOrHoldsANewline) {
  for (const char* text :
       {".", "x?", "!  ", ";", "。", "？", "！”", ".\" ", ".'", "。」", "।", "؟", "\n\tif", "\xE4\n"}) {
    EXPECT_TRUE(IsBoundaryText(text)) << text;
  }
  for (const char* text : {"", " ", "\"", ",", ":", "，", ".x", ".)", "。「", ".\xE4", "\x80\x82", "\r"}) {
    EXPECT_FALSE(IsBoundaryText(text)) << text;
  }
}

}  // namespace
}  // namespace sfi
