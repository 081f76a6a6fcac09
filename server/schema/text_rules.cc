#include "server/schema/text_rules.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "server/schema/regex.h"

namespace sfi::schema {
namespace {

using absl::StrCat;

// Lengths up to this have a rule for each remaining character. Few tokens are longer.
constexpr int64_t kUnrolled = 16;
constexpr int64_t kUnrolledLeast = 3;
constexpr int64_t kLongToken = 64;  // hardly any token has more characters
// In hundredths of a pass over the whole vocabulary.
constexpr int64_t kMaxTextCost = 4'000;
constexpr int64_t kMaxGrammarCost = 6'000;
constexpr int64_t kSlightCost = 10;  // is always allowed, so that plain numbers are

// What the mask of a place costs, judged by the tokens that can begin there. Most begin with a space or a letter.
int64_t MaskCost(const CharSet& chars) {
  if (!chars.Has('e') || !chars.Has('t')) return chars.Has(CharSet::kLast) ? 20 : 1;
  return chars.Has(' ') ? 100 : 25;
}

CharSet Printable() { return {' ', '~'}; }

// Whether it is one character that JSON writes as it is, and that few tokens begin with.
bool IsOnePlainCharacter(const CharSet& chars) {
  const auto [first, last] = chars.ranges().front();
  return chars.ranges().size() == 1 && first == last && first > ' ' && first <= '~' && first != '"' && first != '\\';
}

std::string Class(const CharSet& chars) {
  std::string text;
  const auto append = [&](int32_t character) {
    const bool is_plain = character < 0x80 && absl::ascii_isalnum(character);
    text += is_plain ? std::string(1, static_cast<char>(character)) : absl::StrFormat("\\U%08x", character);
  };
  for (const auto& [first, last] : chars.ranges()) {
    append(first);
    if (last == first) continue;
    text += '-';
    append(last);
  }
  return text.empty() ? "" : "[" + text + "]";
}

// So many hexadecimal digits, whose value is among `units`.
std::string HexDigits(const CharSet& units, int digits, Rules& rules) {
  if (digits == 0) return kNothing;
  const int32_t span = 1 << (4 * (digits - 1));
  std::map<CharSet, CharSet> firsts;  // by the values that the further digits may have
  for (int32_t digit = 0; digit < 16; ++digit) {
    CharSet rest;
    const CharSet within = units & CharSet(digit * span, (digit + 1) * span - 1);
    for (const auto& [first, last] : within.ranges()) rest = rest | CharSet(first % span, last % span);
    if (!rest.empty())
      firsts[rest] = firsts[rest] | CharSet("0123456789abcdef"[digit]) | CharSet("0123456789ABCDEF"[digit]);
  }
  std::vector<std::string> forms;
  forms.reserve(firsts.size());
  for (const auto& [rest, first] : firsts)
    forms.push_back(Sequence({Class(first), HexDigits(rest, digits - 1, rules)}));
  return rules.Choice(std::move(forms));
}

}  // namespace

TextRules::Result TextRules::Text(const Dfa& dfa, Counts lengths, Quoting quoting) {
  budget_.Spend(20 * std::ssize(dfa.states));
  const auto [entry, is_new] = texts_.try_emplace({dfa, lengths, quoting});
  if (!is_new || dfa.states.empty() || lengths.least > lengths.most) return entry->second;
  for (const Counts held : {lengths, Counts{.least = lengths.least}, Counts()}) {
    if (const std::optional<std::string> rule = TryText(dfa, held, quoting))
      return entry->second = {*rule, held == lengths};
  }
  // Whatever else is given up, the text must keep to the characters of its kind, such as a number's.
  CharSet chars;
  for (const Dfa::State& state : dfa.states) {
    for (const Dfa::Edge& edge : state.edges) chars = chars | edge.chars;
  }
  const bool is_string = quoting == Quoting::kJson || quoting == Quoting::kRawValue;
  lengths.least = std::max<int64_t>(lengths.least, dfa.states[0].accepts ? 0 : 1);
  return entry->second = {RunRule({is_string ? CharSet::Any() : chars, lengths}, quoting), false};
}

// For each state, the run that its remaining texts are, if they are one. Successors have higher numbers.
std::vector<std::optional<TextRules::Run>> TextRules::RunsOf(const Dfa& dfa) {
  std::vector<std::optional<Run>> runs(dfa.states.size());
  for (size_t at = runs.size(); at-- > 0;) {
    const Dfa::State& state = dfa.states[at];
    if (state.edges.empty()) runs[at] = Run{.lengths = {.most = 0}};
    if (state.edges.size() != 1) continue;
    const auto& [chars, to] = state.edges[0];
    if (to == at) runs[at] = Run{chars, {}};
    if (to == at || !runs[to] || (runs[to]->lengths.most > 0 && runs[to]->chars != chars)) continue;
    const auto [least, most] = runs[to]->lengths;
    if (state.accepts && least > 0) continue;
    runs[at] = Run{chars, {state.accepts ? 0 : least + 1, most == kNoLimit ? most : most + 1}};
  }
  return runs;
}

// Counts characters along with the automaton's state, until the rest is a run.
std::optional<std::string> TextRules::TryText(const Dfa& dfa, Counts lengths, Quoting quoting) {
  const std::vector<std::optional<Run>> runs = RunsOf(dfa);
  std::vector<Run> leaves;
  std::set<CharSet> counted;
  int64_t cost = 0;
  const int64_t allowance = std::clamp(kMaxGrammarCost - cost_, kSlightCost, kMaxTextCost);
  using Key = std::pair<size_t, int64_t>;
  const std::optional<Dfa> product =
      Explore(Key(0, 0), budget_, [&](const Key& key, Dfa::State& state, const auto& add_edge) {
        const auto [at, read] = key;
        if (const std::optional<Run>& run = runs[at]) {
          const Counts left = lengths.After(read);
          const Counts rest{std::max(run->lengths.least, left.least), std::min(run->lengths.most, left.most)};
          state.accepts = rest.least <= rest.most;
          state.label = static_cast<int32_t>(leaves.size());
          leaves.push_back({run->chars, rest});
          // Plain lengths are always held, since all strings of a grammar share their rules.
          if (run->chars != CharSet::Any() && !runs_.contains({leaves.back(), quoting}) &&
              counted.insert(run->chars).second) {
            cost += MaskCost(run->chars) * (rest.most == kNoLimit ? 1 : std::min(rest.most, kUnrolled));
          }
          return;
        }
        state.accepts = dfa.states[at].accepts && read >= lengths.least;
        if (read == lengths.most || cost > allowance) return;
        const int64_t next = lengths.most == kNoLimit ? std::min(read + 1, lengths.least) : read + 1;
        CharSet own;
        for (const Dfa::Edge& edge : dfa.states[at].edges) {
          const bool is_shared = lengths == Counts() && runs[edge.to] && runs[edge.to]->lengths == Counts() &&
                                 edge.chars.Has(CharSet::kLast);
          if (!is_shared && !IsOnePlainCharacter(edge.chars)) own = own | edge.chars;
          const CharSet rare = edge.chars & ~Printable();
          if (is_shared && rare != ~Printable() && counted.insert(rare).second) cost += 25;
          add_edge(edge.chars, Key(edge.to, next));
        }
        cost += own.empty() ? 0 : MaskCost(own);
      });
  if (!product || cost > allowance) return std::nullopt;
  cost_ += cost;
  return product->states.empty() ? "" : WriteStates(*product, leaves, quoting);
}

std::string TextRules::WriteStates(const Dfa& dfa, const std::vector<Run>& leaves, Quoting quoting) {
  std::vector<std::string> names;
  names.reserve(dfa.states.size());
  for (const Dfa::State& state : dfa.states) {
    names.push_back(state.label < 0 ? rules_.NewName() : RunRule(leaves[state.label], quoting));
  }
  for (size_t at = 0; at < names.size(); ++at) {
    const Dfa::State& state = dfa.states[at];
    if (state.label >= 0) continue;
    std::vector<std::string> alternatives;
    if (state.accepts) alternatives.push_back(Ending(quoting));
    for (const auto& [chars, to] : state.edges) {
      const int32_t label = dfa.states[to].label;
      if (label >= 0 && leaves[label].lengths == Counts() && chars.Has(CharSet::kLast)) {
        alternatives.push_back(SharedStep(chars, names[to], quoting));
      } else if (IsOnePlainCharacter(chars)) {
        const auto character = static_cast<char>(chars.ranges().front().first);
        alternatives.push_back(Sequence({rules_.Spelled({&character, 1}), names[to]}));
      } else {
        alternatives.push_back(Step(chars, names[to], quoting));
      }
    }
    std::erase(alternatives, "");
    rules_.Define(names[at], absl::StrJoin(alternatives, " | "));
  }
  return names[0];
}

// Many states leave for free text at all characters but one, as when a key must differ from the listed ones. With a
// rule for each printable character, they share their masks.
std::string TextRules::SharedStep(const CharSet& chars, const std::string& next, Quoting quoting) {
  std::string& rule = shared_steps_[{chars, next}];
  if (!rule.empty()) return rule;
  std::vector<std::string> steps = {rules_.Choice({Step(chars & ~Printable(), next, quoting)})};
  for (int32_t character = ' '; character <= '~'; ++character) {
    if (chars.Has(character)) steps.push_back(rules_.Choice({Step(CharSet(character), next, quoting)}));
  }
  return rule = rules_.Choice(std::move(steps));
}

std::string TextRules::RunRule(const Run& run, Quoting quoting) {
  const auto known = runs_.find({run, quoting});
  if (known != runs_.end()) return known->second;
  std::string rule = NewRunRule(run, quoting);
  return runs_[{run, quoting}] = std::move(rule);
}

std::string TextRules::NewRunRule(const Run& run, Quoting quoting) {
  const auto [least, most] = run.lengths;
  const std::string ending = Ending(quoting);
  const auto rest = [&](int64_t used) { return RunRule({run.chars, run.lengths.After(used)}, quoting); };
  if (most == 0) return rules_.Choice({ending});
  if (run.lengths == Counts()) {
    std::string name = rules_.NewName();
    if (quoting != Quoting::kRawValue || run.chars != CharSet::Any()) {
      rules_.Define(name, StrCat(ending, " | ", Step(run.chars, name, quoting)));
      return name;
    }
    const std::string others = spelling_.not_in_text.empty() ? "" : ", " + Literal(spelling_.not_in_text);
    rules_.Define(name, StrCat("TagDispatch(loop_after_dispatch=false, excludes=(", Literal(spelling_.closing_tag),
                               others, "))"));
    return rules_.Choice({Sequence({name, ending})});
  }
  // Counted text could run on through the closing tag, and hide what follows from the mask. So from its first '<' it
  // is only kept from holding that tag, and its length is left to the validator.
  const bool may_hold_tag =
      quoting == Quoting::kRawValue && run.chars == CharSet::Any() && most >= std::ssize(spelling_.closing_tag);
  const CharSet chars = may_hold_tag ? ~CharSet('<') : run.chars;
  const std::string uncounted = may_hold_tag ? UncountedRest() : "";
  if (most <= kUnrolled || (most == kNoLimit && least <= kUnrolledLeast)) {
    return rules_.Choice({least == 0 ? ending : "", Step(chars, rest(1), quoting), uncounted});
  }
  const int64_t room = most > 2 * kLongToken ? kLongToken : kUnrolled;
  const std::string one = CountedCharacter(chars, room, quoting);
  const int64_t counted = std::min(most - room, least > 0 ? least : kNoLimit);
  const std::string early_end = rules_.Choice({least == 0 ? ending : "", uncounted});
  return rules_.Choice({Sequence({rules_.Repeat(one, {counted, counted}), rest(counted)}),
                        Sequence({rules_.Repeat(one, {0, counted - 1}), early_end})});
}

std::string TextRules::Ending(Quoting quoting) const {
  if (quoting == Quoting::kNone) return kNothing;
  return Literal(quoting == Quoting::kJson     ? "\""
                 : quoting == Quoting::kRawKey ? spelling_.after_key
                                               : spelling_.value_end);
}

// The rest of a raw value from a '<' that does not begin its closing tag.
std::string TextRules::UncountedRest() {
  if (!uncounted_) {
    uncounted_ = BuiltInDfa("^(?!" + absl::StrReplaceAll(std::string(spelling_.closing_tag), {{"|", "\\|"}}) + ")<");
  }
  return Text(*uncounted_, {}, Quoting::kRawValue).rule;
}

// One character, for places where `room` more may follow. Its lookahead lets xgrammar settle all but the longest
// tokens and those that end the text in advance, in one mask for every position and length. xgrammar trusts a lookahead
// in that way only if the rule is used in one place, and not at the end. `nothing` also keeps the rules from being
// inlined.
std::string TextRules::CountedCharacter(const CharSet& chars, int64_t room, Quoting quoting) {
  const std::string character = Step(chars, kNothing, quoting);
  const std::string one = rules_.Choice({character});
  // A token that gets to one of these is checked when it comes up.
  const std::string stop = quoting == Quoting::kRawValue ? Class(CharSet::Of(U"\n<") & ~chars) : "";
  const bool stops_at_ending = !stop.empty() && !chars.Has(spelling_.value_end.front());
  std::string ahead = kNothing;
  for (int64_t i = 0; i < room; ++i)
    ahead = rules_.Choice({stop, stops_at_ending ? "" : Ending(quoting), Sequence({one, ahead})});
  return rules_.Choice({Sequence({rules_.Choice({StrCat(character, " (=", ahead, ")")}), kNothing})});
}

// The alternatives for one of `chars` and then `next`.
std::string TextRules::Step(const CharSet& chars, const std::string& next, Quoting quoting) {
  if (quoting != Quoting::kJson) return Sequence({Class(chars), next});
  const std::string plain = Sequence({Class(chars & ~(CharSet(0, 0x1F) | CharSet::Of(U"\"\\"))), next});
  const std::string escaped = Sequence({Literal("\\"), Escapes(chars), next});
  return StrCat(plain, plain.empty() || escaped.empty() ? "" : " | ", escaped);
}

// What may follow a backslash. Where only printable ASCII is allowed, \u would serve no purpose.
std::string TextRules::Escapes(const CharSet& chars) {
  const bool needs_units = !(chars & ~Printable()).empty();
  CharSet letters;
  for (const std::string_view pair : {"\"\"", "\\\\", "\bb", "\ff", "\nn", "\rr", "\tt", "//"}) {
    if (chars.Has(pair[0]) && (needs_units || pair[0] != '/')) letters = letters | CharSet(pair[1]);
  }
  std::vector<std::string> forms = {Class(letters)};
  if (needs_units) forms.push_back(Sequence({Literal("u"), HexDigits(chars & CharSet(0, 0xFFFF), 4, rules_)}));
  const CharSet astral(0x10000, CharSet::kLast);
  if ((chars & astral) == astral) {
    forms.emplace_back(R"("u" [dD] [89abAB] [0-9a-fA-F] [0-9a-fA-F] "\\u" [dD] [c-fC-F] [0-9a-fA-F] [0-9a-fA-F])");
  }
  return rules_.Choice(std::move(forms));
}

}  // namespace sfi::schema
