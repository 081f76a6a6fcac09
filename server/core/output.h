#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "common/generation.h"
#include "server/text/detokenizer.h"
#include "server/text/stop_strings.h"

namespace sfi {

struct GeneratedToken {
  int32_t id = 0;
  StepKind step = StepKind::kPrefill;
  std::optional<float> logprob;       // if the request asked
  std::optional<int32_t> sampled_id;  // if `id` was forced
  std::vector<TokenLogprob> top_logprobs;
};

struct Usage {
  int32_t prompt_tokens = 0;
  int32_t completion_tokens = 0;
  int32_t cached_tokens = 0;
  int32_t slow_steps = 0;
  int32_t fast_steps = 0;
};

// A successful ending.
struct Completion {
  FinishReason reason = FinishReason::kLength;                    // kStop or kLength
  std::variant<std::monostate, int32_t, std::string> stopped_by;  // a token or a stop string
  Usage usage;
};

// A stretch of one request's output.
struct OutputDelta {
  std::string text;  // valid UTF-8
  std::vector<GeneratedToken> tokens;
  std::optional<Completion> completion;

  bool empty() const { return text.empty() && tokens.empty() && !completion; }
};

struct OutputRules {
  const Tokenizer* tokenizer = nullptr;  // without one there is no text
  bool continues_text = false;           // the output does not begin a new message
  bool skip_special_tokens = true;
  bool logprobs = false;
  std::vector<std::string> stop_strings;
  int32_t min_tokens = 0;
  int32_t forced_tokens = 0;
  int32_t prompt_tokens = 0;
};

// Turns a worker's updates into what the client sees, and collects that until it is taken. One thread at a time.
class OutputBuilder {
 public:
  explicit OutputBuilder(OutputRules rules);

  // Returns the tokens that count: none after a stop string. Must not be called once `completed`.
  std::span<const OutputToken> Add(const RequestUpdate& update);
  OutputDelta Take();

  const std::optional<FinishReason>& completed() const { return completed_; }
  size_t untaken_bytes() const { return token_bytes_ + delta_.text.size(); }

 private:
  void AddToken(const OutputToken& token);
  void AddText(const std::string& text);
  void Complete(FinishReason reason, std::optional<int32_t> stop_token);

  std::optional<Detokenizer> detokenizer_;
  StopStringMatcher stop_strings_;
  OutputRules rules_;
  Usage usage_;
  OutputDelta delta_;
  size_t token_bytes_ = 0;
  std::optional<FinishReason> completed_;
};

}  // namespace sfi
