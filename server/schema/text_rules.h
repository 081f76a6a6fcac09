#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "server/parse/call_format.h"
#include "server/schema/automaton.h"
#include "server/schema/budget.h"
#include "server/schema/rules.h"

namespace sfi::schema {

// How characters are written, and what follows the last of them.
enum class Quoting {
  kJson,      // with escapes, and then a quote
  kRawValue,  // as they are, and then the value's closing tag
  kRawKey,    // as they are, and then what ends a key
  kNone,      // as they are
};

// Turns automata into rules. xgrammar makes a pass over the vocabulary for each place in a grammar at which most tokens
// could begin, so the rules are shaped to have few such places, and their number is bounded.
class TextRules {
 public:
  TextRules(Rules& rules, Budget& budget, const ParameterSpelling& spelling)
      : rules_(rules), budget_(budget), spelling_(spelling) {}

  struct Result {
    std::string rule;
    bool is_exact = true;  // if not, the lengths or the automaton were too costly, and are left out
  };
  // The texts of `dfa` that have so many characters, with their ending.
  Result Text(const Dfa& dfa, Counts lengths, Quoting quoting);

 private:
  // Any text of these characters and lengths.
  struct Run {
    CharSet chars;
    Counts lengths;
    auto operator<=>(const Run&) const = default;
  };

  static std::vector<std::optional<Run>> RunsOf(const Dfa& dfa);
  std::optional<std::string> TryText(const Dfa& dfa, Counts lengths, Quoting quoting);
  std::string WriteStates(const Dfa& dfa, const std::vector<Run>& leaves, Quoting quoting);
  std::string SharedStep(const CharSet& chars, const std::string& next, Quoting quoting);
  std::string RunRule(const Run& run, Quoting quoting);
  std::string NewRunRule(const Run& run, Quoting quoting);
  std::string Ending(Quoting quoting) const;
  std::string UncountedRest();
  std::string CountedCharacter(const CharSet& chars, int64_t room, Quoting quoting);
  std::string Step(const CharSet& chars, const std::string& next, Quoting quoting);
  std::string Escapes(const CharSet& chars);

  Rules& rules_;
  Budget& budget_;
  ParameterSpelling spelling_;
  std::optional<Dfa> uncounted_;
  int64_t cost_ = 0;  // of the masks of all rules so far
  std::map<std::tuple<Dfa, Counts, Quoting>, Result> texts_;
  std::map<std::tuple<Run, Quoting>, std::string> runs_;
  std::map<std::tuple<CharSet, std::string>, std::string> shared_steps_;
};

}  // namespace sfi::schema
