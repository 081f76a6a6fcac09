#include "tools/eval/cases.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "server/parse/json_input.h"
#include "server/text/utf8.h"
#include "tools/eval/plan.h"
#include "tools/eval/writer.h"

namespace sfi::eval {
namespace {

using Json = nlohmann::ordered_json;

constexpr float kContinuationTemperature = 0.8F;  // a greedy continuation soon repeats itself
constexpr float kThinkingTemperature = 0.6F;      // so does greedy reasoning, which then never ends

SharedJson Share(Json json) { return std::make_shared<const Json>(std::move(json)); }

const char* RoleOf(size_t turn) { return turn % 2 == 0 ? "user" : "assistant"; }

// Calls and their results become the messages that an agent would send.
void UseToolMessages(const Script& script, Json& messages) {
  for (const size_t turn : script.calls) {
    const std::string id = absl::StrFormat("call%05d", turn);  // some templates insist on nine characters
    const Json call = {{"id", id}, {"type", "function"}, {"function", Json::parse(script.turns[turn])}};
    messages[turn] = {{"role", "assistant"}, {"content", ""}, {"tool_calls", Json::array({call})}};
    messages[turn + 1] = {{"role", "tool"}, {"tool_call_id", id}, {"content", script.turns[turn + 1]}};
  }
}

Prompt PromptOf(const ServedModel& model, Script script, bool thinks) {
  if (script.answers.empty()) return {.content = script.turns.front()};
  const bool is_begun = script.turns.size() % 2 == 0;
  // A model without a tool format gets tools, calls and results as ordinary text.
  const bool has_tools = !script.tools.empty() && model.tool_format != ToolFormat::kNone;
  if (!script.tools.empty() && !has_tools) {
    script.turns.front().insert(0, absl::StrCat("You can call these tools:\n", script.tools, "\n\n"));
  }
  Json messages = Json::array();
  std::string transcript;  // for a base model
  for (size_t i = 0; i < script.turns.size(); ++i) {
    messages.push_back({{"role", RoleOf(i)}, {"content", script.turns[i]}});
    absl::StrAppend(&transcript, i == 0 ? "" : "\n\n", RoleOf(i), ":\n", script.turns[i]);
  }
  if (!model.chat_template) return {.content = is_begun ? transcript : transcript + "\n\nassistant:\n"};
  if (has_tools) UseToolMessages(script, messages);
  return {.content = ChatPrompt{.messages = Share(std::move(messages)),
                                .tools = has_tools ? Share(Json::parse(script.tools)) : nullptr,
                                .template_kwargs = Share({{"enable_thinking", thinks}}),
                                .continue_final_message = is_begun}};
}

// Null counts as absent, as in exports that give every line every key.
const Json* Field(const Json& line, const char* key) {
  const auto found = line.find(key);
  return found == line.end() || found->is_null() ? nullptr : &*found;
}

bool IsSomeText(const Json& value) { return value.is_string() && !value.get_ref<const std::string&>().empty(); }

absl::StatusOr<Prompt> ReadPrompt(const Json& line) {
  const Json* text = Field(line, "prompt");
  const Json* messages = Field(line, "messages");
  if ((text == nullptr) == (messages == nullptr)) {
    return absl::InvalidArgumentError(R"(give exactly one of "prompt" and "messages")");
  }
  if (text != nullptr) {
    if (!IsSomeText(*text)) return absl::InvalidArgumentError(R"("prompt" must be text, and not empty)");
    return Prompt{.content = text->get<std::string>()};
  }
  ChatPrompt chat{.messages = Share(*messages)};
  if (const Json* tools = Field(line, "tools")) chat.tools = Share(*tools);
  if (const Json* kwargs = Field(line, "chat_template_kwargs")) chat.template_kwargs = Share(*kwargs);
  if (const Json* goes_on = Field(line, "continue_final_message")) {
    if (!goes_on->is_boolean()) return absl::InvalidArgumentError(R"("continue_final_message" must be true or false)");
    chat.continue_final_message = goes_on->get<bool>();
  }
  return Prompt{.content = std::move(chat)};
}

absl::Status ReadCase(const ServedModel& model, const std::string& text, Case& read) {
  SFI_RETURN_IF_ERROR(ValidateUtf8(text, "the line"));
  const absl::StatusOr<Json> line = ParseJsonObject(text, "the line");
  if (!line.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(line.status().message(), " (each line holds one whole object)"));
  }
  SFI_ASSIGN_OR_RETURN(const Prompt prompt, ReadPrompt(*line));
  SFI_ASSIGN_OR_RETURN(read.prompt, model.Encode(prompt));
  if (const Json* most = Field(*line, "max_tokens")) {
    const double tokens = most->is_number() ? most->get<double>() : 0;
    if (tokens < 1 || tokens > INT32_MAX || tokens != static_cast<int32_t>(tokens)) {
      return absl::InvalidArgumentError(R"("max_tokens" must be a whole number, at least 1)");
    }
    read.max_tokens = static_cast<int32_t>(tokens);
  }
  if (const Json* temperature = Field(*line, "temperature")) {
    const double value = temperature->is_number() ? temperature->get<double>() : -1;
    if (value != 0 && (value < 0.01 || value > 2)) {
      return absl::InvalidArgumentError(R"("temperature" must be 0, or a number from 0.01 to 2)");
    }
    read.temperature = static_cast<float>(value);
  }
  if (const Json* task = Field(*line, "task")) {
    if (!IsSomeText(*task) || *task == kAllTasks) {
      return absl::InvalidArgumentError(R"("task" must be a name, and not "all")");
    }
    read.task = task->get<std::string>();
  }
  if (const Json* expected = Field(*line, "expected")) {
    for (const Json& answer : *expected) {  // a string iterates as itself
      if (expected->is_object() || !IsSomeText(answer)) {
        return absl::InvalidArgumentError(R"("expected" must be a string or a list of strings, none of them empty)");
      }
      read.answers.push_back(answer.get<std::string>());
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Codebase> CodebaseFor(const Tokenizer& tokenizer, const std::vector<SourceFile>& files) {
  std::vector<SourceFile> plain;
  for (const SourceFile& file : files) {
    SFI_ASSIGN_OR_RETURN(const std::vector<int32_t> tokens,
                         tokenizer.Encode(file.path + "\n" + file.text, /*add_special_tokens=*/false));
    if (std::ranges::none_of(tokens, [&](int32_t token) { return tokenizer.IsSpecial(token); })) plain.push_back(file);
  }
  return Codebase::Index(plain);
}

absl::StatusOr<Case> GenerateCase(const ServedModel& model, const Task& task, const Codebase* code, int32_t seed,
                                  int32_t index, int32_t length, int32_t max_tokens) {
  SFI_ASSIGN_OR_RETURN(const Tokenizer* tokenizer, model.TokenizerFor("sfi eval"));
  Recipe recipe{.seed = HashText(NoiseKey(seed, index), task.name), .tokens = max_tokens, .code = code};
  recipe.count_tokens = [tokenizer](const std::string& text) {
    const auto tokens = tokenizer->Encode(text, /*add_special_tokens=*/false);
    return static_cast<int32_t>(tokens.ok() ? tokens->size() : text.size());
  };
  Case best{.task = task.name,
            .name = absl::StrCat(task.name, " ", index + 1),
            .max_tokens = max_tokens,
            .matching = task.matching,
            .thinks = task.thinks,
            .temperature = task.thinks ? kThinkingTemperature : 0,
            .seed = recipe.seed};

  // Each guess follows the line through the first size and the latest, which takes a few tries at any length.
  int64_t fits = 0;
  int64_t too_many = int64_t{length} + kFewestUnits + 1;
  int64_t shortest = 0;
  for (int64_t units = kFewestUnits;;) {
    recipe.units = static_cast<int32_t>(units);
    Script script = task.write(recipe);
    SFI_ASSIGN_OR_RETURN(std::vector<int32_t> prompt, model.Encode(PromptOf(model, script, task.thinks)));
    const int64_t size = std::ssize(prompt);
    if (units == kFewestUnits) shortest = size;
    if (shortest > length) {
      return absl::InvalidArgumentError(absl::StrCat(best.name, " needs a prompt of at least ", shortest,
                                                     " tokens, and has ", length, ": raise --length"));
    }
    (size <= length ? fits : too_many) = units;
    if (size <= length) {
      best.prompt = std::move(prompt);
      if (script.answers.empty()) {
        best.temperature = kContinuationTemperature;
        best.min_tokens = max_tokens;
      }
      best.answers = std::move(script.answers);
      best.target = std::move(script.target);
    }
    if (fits + 1 == too_many) return best;
    const int64_t guess =
        size > shortest ? kFewestUnits + (units - kFewestUnits) * (length - shortest) / (size - shortest) : 4 * units;
    units = std::clamp(guess, fits + 1, too_many - 1);
  }
}

absl::StatusOr<std::vector<Case>> ParsePromptFile(const ServedModel& model, const std::string& path,
                                                  const std::string& text, int32_t max_tokens, int32_t seed) {
  if (absl::StrContains(text, '\0')) {
    return absl::InvalidArgumentError(path + " has NUL bytes, as UTF-16 and compressed files do: save it as UTF-8");
  }
  const std::string with_newlines = absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
  std::vector<Case> cases;
  int64_t number = 0;
  for (const auto raw : absl::StrSplit(with_newlines, '\n')) {
    ++number;
    // Files that were joined have a byte order mark at each seam.
    const std::string line(absl::StripPrefix(raw, "\xEF\xBB\xBF"));
    if (absl::StripAsciiWhitespace(line).empty()) continue;
    Case read{.task = "prompts",
              .name = absl::StrCat(path, ":", number),
              .max_tokens = max_tokens,
              .seed = RandomBits(seed, number)};
    if (const absl::Status status = ReadCase(model, line, read); !status.ok()) {
      return absl::Status(status.code(), absl::StrCat(read.name, ": ", status.message()));
    }
    cases.push_back(std::move(read));
  }
  if (cases.empty()) return absl::InvalidArgumentError(path + " has no prompts");
  return cases;
}

}  // namespace sfi::eval
