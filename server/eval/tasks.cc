#include "server/eval/tasks.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/common/sampling.h"
#include "server/eval/words.h"

namespace sfi::eval {
namespace {

using Texts = std::vector<std::string>;

const Texts& Choices(const std::string& slot) {
  static const auto choices = [] {
    std::map<std::string, Texts> split;
    for (const Slot& each : kSlots) split[std::string(each.name)] = absl::StrSplit(std::string(each.choices), '|');
    return split;
  }();
  return choices.at(slot);
}

// Each unit of a document has a stream of its own, so that a longer document has the same units and more.
class Writer {
 public:
  Writer(const Recipe& recipe, int32_t stream) : key_(NoiseKey(recipe.seed, stream)) {}

  int32_t Below(int64_t bound) { return static_cast<int32_t>(RandomBits(key_, drawn_++) % bound); }

  std::string Fill(std::string text) {
    for (size_t open = text.find('{'); open != std::string::npos; open = text.find('{', open)) {
      const size_t size = text.find('}', open) - open;
      const Texts& choices = Choices(text.substr(open + 1, size - 1));
      text.replace(open, size + 1, choices[Below(std::ssize(choices))]);
    }
    return text;
  }

  Texts Several(const std::string& pattern) {
    Texts texts(3 + Below(3));
    for (std::string& text : texts) text = Fill(pattern);
    return texts;
  }

 private:
  uint64_t key_;
  uint64_t drawn_ = 0;
};

constexpr int32_t kLayoutStream = -1;
constexpr int32_t kNameStream = -2;
constexpr int32_t kPassageStream = -3;
constexpr int32_t kIdStreams = -4;  // and downwards

// No two units have the same name, and its last word comes again as late as can be.
std::string Name(const Recipe& recipe, int32_t unit) {
  const Texts& qualities = Choices("quality");
  const Texts& things = Choices("thing");
  const size_t pairs = qualities.size() * things.size();
  constexpr size_t kStride = 331;  // prime, so it visits every pair
  const size_t pair = (Writer(recipe, kNameStream).Below(static_cast<int64_t>(pairs)) + unit * kStride) % pairs;
  const std::string name = absl::StrCat(qualities[pair / things.size()], "_", things[pair % things.size()]);
  return static_cast<size_t>(recipe.units) <= pairs ? name : absl::StrCat(name, "_", unit / pairs);
}

std::string Id(const Recipe& recipe, int32_t unit) { return Writer(recipe, kIdStreams - unit).Fill("{id}"); }

// Up to `count` different units, and at least two, in random order. They lie in the document's first two thirds and
// not at its very start, where neither the sink nor a window holds them.
std::vector<int32_t> Targets(const Recipe& recipe, int32_t count) {
  std::vector<int32_t> units(recipe.units * 2 / 3);
  std::iota(units.begin(), units.end(), 1);
  units.resize(std::max<size_t>(units.size() - 1, 2));
  Writer writer(recipe, kLayoutStream);
  const int32_t kept = std::clamp(count, 2, static_cast<int32_t>(units.size()));
  for (int32_t i = 0; i < kept; ++i) std::swap(units[i], units[i + writer.Below(std::ssize(units) - i)]);
  units.resize(kept);
  return units;
}

constexpr int32_t kExamples = 2;

// Those of the worked examples, and as many as the output has room for.
std::vector<int32_t> Questions(const Recipe& recipe, int32_t tokens_each) {
  constexpr int32_t kMostAnswers = 8;
  return Targets(recipe, kExamples + std::clamp(recipe.tokens / tokens_each, 1, kMostAnswers));
}

std::string Document(const Recipe& recipe, const char* separator,
                     const std::function<std::string(int32_t unit, Writer&)>& write) {
  Texts units;
  for (int32_t unit = 0; unit < recipe.units; ++unit) {
    Writer writer(recipe, unit);
    units.push_back(write(unit, writer));
  }
  return absl::StrJoin(units, separator);
}

std::string Paragraph(int32_t /*unit*/, Writer& writer) { return absl::StrJoin(writer.Several("{sentence}"), " "); }

// How a kind of text is laid out: a heading with the unit's name, then pieces.
struct Form {
  const char* before_name;
  const char* after_name;
  const char* piece;
  const char* joint;

