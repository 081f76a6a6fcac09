#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tools/eval/agent_tasks.h"
#include "tools/eval/codebase.h"

namespace sfi::eval {
namespace {

using File = Codebase::File;
using Function = Codebase::Function;

// The items in an order that the seed and their names decide, so a change to the code moves few of the others.
template <typename Item>
std::vector<const Item*> Shuffled(const std::vector<Item>& items, std::string Item::*name, uint64_t seed) {
  std::vector<std::pair<uint64_t, const Item*>> ranked;
  ranked.reserve(items.size());
  for (const Item& item : items) ranked.emplace_back(HashText(seed, item.*name), &item);
  std::ranges::sort(ranked);
  std::vector<const Item*> shuffled;
  shuffled.reserve(items.size());
  for (const auto& [rank, item] : ranked) shuffled.push_back(item);
  return shuffled;
}

// A random function of at most `most_tokens`, or else the shortest.
const Function& ChooseFunction(const Recipe& recipe, int32_t most_tokens) {
  const Function* shortest = &recipe.code->functions.front();
  int32_t fewest = INT32_MAX;
  for (const Function* function : Shuffled(recipe.code->functions, &Function::name, recipe.seed)) {
    const auto lines = recipe.code->files[function->file].lines.begin();
    const int32_t tokens = recipe.count_tokens(absl::StrJoin(lines + function->begin, lines + function->end, "\n"));
    if (tokens <= most_tokens) return *function;
    if (tokens < fewest) {
      fewest = tokens;
      shortest = function;
    }
  }
  return *shortest;
}

struct Place {
  const File* file;
  size_t line;
};

// The function, with `recipe.units` other lines around it. The files form a ring in random order, so the first and the
// last are cut, and a long document shows files again. The function itself comes only once.
std::vector<Place> Surroundings(const Recipe& recipe, const Function& function) {
  const File* home = &recipe.code->files[function.file];
  std::vector<Place> ring;
  int64_t gap = 0;  // where the function was taken out
  for (const File* file : Shuffled(recipe.code->files, &File::path, recipe.seed)) {
    for (size_t line = 0; line < file->lines.size(); ++line) {
      if (file == home && line == function.begin) gap = std::ssize(ring);
      if (file != home || line < function.begin || line >= function.end) ring.push_back({file, line});
    }
  }
  std::vector<Place> places;
  const auto add_others = [&](int64_t from, int64_t to) {
    const int64_t size = std::ssize(ring);
    for (int64_t i = from; i < to && size > 0; ++i) places.push_back(ring[(i % size + size) % size]);
  };
  const int64_t before = int64_t{recipe.units} * TargetDepth(recipe) / 100;
  add_others(gap - before, gap);
  for (size_t line = function.begin; line < function.end; ++line) places.push_back({home, line});
  add_others(gap, gap + recipe.units - before);
  return places;
}

std::string Listing(const std::vector<Place>& places) {
  std::string text = "Here is code from a Python project.\n\n";
  const File* open = nullptr;
  for (const auto& [file, line] : places) {
    if (file != open || line == 0) {
      absl::StrAppend(&text, open == nullptr ? "" : "```\n\n", "File: ", file->path,
                      line == 0 ? "" : absl::StrCat(", from line ", line + 1), "\n```python\n");
      open = file;
    }
    absl::StrAppend(&text, file->lines[line], "\n");
  }
  return text + "```\n\n";
}

// The request names the function and its file, and quotes only its `def` line, which is no answer.
Script AskAbout(const Recipe& recipe, const Function& function, const char* verb, const std::string& details) {
  const auto& [path, lines] = recipe.code->files[function.file];
  const std::string signature(absl::StripAsciiWhitespace(lines[function.begin]));
  return {.turns = {absl::StrCat(Listing(Surroundings(recipe, function)), verb, " the function `", function.name,
                                 "` in ", path, ", which begins `", signature, "`. ", details)},
          .answers = function.own_lines,
          .target = absl::StrCat(function.name, " in ", path, ", at ", TargetDepth(recipe), "%")};
}

}  // namespace

// The new line is no answer, since the request holds it. Half of the output is left for it and for remarks.
Script CodeEdit(const Recipe& recipe) {
  return AskAbout(recipe, ChooseFunction(recipe, recipe.tokens / 2), "Edit",
                  "Add the line `print(\"called\")` at the start of its body, and keep every other line exactly as it "
                  "is. Reply with only the whole edited function.");
}

// The comments interrupt the copy, so the model must find its place again at each line. They take most of the output,
// and would overrun it as prose.
Script CodeReview(const Recipe& recipe) {
  return AskAbout(recipe, ChooseFunction(recipe, recipe.tokens / 4), "Review",
                  "Copy all of it exactly, and add a short `#` comment above every line that says what the line does. "
                  "Reply with only the commented function.");
}

}  // namespace sfi::eval
