// Lets Python tests take a schema along a request's whole path, but without a model: the grammar, its masks, and the
// reading and checking of the output. Reads one JSON request a line, and answers each with one line: {"result": ...} or
// {"error": ...}.
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "base/status_macros.h"
#include "server/core/grammar.h"
#include "server/core/output.h"
#include "tests/server/toy_model.h"
#include "worker/grammar/follower.h"
#include "worker/grammar/scoped_compilers.h"

namespace sfi {
namespace {

using Json = nlohmann::ordered_json;

class Probe {
 public:
  absl::StatusOr<Json> Answer(const Json& request) {
    const Json& op = request["op"];
    if (op == "vocabulary") return SetVocabulary(request["hex_tokens"]);
    if (op == "constrain") return Constrain(request);
    if (op == "write") return Write(request["text"].get<std::string>());
    return Sample(request["seed"].get<uint32_t>());
  }

 private:
  static constexpr int32_t kEnd = 0;

  absl::StatusOr<Json> SetVocabulary(const Json& hex_tokens) {
    tokens_ = {""};
    ids_.clear();
    for (const Json& hex : hex_tokens) {
      tokens_.push_back(absl::HexStringToBytes(hex.get<std::string>()));
      ids_[tokens_.back()] = static_cast<int32_t>(tokens_.size() - 1);
    }
    compiler_.emplace(tokens_, static_cast<int32_t>(tokens_.size()));
    return Json(true);
  }

  // Takes a `schema`, a `structural_tag`, or `tools` that must be called in the format `calls`.
  absl::StatusOr<Json> Constrain(const Json& fields) {
    const std::map<std::string, ToolFormat> formats = {
        {"hermes", ToolFormat::kHermes},   {"qwen3_coder", ToolFormat::kQwenXml},  {"llama3_json", ToolFormat::kLlama3},
        {"mistral", ToolFormat::kMistral}, {"mistral_list", ToolFormat::kMistral}, {"glm45", ToolFormat::kGlm},
        {"glm47", ToolFormat::kGlm},       {"gemma4", ToolFormat::kGemma}};
    GenerationRequest request;
    rules_ = {.tokenizer = &*model_.tokenizer, .end_tokens = {kToyEos}};
    if (fields.contains("tools")) {
      rules_.reply.tool_format = formats.at(fields["calls"].get<std::string>());
      rules_.reply.tools = std::make_shared<const Json>(fields["tools"]);
      request.prompt.content =
          ChatPrompt{.tools = rules_.reply.tools, .tool_choice = ToolChoice::kRequired, .parallel_tool_calls = false};
    } else {
      const bool is_tag = fields.contains("structural_tag");
      const char* field = is_tag ? "structural_tag" : "schema";
      request.constraint = {is_tag ? Constraint::Kind::kStructuralTag : Constraint::Kind::kJsonSchema, field,
                            fields[field].dump()};
    }
    SFI_ASSIGN_OR_RETURN(const ReplyGrammar grammar, MakeGrammar(request, rules_.reply));
    rules_.schemas = grammar.schemas;
    grammar_ = compiler_->Compile(grammar.spec.structural_tag, /*scope=*/"");
    return Json(grammar.spec.structural_tag);
  }

  // Writes a text with the longest tokens that fit it, and then ends the output.
  absl::StatusOr<Json> Write(const std::string& text) {
    constexpr size_t kLongestToken = 40;
    Follower follower(xgrammar::GrammarMatcher(*grammar_, std::vector{kEnd}));
    for (size_t at = 0;;) {
      size_t size = std::min(kLongestToken, text.size() - at);
      while (size > 0 && !ids_.contains(text.substr(at, size))) --size;
      const int32_t token = size == 0 ? kEnd : ids_[text.substr(at, size)];
      SFI_RETURN_IF_ERROR(Fill(follower, text.substr(0, at)));
      if (!MaskAllows(mask_.data(), token)) return Json{{"masked_at", at}};
      if (token == kEnd) return Finish(text);
      follower.Observe(token);
      at += size;
    }
  }

  // Draws tokens that the masks allow, often those that close something. Null if the output does not end soon.
  absl::StatusOr<Json> Sample(uint32_t seed) {
    constexpr int kMaxTokens = 200;
    std::mt19937 random(seed);
    Follower follower(xgrammar::GrammarMatcher(*grammar_, std::vector{kEnd}));
    std::string text;
    for (int step = 0; step < kMaxTokens; ++step) {
      SFI_RETURN_IF_ERROR(Fill(follower, text));
      std::vector<int32_t> allowed;
      std::vector<int32_t> closing;
      for (int32_t token = 0; token < std::ssize(tokens_); ++token) {
        if (!MaskAllows(mask_.data(), token)) continue;
        allowed.push_back(token);
        const std::string& bytes = tokens_[token];
        if (token == kEnd || bytes.find_first_of("\"]},") == 0 || bytes == "\n</parameter>" || bytes == "</arg_key>" ||
            bytes == "</arg_value>" || bytes == ":" || bytes == kGemmaQuote)
          closing.push_back(token);
      }
      const std::vector<int32_t>& choices = closing.empty() || random() % 2 == 0 ? allowed : closing;
      const int32_t token = choices[random() % choices.size()];
      if (token == kEnd) return Finish(text);
      follower.Observe(token);
      text += tokens_[token];
    }
    return Json();
  }

  absl::Status Fill(Follower& follower, const std::string& text) {
    mask_.resize(MaskWords(static_cast<int32_t>(tokens_.size())));
    const absl::Status status = follower.Fill({}, mask_).status;
    return status.ok() ? status : absl::InternalError(std::string(status.message()) + ", after " + text);
  }

  // What the client would get: `json`, which is the content or the call's arguments, or else a `failure`.
  Json Finish(const std::string& text) const {
    RequestUpdate update{.finish = FinishReason::kStop};
    for (const int32_t id : ByteTokens(text)) update.tokens.push_back({.token = id});
    update.tokens.push_back({.token = kToyEos});
    OutputBuilder output(rules_);
    output.Add(update);
    if (!output.failure().ok()) return {{"text", text}, {"failure", std::string(output.failure().message())}};
    const ReplyFields delta = Joined(output.Take().events);
    return {{"text", text}, {"json", delta.tool_calls.empty() ? delta.text : delta.tool_calls[0].arguments}};
  }

  const ServedModel model_ = ToyModel();
  std::vector<std::string> tokens_;
  std::map<std::string, int32_t> ids_;
  std::vector<uint32_t> mask_;
  std::optional<ScopedCompilers> compiler_;
  std::optional<xgrammar::CompiledGrammar> grammar_;
  OutputRules rules_;
};

}  // namespace
}  // namespace sfi

int main() {
  using Json = nlohmann::ordered_json;
  sfi::Probe probe;
  for (std::string line; std::getline(std::cin, line);) {
    Json answer = Json::object();
    try {
      const absl::StatusOr<Json> result = probe.Answer(Json::parse(line));
      answer[result.ok() ? "result" : "error"] = result.ok() ? *result : Json(std::string(result.status().message()));
    } catch (const std::exception& error) {
      answer["error"] = std::string("exception: ") + error.what();
    }
    std::cout << answer.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n' << std::flush;
  }
}
