#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "common/generation.h"
#include "server/core/reply_schemas.h"
#include "server/parse/reply_parser.h"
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
  int32_t reasoning_tokens = 0;  // the reasoning's text, and the tags that lead up to it
};

// How a choice ended, if it succeeded.
struct Completion {
  FinishReason reason = FinishReason::kLength;                    // kStop or kLength
  std::variant<std::monostate, int32_t, std::string> stopped_by;  // a token or a stop string
  Usage usage;
  bool calls_tools = false;  // it stopped by itself, after making calls
};

// What one choice has generated since its last delta. Its strings are valid UTF-8.
struct OutputDelta {
  int32_t choice = 0;
  ReplyEvents events;
  std::vector<GeneratedToken> tokens;
  std::shared_ptr<const std::vector<int32_t>> prompt;  // in a choice's first delta, if the request asked
  Usage usage_so_far;
  std::optional<Completion> completion;

  // Events come only with tokens or with the completion.
  bool empty() const { return tokens.empty() && !completion; }
};

struct OutputRules {
  const Tokenizer* tokenizer = nullptr;  // without one there is no text
  bool continues_text = false;           // the output does not begin a new message
  bool skip_special_tokens = true;
  bool logprobs = false;
  std::vector<std::string> stop_strings;
  bool includes_stop = false;
  std::vector<int32_t> end_tokens;  // the model's own, as opposed to the request's stop tokens
  int32_t min_tokens = 0;
  int32_t forced_tokens = 0;
  int32_t prompt_tokens = 0;
  ReplyRules reply;
  std::shared_ptr<const ReplySchemas> schemas;  // may be null
  std::optional<int32_t> echoed_token;          // a prompt token to send before the output, for `echo`
  std::shared_ptr<const std::vector<int32_t>> returned_prompt;
};

// Turns a worker's tokens into a choice's ReplyEvents: it detokenizes, parses reasoning and calls, applies stop strings
// and checks schemas. It keeps the result until Take. One thread at a time may use it.
class OutputBuilder {
 public:
  explicit OutputBuilder(OutputRules rules);

  // Returns the tokens that count: none after a stop string. Must not be called once `completed`, or after a `failure`.
  std::span<const OutputToken> Add(const RequestUpdate& update);
  OutputDelta Take();

  const std::optional<FinishReason>& completed() const { return completed_; }
  // Not OK once the output has broken a schema. It then never completes, and the call at fault is never finished.
  const absl::Status& failure() const { return failure_; }
  bool has_untaken() const { return !delta_.empty(); }
  size_t untaken_bytes() const { return untaken_bytes_; }

 private:
  void AddToken(const OutputToken& token);
  std::string TextOf(int32_t token, Detokenizer& detokenizer) const;
  void AddText(const std::string& text);
  void Parse(std::string_view text);
  void EmitUntilStopString(ReplyEvents events);
  void Emit(ReplyEvent event);
  bool IsEndToken(int32_t token) const;
  bool Stopped() const { return answer_stops_.stopped() || markup_stops_.stopped(); }
  void CheckSchemas();
  void Complete(FinishReason reason, std::optional<int32_t> stop_token);

  std::optional<Detokenizer> detokenizer_;
  StopStringMatcher markup_stops_;  // those that hold a tag, such as </think>, apply to all that the model writes
  StopStringMatcher answer_stops_;  // the others apply to the content, and not to reasoning or calls
  ReplyParser parser_;
  OutputRules rules_;
  Usage usage_;
  OutputDelta delta_;
  int32_t emitted_tokens_ = 0;  // the output up to the latest event
  int32_t calls_ = 0;
  std::string call_id_;  // of the latest call
  size_t untaken_bytes_ = 0;
  std::optional<FinishReason> completed_;
  std::string answer_;  // all content so far, if it has a schema
  absl::Status failure_;
};

}  // namespace sfi
