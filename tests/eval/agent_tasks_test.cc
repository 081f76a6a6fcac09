#include "tools/eval/agent_tasks.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "tools/eval/codebase.h"
#include "tools/eval/matching.h"

namespace sfi::eval {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr const char* kLedger = R"py(class Ledger:
    async def settle(self, entries):  # the target
        """Adds the entries up.

Not indented, and not the end.
def not_a_function():
        """
        total = opening_balance()  # it's "cached"
        label = "#1, or \"first\" # still text"

# Neither is this the end.
        for entry in entries:
            total += entry.amount
        self.lock.release()
        return round(total, 2)

    # This belongs to the next one.
    def brief(self):
        self.lock.release()
)py";

size_t CountOf(const std::string& text, const std::string& part) {
  return Texts(absl::StrSplit(text, absl::ByString(part))).size() - 1;
}

const Codebase& Own() {
  static const Codebase code = Codebase::Index(OwnCode()).value();
  return code;
}

Recipe RecipeOf(uint64_t seed, int32_t units, const Codebase& code = Own(), int32_t tokens = 600) {
  return {seed, units, tokens, [](const std::string& text) { return text.size() / 4; }, &code};
}

TEST(Codebase, AFunctionsOwnLinesAreCodeThatStandsNowhereElse) {
  const Codebase code = Codebase::Index({{"empty.py", "\n"}, {"ledger.py", kLedger}}).value();
  ASSERT_EQ(code.functions.size(), 1);
  const Codebase::Function& settle = code.functions[0];
  EXPECT_EQ(settle.name, "settle");
  EXPECT_EQ(code.files[settle.file].lines[settle.end - 1], "        return round(total, 2)");
  EXPECT_THAT(settle.own_lines,
              ElementsAre("total = opening_balance()", R"(label = "#1, or \"first\" # still text")",
                          "for entry in entries:", "total += entry.amount", "return round(total, 2)"));
}

TEST(Codebase, ANameThatIsDefinedTwiceIsNotAskedAbout) {
  const auto code = Codebase::Index({{"ledger.py", kLedger}, {"other.py", "def settle(\n):\n    pass"}});
  EXPECT_THAT(std::string(code.status().message()), HasSubstr("no function to ask about"));
}

TEST(Codebase, TheChecksumFollowsTheCode) {
  const auto checksum = [](const std::string& text) { return Codebase::Index({{"a.py", text}}).value().checksum; };
  EXPECT_EQ(checksum(kLedger), checksum(kLedger + std::string("\n")));
  EXPECT_NE(checksum(kLedger), checksum(absl::StrReplaceAll(kLedger, {{"2)", "3)"}})));
}

TEST(AgentTasks, TheReplyIsNotBegunAndEachAnswerStandsOnceAwayFromTheEnds) {
  for (const Task& task : Tasks()) {
    if (!task.is_default) continue;
    for (uint64_t seed = 0; seed < 10; ++seed) {
      const Script script = task.write(RecipeOf(seed, task.reads_code ? 2000 : 100));
      SCOPED_TRACE(script.target);
      EXPECT_EQ(script.turns.size() % 2, 1);
      ASSERT_GE(script.answers.size(), 3);
      const std::string prompt = absl::StrJoin(script.turns, "\n");
      const std::string request = prompt.substr(std::max(prompt.rfind("```\n\n") + 1, prompt.rfind("\nNow roll") + 1));
      size_t once = 0;
      for (const std::string& answer : script.answers) {
        EXPECT_FALSE(absl::StrContains(request, answer)) << answer;
        if (CountOf(prompt, answer) != 1) continue;  // a short line can be part of a longer one
        ++once;
        EXPECT_NEAR(static_cast<double>(prompt.find(answer)) / prompt.size(), 0.47, 0.43) << answer;
      }
      EXPECT_GE(2 * once, script.answers.size());
    }
  }
}

TEST(AgentTasks, TheProjectsCodeHasManyFunctionsThatFitAReview) {
  std::set<std::vector<std::string>> functions;
  for (uint64_t seed = 0; seed < 40; ++seed) functions.insert(CodeReview(RecipeOf(seed, kFewestUnits)).answers);
  EXPECT_GE(functions.size(), 20);
}

