#include "tools/eval/tasks.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tools/eval/agent_tasks.h"
#include "tools/eval/writer.h"

namespace sfi::eval {
namespace {

// Made-up words. No two begin or end alike, as long as there are no more than the slots have choices.
Texts Keys(const Recipe& recipe, size_t count) {
  Writer writer(recipe, kNameStream, /*repeats=*/false);
  Texts keys(count);
  for (std::string& key : keys) key = writer.Fill("{surname}");
  return keys;
}

// Up to `count` different units, and at least two, in random order. They lie in the document's middle third, where
// neither the sink nor a window holds them. From further back a small model reads badly even under dense attention.
std::vector<int32_t> Targets(const Recipe& recipe, int32_t count) {
  std::vector<int32_t> units(std::max(recipe.units / 3, 2));
  std::iota(units.begin(), units.end(), recipe.units / 3);
  Writer writer(recipe, kLayoutStream);
  const int32_t kept = std::clamp(count, 2, static_cast<int32_t>(units.size()));
  for (int32_t i = 0; i < kept; ++i) std::swap(units[i], units[i + writer.Below(std::ssize(units) - i)]);
  units.resize(kept);
  return units;
}

constexpr int32_t kExamples = 2;

// The worked examples, and as many as the output has room for.
int32_t Questions(const Recipe& recipe, int32_t tokens_each) {
  constexpr int32_t kMostAnswers = 8;
  return kExamples + std::clamp(recipe.tokens / tokens_each, 1, kMostAnswers);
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
  const char* joint;
  const char* name;           // of the passage
  const char* piece;          // of the passage
  const char* routine_name;   // of every other unit, before its number
  const char* routine_piece;  // of every other unit

  std::string Unit(const std::string& heading, const Texts& pieces) const {
    return absl::StrCat(before_name, heading, after_name, absl::StrJoin(pieces, joint));
  }
};

constexpr Form kCode{"def ", "(self):\n    ", "\n    ", "{quality}_{thing}", "{statement}", "step_", "{boilerplate}"};
constexpr Form kProse{"Section ", "\n", "\n", "{surname}", "{tale}", "", "{routine}"};
constexpr Form kChinese{"章节 ", "\n", "", "{surname}", "{zh_tale}", "", "{zh_routine}"};

// A document with one unit to be copied, which is as long as the output allows. A small model loses its place, even
// under dense attention, wherever the last few words also stand elsewhere. So the passage repeats no pattern, and the
// other units have another vocabulary.
struct Passage {
  std::string document;
  std::string name;
  std::string opening;  // its heading, its first piece, and most of the second, so that the reply cannot end there
  Texts rest;           // the whole pieces after that
};

Passage WritePassage(const Recipe& recipe, const Form& form) {
  const int32_t target = Targets(recipe, 1).front();
  Writer writer(recipe, kPassageStream, /*repeats=*/false);
  const std::string name = writer.Fill(form.name);
  Texts pieces = {writer.Fill(form.piece), writer.Fill(form.piece)};
  const size_t cut = std::min(pieces[1].rfind(' '), pieces[1].rfind("。"));
  const Texts opening = {pieces[0], pieces[1].substr(0, cut)};
  for (int32_t room = recipe.tokens - recipe.count_tokens(pieces[1].substr(opening[1].size()));;) {
    std::string piece = writer.Fill(form.piece);
    room -= recipe.count_tokens(form.joint + piece);
    if (room < 0 && pieces.size() > opening.size()) break;
    pieces.push_back(std::move(piece));
  }
  const auto write = [&](int32_t unit, Writer& own) {
    if (unit == target) return form.Unit(name, pieces);
    return form.Unit(absl::StrCat(form.routine_name, unit + 1), own.Several(form.routine_piece));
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
  return {{absl::StrCat("```python\n", code.document, "\n```\n\nMake each edit as a block that quotes the old code ",
                        "exactly, and then gives the new. First, add a parameter `debug` to step_1."),
           "<<<<<<< OLD\ndef step_1(self):\n=======\ndef step_1(self, debug):\n>>>>>>> NEW",
           absl::StrCat("Now add it to ", code.name, ". Quote the whole function."), "<<<<<<< OLD\n" + code.opening},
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

// The document, given what each unit holds in its middle: one of `facts`, or for most units nothing.
std::string Scatter(const Recipe& recipe, const Texts& facts, const char* separator,
                    const std::function<std::string(const std::string& fact, Writer&)>& write) {
  const std::vector<int32_t> units = Targets(recipe, static_cast<int32_t>(facts.size()));
  return Document(recipe, separator, [&](int32_t unit, Writer& writer) {
    const auto found = std::ranges::find(units, unit);
    return write(found == units.end() ? "" : facts[found - units.begin()], writer);
  });
}

// Prose with each of `facts` in a sentence of its own.
std::string Haystack(const Recipe& recipe, const Texts& facts, const char* before) {
  return Scatter(recipe, facts, "\n\n", [&](const std::string& fact, Writer& writer) {
    Texts sentences = writer.Several("{routine}");
    if (!fact.empty()) sentences[1] = absl::StrCat(before, fact, ".");
    return absl::StrJoin(sentences, " ");
  });
}

struct Ids {
  Texts hidden;  // the facts that are asked for, then as many decoys if the document has room
  Texts asked;
  std::string request;  // its end, which names the keys
};

// Small models seldom find an id that is more than a token or two from its key, even under dense attention.
Ids WriteIds(const Recipe& recipe, const char* link, const char* quote = "") {
  const int32_t questions = Questions(recipe, 16);
  Writer writer(recipe, kIdStream);
  Ids ids;
  Texts names;
  for (const std::string& key : Keys(recipe, Targets(recipe, 2 * questions).size())) {
    ids.hidden.push_back(key + link + writer.Fill("{id}"));
    if (std::ssize(names) == questions) continue;
    ids.asked.push_back(ids.hidden.back());
    names.push_back(quote + key + quote);
  }
  ids.request = absl::StrCat(" each of these, one on a line: ", absl::StrJoin(names, ", "), ".");
  return ids;
}

Script Lookup(const Recipe& recipe) {
  const Ids ids = WriteIds(recipe, " #");
  const std::string log = Scatter(recipe, ids.hidden, "\n", [](const std::string& fact, Writer& writer) {
    return writer.Fill(fact.empty() ? "{routine}" : "{staff} {chore} parcel " + fact + " {when}, {remark}.");
  });
  return ListOf(log + "\n\nGive the id of" + ids.request, ids.asked, "- ", "");
}

Script Needles(const Recipe& recipe) {
  const Ids ids = WriteIds(recipe, " #");
  const std::string prose = Haystack(recipe, ids.hidden, "One of the secret codes is ");
  return ListOf(prose + "\n\nGive the secret code of" + ids.request, ids.asked, "- ", "");
}

Script JsonExtraction(const Recipe& recipe) {
  const Ids ids = WriteIds(recipe, " #", /*quote=*/"\"");
  const std::string records = Scatter(recipe, ids.hidden, ",\n", [](const std::string& fact, Writer& writer) {
    const std::string ref = fact.empty() ? "" : R"("ref": ")" + fact + R"(", )";
    return "{" + writer.Fill(R"("by": "{staff}", "action": "{chore}", )" + ref + R"("topic": "{matter}")") + "}";
  });
  return ListOf(absl::StrCat("[\n", records, "\n]\n\nWrite a JSON object with only the ref of", ids.request), ids.asked,
                R"({"ref": ")", R"("})");
}

Script Chain(const Recipe& recipe) {
  const Texts keys = Keys(recipe, Targets(recipe, Questions(recipe, 20)).size() + 1);
  Texts links;
  for (size_t i = 1; i < keys.size(); ++i) links.push_back(keys[i - 1] + " -> " + keys[i]);
  constexpr const char* kBefore = "One link is ";
  return ListOf(absl::StrCat(Haystack(recipe, links, kBefore), "\n\nFollow the links from ", keys[0], " to the end."),
                links, kBefore, ".");
}

// The first question is about another section than the second.
Script SecondQuestion(const Recipe& recipe) {
  const Passage prose = WritePassage(recipe, kProse);
  return {{prose.document + "\n\nWhat is the first sentence of section 1?",
           Writer(recipe, 0).Several(kProse.routine_piece).front(),
           absl::StrCat("Now repeat section ", prose.name, " word for word."), prose.opening},
          prose.rest};
}

Script Continuation(const Recipe& recipe) { return {{Document(recipe, "\n\n", Paragraph)}}; }

constexpr Task kTasks[] = {
    {"code-edit", CodeEdit, kAgentTokens, Matching::kWords, /*is_default=*/true, /*reads_code=*/true},
    {"code-review", CodeReview, kAgentTokens, Matching::kWords, /*is_default=*/true, /*reads_code=*/true},
    {"tool-call", ToolArguments, kAgentTokens, Matching::kWords, /*is_default=*/true},
    {"json-fields", JsonFields, kAgentTokens, Matching::kLine},
    {"chinese-lookup", ChineseLookup, kAgentTokens, Matching::kLine},
    {"paraphrase", Paraphrase, kAgentTokens, Matching::kLine},
    {.name = "thinking", .write = Thinking, .tokens = kThinkingTokens, .matching = Matching::kLine, .thinks = true},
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
    {.name = "drift", .write = Continuation, .is_drift = true},
};

}  // namespace

std::span<const Task> Tasks() { return kTasks; }

}  // namespace sfi::eval
