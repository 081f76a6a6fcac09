#include <algorithm>
#include <functional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tools/eval/agent_tasks.h"

namespace sfi::eval {
namespace {

// A longer document has more filler, and no more entries: among hundreds, small models cannot find one at all.
constexpr int32_t kMostEntries = 64;
constexpr int32_t kQuestions = 8;

struct Entry {
  std::string text;
  std::string key;  // how the request names it
  std::string answer;
};

struct Layout {
  const char* key;     // its last slot has a choice for each entry, so no two are alike
  const char* filler;  // one unit
  const char* joint;   // between units of filler
  int32_t most_entries = kMostEntries;
  int32_t questions = kQuestions;
};

struct Lookups {
  Texts entries;
  Texts keys;  // that are asked for, in random order
  Texts answers;
};

// Makes an entry from its key, and the filler that goes with it.
using EntryWriter = std::function<Entry(const std::string& key, const std::string& filler, Writer&)>;

// Those that are asked for lie between 10% and 80% of the way, as the other tasks' targets do.
Lookups WriteLookups(const Recipe& recipe, const Layout& layout, const EntryWriter& write) {
  const int32_t count = std::min(recipe.units, layout.most_entries);
  Writer names(recipe, kNameStream, /*repeats=*/false);
  Lookups lookups;
  std::vector<Entry> candidates;
  for (int32_t i = 0; i < count; ++i) {
    Writer filling(recipe, count + i);
    Texts filler;
    for (int32_t unit = count + i; unit < recipe.units; unit += count) filler.push_back(filling.Fill(layout.filler));
    Writer own(recipe, i);
    Entry entry = write(names.Fill(layout.key), absl::StrJoin(filler, layout.joint), own);
    lookups.entries.push_back(entry.text);
    if (100 * i >= kLeastDepth * count && 100 * i <= kMostDepth * count) candidates.push_back(std::move(entry));
  }
  Writer order(recipe, kLayoutStream);
  while (!candidates.empty() && std::ssize(lookups.keys) < layout.questions) {
    const auto chosen = candidates.begin() + order.Below(std::ssize(candidates));
    lookups.keys.push_back(chosen->key);
    lookups.answers.push_back(chosen->answer);
    candidates.erase(chosen);
  }
  return lookups;
}

// The fact is a paragraph of its own.
std::string Paragraphs(const std::string& fact, const std::string& filler) {
  return filler.empty() ? fact : absl::StrCat(fact, "\n\n", filler);
}

}  // namespace

// A field stands between the name and the sku, so one run of copied tokens cannot give the answer.
Script JsonFields(const Recipe& recipe) {
  const auto write = [](const std::string& name, const std::string& history, Writer& writer) {
    const std::string sku = writer.Fill("{capital}{capital}-{id}{digit}");
    const std::string fields = absl::StrCat(R"("product": ")", name, R"(", "price": {number}, "sku": ")", sku,
                                            R"(", "warehouse": "{region}", "buyer": "{first_name} {surname}")");
    return Entry{absl::StrCat("{", writer.Fill(fields), R"(, "minutes": [)", history, "]}"),
                 absl::StrCat("\"", name, "\""), absl::StrCat(name, " ", sku)};
  };
  const Lookups lookups = WriteLookups(recipe, {"{quality} {thing}", R"("{routine}")", ", "}, write);
  return {
      .turns = {absl::StrCat("Here is a shop's catalogue.\n\n```json\n[\n", absl::StrJoin(lookups.entries, ",\n"),
                             "\n]\n```\n\nFind these products in the catalogue: ", absl::StrJoin(lookups.keys, ", "),
                             ". Reply with only a JSON object that maps the name of each to its sku.")},
      .answers = lookups.answers};
}

// The request is for the addresses of some of the people in a neighbourhood's records.
Script ChineseLookup(const Recipe& recipe) {
  const auto write = [](const std::string& name, const std::string& filler, Writer& writer) {
    const std::string street = writer.Fill("{zh_street}路");
    const std::string number = writer.Fill("{number}{digit}");
    return Entry{
        Paragraphs(absl::StrCat(name, "住在", street, number, writer.Fill("号，家里有{zh_quality}{zh_thing}。")),
                   filler),
        name, absl::StrCat(name, " ", street, " ", number)};
  };
  const Lookups lookups = WriteLookups(recipe, {"{zh_family}{zh_given}", "{zh_time}，{zh_routine}", ""}, write);
  return {.turns = {absl::StrCat("下面是一份社区记录。\n\n", absl::StrJoin(lookups.entries, "\n\n"),
                                 "\n\n请根据上面的记录，写出这些人的住址：", absl::StrJoin(lookups.keys, "、"),
                                 "。每人一行，格式为“姓名：住址”，不要写别的内容。")},
          .answers = lookups.answers};
}

// The request has no word of any entry. An earlier turn shows how to name a thing before its number: without that,
// SmolLM3-3B finds few, even in 600 tokens. The number alone is the answer, since a thing may have other names.
Script Paraphrase(const Recipe& recipe) {
  std::set<std::string> taken;
  Texts example;  // a request and its reply, about the first entry, which is never a target
  const auto write = [&](const std::string& described, const std::string& filler, Writer& writer) {
    const Texts names = absl::StrSplit(described, '=');
    std::string number = writer.Fill("{id}");
    while (!taken.insert(number).second) number = writer.Fill("{id}");
    const std::string fact = absl::StrCat("The ", names[0], " is in locker ", number, ".");
    if (example.empty()) example = {names[1], absl::StrCat("- ", names[1], ": that is the ", names[0], ". ", fact)};
    return Entry{Paragraphs(fact, filler), names[1], number};
  };
  const auto things = static_cast<int32_t>(Choices("described").size());
  const Lookups lookups = WriteLookups(recipe, {"{described}", "{routine}", " ", things}, write);
  return {.turns = {absl::StrCat("Here are an office's notes.\n\n", absl::StrJoin(lookups.entries, "\n\n"),
                                 "\n\nName this object from the notes, and say where it is:\n- ", example[0]),
                    example[1], "Do the same for each of these:\n- " + absl::StrJoin(lookups.keys, "\n- ")},
          .answers = lookups.answers};
}

// No answer stands in the prompt: each takes two numbers from it, and a subtraction.
Script Thinking(const Recipe& recipe) {
  constexpr int32_t kSums = 5;  // more would seldom fit the output
  const auto write = [](const std::string& name, const std::string& filler, Writer& writer) {
    const int32_t sold = 100 + writer.Below(400);
    const int32_t left = 100 + writer.Below(400);
    const std::string fact =
        absl::StrCat("Stock of the ", name, ": ", sold + left, " were bought and ", sold, " were sold.");
    return Entry{Paragraphs(fact, filler), name, absl::StrCat(name, " ", left)};
  };
  const Lookups lookups = WriteLookups(recipe, {"{quality} {thing}", "{routine}", " ", kMostEntries, kSums}, write);
  return {.turns = {absl::StrCat(
              "Here are a shop's notes.\n\n", absl::StrJoin(lookups.entries, "\n\n"),
              "\n\nFor each of these products, find its stock in the notes, and work out how many "
              "are left: ",
              absl::StrJoin(lookups.keys, ", "),
              ". Ignore all other products. End with one line for each, in the form `product: number left`.")},
          .answers = lookups.answers};
}

}  // namespace sfi::eval