TEST(AgentTasks, ALongDocumentRepeatsOtherCodeButNeverTheTarget) {
  const Codebase code = Codebase::Index({{"ledger.py", kLedger}, {"other.py", "import os"}}).value();
  const std::string prompt = CodeEdit(RecipeOf(1, 100, code, /*tokens=*/2)).turns.front();
  EXPECT_EQ(CountOf(prompt, "\n    async def settle"), 1);
  EXPECT_GT(CountOf(prompt, "File: other.py\n```python\nimport os\n```"), 10);
}

TEST(AgentTasks, CodeThatIsOnlyTheTargetIsShownAlone) {
  std::string text = "def alone():";
  for (const char letter : std::string("abcde")) text += std::string("\n    call_number_") + letter + "()";
  const Codebase code = Codebase::Index({{"alone.py", text}}).value();
  EXPECT_THAT(CodeEdit(RecipeOf(1, 100, code)).turns.front(), HasSubstr("```python\n" + text + "\n```\n\nEdit"));
}

TEST(AgentTasks, TheAnswersAreInTheRecordOfTheServiceThatIsAskedFor) {
  const Script script = ToolArguments(RecipeOf(1, 300));
  const std::string service = script.target.substr(0, script.target.find(','));
  EXPECT_THAT(script.turns.back(), HasSubstr(" " + service + "."));
  const Texts parts = absl::StrSplit(absl::StrJoin(script.turns, "\n"), absl::ByString("\"" + service + "\""));
  ASSERT_EQ(parts.size(), 2);
  for (const std::string& answer : script.answers) {
    EXPECT_THAT(parts[1].substr(0, parts[1].find('\n')), HasSubstr("\"" + answer + "\""));
  }
}

// The document's paragraphs, and then the request.
Texts ParagraphsOf(const Script& script) { return absl::StrSplit(script.turns.front(), absl::ByString("\n\n")); }

TEST(LookupTasks, EachAnswerIsInOneEntryAwayFromTheEnds) {
  for (const auto write : {JsonFields, ChineseLookup, Paraphrase}) {
    const Script script = write(RecipeOf(1, 1000));
    ASSERT_EQ(script.turns.size() % 2, 1);
    EXPECT_EQ(std::set(script.answers.begin(), script.answers.end()).size(), 8);
    const std::string& prompt = script.turns.front();
    for (const std::string& answer : script.answers) {
      Texts lines = absl::StrSplit(prompt, '\n');
      std::erase_if(lines, [&](const std::string& line) { return !HoldsAnswer(line, answer, Matching::kLine); });
      ASSERT_EQ(lines.size(), 1) << answer;
      EXPECT_NEAR(static_cast<double>(prompt.find(lines[0])) / prompt.size(), 0.45, 0.37) << answer;
    }
  }
}

TEST(LookupTasks, TheCatalogueIsJsonAndTheObjectThatIsAskedForHasEveryAnswer) {
  const Script script = JsonFields(RecipeOf(2, 200));
  const Texts parts = absl::StrSplit(script.turns.front(), absl::ByString("```"));
  nlohmann::json reply;
  for (const nlohmann::json& record : nlohmann::json::parse(parts.at(1).substr(std::string("json").size()))) {
    if (absl::StrContains(parts.at(2), record["product"].dump())) reply[record["product"]] = record["sku"];
  }
  EXPECT_EQ(reply.size(), script.answers.size());
  for (const std::string& answer : script.answers) EXPECT_TRUE(HoldsAnswer(reply.dump(2), answer, Matching::kLine));
}

// Cut to four letters, so that two forms of one word count as the same.
std::set<std::string> ContentWords(const std::string& text) {
  static const std::set<std::string> function_words = {"the", "in", "is"};
  std::set<std::string> words;
  for (const auto word : absl::StrSplit(absl::AsciiStrToLower(text), absl::ByAnyChar(" \n.,:?'-"), absl::SkipEmpty())) {
    if (!function_words.contains(std::string(word))) words.emplace(word.substr(0, 4));
  }
  return words;
}