  std::string Unit(const std::string& name, const Texts& pieces) const {
    return absl::StrCat(before_name, name, after_name, absl::StrJoin(pieces, joint));
  }
};

constexpr Form kCode{"def ", "(total, count):\n    ", "{statement}", "\n    "};
constexpr Form kProse{"Section ", "\n", "{sentence}", " "};
constexpr Form kChinese{"章节 ", "\n", "{zh_sentence}", ""};

// A document with one unit to be copied, which is as long as the output allows.
struct Passage {
  std::string document;
  std::string name;
  std::string opening;  // its heading and first two pieces
  Texts rest;
};

Passage WritePassage(const Recipe& recipe, const Form& form) {
  const int32_t target = Targets(recipe, 1).front();
  Writer writer(recipe, kPassageStream);
  const Texts opening = {writer.Fill(form.piece), writer.Fill(form.piece)};
  Texts pieces = opening;
  for (int32_t room = recipe.tokens;;) {
    std::string piece = writer.Fill(form.piece);
    room -= recipe.count_tokens(form.joint + piece);
    if (room < 0 && pieces.size() > opening.size()) break;
    pieces.push_back(std::move(piece));
  }
  const std::string name = Name(recipe, target);
  const auto write = [&](int32_t unit, Writer& own) {
    return form.Unit(Name(recipe, unit), unit == target ? pieces : own.Several(form.piece));
  };
  return {Document(recipe, "\n\n", write),
          name,
          form.Unit(name, opening),
          {pieces.begin() + std::ssize(opening), pieces.end()}};
}

Script CopyCode(const Recipe& recipe) {
  const Passage code = WritePassage(recipe, kCode);
  return {{absl::StrCat("```python\n", code.document, "\n```\n\nCopy the function ", code.name, " exactly."),
           "```python\n" + code.opening},
          code.rest};
}

Script CopyProse(const Recipe& recipe) {
  const Passage prose = WritePassage(recipe, kProse);
  return {{absl::StrCat(prose.document, "\n\nRepeat section ", prose.name, " word for word."), prose.opening},
          prose.rest};
}

Script Chinese(const Recipe& recipe) {
  const Passage prose = WritePassage(recipe, kChinese);
  return {{absl::StrCat(prose.document, "\n\n请一字不差地抄写章节 ", prose.name, "。"), prose.opening}, prose.rest};
}

// An edit applies only if all of the old code is quoted, so that is one answer.
Script Edit(const Recipe& recipe) {
  const Passage code = WritePassage(recipe, kCode);
  const std::string first = Name(recipe, 0);
  return {{absl::StrCat("```python\n", code.document, "\n```\n\nMake each edit as a block that quotes the old code ",
                        "exactly, and then gives the new. First, add a parameter `debug` to ", first, "."),
           absl::StrCat("<<<<<<< OLD\ndef ", first, "(total, count):\n=======\ndef ", first,
                        "(total, count, debug):\n>>>>>>> NEW"),
           absl::StrCat("Now rename `total` to `amount` in ", code.name, ". Quote the whole function."),
           "<<<<<<< OLD\n" + code.opening},
          {absl::StrJoin(code.rest, kCode.joint)}};
}

// The reply is a list of `facts`, and is begun with the worked examples. The other facts are the answers. Each holds
// its key too, since a value that is given for the wrong key is not right.
Script ListOf(const std::string& request, const Texts& facts, const char* before, const char* after) {
  const auto first_answer = facts.begin() + std::min<int64_t>(kExamples, std::ssize(facts) - 1);
  std::string reply;
  for (auto fact = facts.begin(); fact != first_answer; ++fact) absl::StrAppend(&reply, before, *fact, after, "\n");
  // A space belongs to the next word's token.
  absl::StrAppend(&reply, absl::StripTrailingAsciiWhitespace(before));
  return {{request, reply}, {first_answer, facts.end()}};
}

// Small models seldom find an id that is more than a token or two from its key, even under dense attention.
std::string Tagged(const Recipe& recipe, int32_t unit) { return Name(recipe, unit) + " #" + Id(recipe, unit); }

std::string Serial(const Recipe& recipe, int32_t unit) {
  return Name(recipe, unit) + R"(", "serial": )" + Id(recipe, unit);
}

Script AskForIds(const Recipe& recipe, const std::string& preamble, const std::vector<int32_t>& units,
                 std::string (*fact)(const Recipe&, int32_t unit), const char* before, const char* after,
                 const char* quote = "") {
  Texts names;
  Texts facts;
  for (const int32_t unit : units) {
    names.push_back(quote + Name(recipe, unit) + quote);
    facts.push_back(fact(recipe, unit));
  }
  return ListOf(absl::StrCat(preamble, " each of these, one on a line: ", absl::StrJoin(names, ", "), "."), facts,
                before, after);
}

Script Lookup(const Recipe& recipe) {
  const std::string log = Document(recipe, "\n", [&](int32_t unit, Writer& writer) {
    return writer.Fill("{time}, at the {place}, " + Tagged(recipe, unit) + " was {deed}. {sentence} {sentence}");
  });
  return AskForIds(recipe, log + "\n\nGive the id of", Questions(recipe, 16), Tagged, "- ", "");
}

// Prose with a sentence in the middle of each of the paragraphs `units`.
std::string Haystack(const Recipe& recipe, const std::vector<int32_t>& units,
                     const std::function<std::string(size_t index)>& needle) {
  return Document(recipe, "\n\n", [&](int32_t unit, Writer& writer) {
    Texts sentences = writer.Several("{sentence}");
    const auto found = std::ranges::find(units, unit);
    if (found != units.end()) sentences[1] = needle(found - units.begin());
    return absl::StrJoin(sentences, " ");
  });
}

Script Needles(const Recipe& recipe) {
  const std::vector<int32_t> asked = Questions(recipe, 16);
  const std::vector<int32_t> hidden = Targets(recipe, 2 * static_cast<int32_t>(asked.size()));  // these, and decoys
  const auto needle = [&](size_t i) { return "One of the secret codes is " + Tagged(recipe, hidden[i]) + "."; };
  return AskForIds(recipe, Haystack(recipe, hidden, needle) + "\n\nGive the secret code of", asked, Tagged, "- ", "");
}

Script JsonExtraction(const Recipe& recipe) {
  const std::string records = Document(recipe, ",\n", [&](int32_t unit, Writer& writer) {
    return absl::StrCat("{", writer.Fill(R"("site": "{place}", "name": ")"), Serial(recipe, unit),
                        writer.Fill(R"(, "owner": "{person}", "note": "{sentence} {sentence}")"), "}");
  });
  return AskForIds(recipe, absl::StrCat("[\n", records, "\n]\n\nWrite a JSON object with only the name and serial of"),
                   Questions(recipe, 24), Serial, R"({"name": ")", "}", /*quote=*/"\"");
}

