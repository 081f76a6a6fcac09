#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/core/generation_defaults.h"
#include "server/core/request.h"
#include "server/core/server_options.h"
#include "server/text/chat_template.h"
#include "server/text/tokenizer.h"

namespace sfi {

// What the front end knows of the model. Constant while it is served, so any thread may read it.
struct ServedModel {
  // Leaves `limits` for the workers to decide.
  static absl::StatusOr<ServedModel> Load(const ServerOptions& options);

  // NOT_FOUND unless `name` is empty or served.
  absl::Status CheckName(const std::string& name) const;
  // INVALID_ARGUMENT, naming `field` and the index, for an id outside the vocabulary.
  absl::Status CheckTokens(const char* field, std::span<const int32_t> tokens) const;
  // Returns INVALID_ARGUMENT with the sentence that agent clients match to detect a context overflow, followed by
  // `detail`.
  absl::Status ContextOverflow(const std::string& detail) const;
  // FAILED_PRECONDITION, naming `feature`, without a tokenizer.
  absl::StatusOr<const Tokenizer*> TokenizerFor(const char* feature) const;

  // With `to_generate`, a text that is far too long for the context is refused before all of it has been tokenized.
  // With a `cache_salt`, it reuses what that salt's earlier prompts have had tokenized.
  absl::StatusOr<std::vector<int32_t>> Encode(const Prompt& prompt, bool to_generate = false,
                                              const std::string* cache_salt = nullptr) const;
  absl::StatusOr<std::string> Decode(std::span<const int32_t> tokens, bool skip_special_tokens) const;

  // For a request that brings none. With --seed, each run draws the same sequence.
  uint64_t DrawSeed() const;
  std::vector<std::string> PolicyNames() const;  // in the order of `policies`

  std::vector<std::string> names;
  std::string architecture;
  int32_t vocab_size = 0;
  WorkerLimits limits;
  GenerationDefaults defaults;  // its end_tokens are complete, sorted, unique and in the vocabulary
  NamedPolicies policies;
  std::string default_policy;
  std::optional<Tokenizer> tokenizer;
  std::shared_ptr<SegmentCache> segments;  // null without prefix caching
  std::optional<ChatTemplate> chat_template;
  SharedJson default_template_kwargs;  // may be null
  ToolFormat tool_format = ToolFormat::kNone;
  ReasoningFormat reasoning_format = ReasoningFormat::kNone;
  std::optional<uint32_t> seed;
  std::shared_ptr<std::atomic<uint64_t>> seeds_drawn = std::make_shared<std::atomic<uint64_t>>(0);
};

// A client's string as an error may quote it: escaped, and cut short.
std::string Quoted(const std::string& text);

}  // namespace sfi