TEST(LookupTasks, AParaphraseSharesNoContentWordWithItsTarget) {
  std::set<std::string> descriptions;
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const Script script = Paraphrase(RecipeOf(seed, 100));
    const Texts paragraphs = ParagraphsOf(script);
    const Texts request = absl::StrSplit(script.turns.back(), '\n');
    ASSERT_EQ(request.size(), script.answers.size() + 1);
    for (size_t i = 0; i < script.answers.size(); ++i) {
      const auto is_target = [&](const std::string& text) { return text.ends_with(" " + script.answers[i] + "."); };
      ASSERT_EQ(std::ranges::count_if(paragraphs, is_target), 1);
      const std::string& target = *std::ranges::find_if(paragraphs, is_target);
      const std::set<std::string> asked = ContentWords(script.turns.back());
      for (const std::string& word : ContentWords(target))
        EXPECT_FALSE(asked.contains(word)) << target << request[i + 1];
      EXPECT_FALSE(absl::StrContains(script.turns[1], script.answers[i]));
      descriptions.insert(request[i + 1]);
    }
  }
  EXPECT_EQ(descriptions.size(), Choices("described").size());
}

TEST(LookupTasks, AnAnswerOfThinkingIsWhatWasBoughtLessWhatWasSold) {
  const Script script = Thinking(RecipeOf(1, 300));
  ASSERT_EQ(script.answers.size(), 5);
  for (const std::string& answer : script.answers) {
    const std::string name = answer.substr(0, answer.rfind(' '));
    EXPECT_THAT(ParagraphsOf(script).back(), HasSubstr(name));
    const Texts sides = absl::StrSplit(script.turns.front(), absl::ByString("Stock of the " + name + ": "));
    ASSERT_EQ(sides.size(), 2);
    const Texts words = absl::StrSplit(sides[1], ' ');  // N were bought and M were sold
    EXPECT_EQ(answer, name + " " + std::to_string(std::stoi(words[0]) - std::stoi(words[4])));
  }
}

TEST(Matching, ALineHoldsTheKeyAndThenItsValue) {
  for (const char* same : {"- **Amber Heron**: 345 left", "x\namber heron: 1345, or rather 473 - 128 = 345."}) {
    EXPECT_TRUE(HoldsAnswer(same, "amber heron 345", Matching::kLine)) << same;
  }
  for (const char* other : {"amber heron: 3450", "amber heron: 12\nrusty kettle: 345", "345: amber heron", ""}) {
    EXPECT_FALSE(HoldsAnswer(other, "amber heron 345", Matching::kLine)) << other;
  }
  EXPECT_TRUE(HoldsAnswer("张伟明：青松路 482 号", "张伟明 青松路 482", Matching::kLine));
  EXPECT_TRUE(HoldsAnswer("张伟明住在青松路482号", "张伟明 青松路 482", Matching::kLine));
  EXPECT_FALSE(HoldsAnswer("张伟明：长江路482号", "张伟明 青松路 482", Matching::kLine));
}

TEST(Matching, OnlyWhatFollowsTheReasoningIsJudged) {
  EXPECT_EQ(AfterReasoning("<think>maybe 1</think>2"), "2");
  EXPECT_EQ(AfterReasoning("<think>maybe 1"), "");
  EXPECT_EQ(AfterReasoning("2"), "2");
}

TEST(Matching, WordsIgnoreLayoutButNotContent) {
  const std::string line = R"(size = read_all(path, "rb"))";
  for (const char* same : {"```python\n\tsize = read_all(path, \"rb\")\n```", "1. **`size=read_all(path,'rb')`**: fine",
                           "size = read\\_all(\n    path, \"rb\"\n)"}) {
    EXPECT_TRUE(HoldsAnswer(same, line, Matching::kWords)) << same;
  }
  for (const char* other : {R"(max_size = read_all(path, "rb"))", R"(size = read_all(path, "r"))",
                            R"(size = read all(path, "rb"))", R"(size == read_all(path, "rb"))", ""}) {
    EXPECT_FALSE(HoldsAnswer(other, line, Matching::kWords)) << other;
  }
  EXPECT_FALSE(HoldsAnswer("dep-1234567", "dep-123456", Matching::kWords));
  EXPECT_TRUE(HoldsAnswer("dep-1234567", "dep-123456", Matching::kExact));
  EXPECT_FALSE(HoldsAnswer("a  b", "a b", Matching::kExact));
}

}  // namespace
}  // namespace sfi::eval