Script Chain(const Recipe& recipe) {
  const std::vector<int32_t> units = Questions(recipe, 20);
  Texts links;
  for (size_t i = 0; i < units.size(); ++i) {
    links.push_back(Name(recipe, units[i]) + " opens " + Name(recipe, i + 1 < units.size() ? units[i + 1] : 0));
  }
  const std::string prose = Haystack(recipe, units, [&](size_t i) { return "The key " + links[i] + "."; });
  return ListOf(absl::StrCat(prose, "\n\nFollow the keys from ", Name(recipe, units[0]),
                             " to the end, and write each step on a line."),
                links, "The key ", ".");
}

// The first question is about another section than the second.
Script SecondQuestion(const Recipe& recipe) {
  const Passage prose = WritePassage(recipe, kProse);
  return {{absl::StrCat(prose.document, "\n\nWhat is the first sentence of section ", Name(recipe, 0), "?"),
           Writer(recipe, 0).Several(kProse.piece).front(),
           absl::StrCat("And what does section ", prose.name, " say? Quote all of it."), prose.opening},
          prose.rest};
}

Script Continuation(const Recipe& recipe) { return {{Document(recipe, "\n\n", Paragraph)}}; }

constexpr Task kTasks[] = {
    {"copy-code", CopyCode},
    {"copy-prose", CopyProse},
    {"lookup", Lookup},
    {"needles", Needles},
    {"chain", Chain},
    {"json", JsonExtraction},
    {"second-question", SecondQuestion},
    {"edit", Edit},
    {"chinese", Chinese},
    {"continue", Continuation},
    {"drift", Continuation, /*is_drift=*/true},
};

}  // namespace

std::span<const Task> Tasks() { return kTasks; }

}  // namespace sfi::eval
