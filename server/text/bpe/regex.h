#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

struct pcre2_real_code_8;
struct pcre2_real_match_context_8;
struct pcre2_real_match_data_8;

namespace sfi::bpe {

// A tokenizer.json pattern on PCRE2. Immutable; each thread brings its own Scratch.
class Regex {
 public:
  class Scratch {
   public:
    Scratch();

   private:
    friend class Regex;
    std::shared_ptr<pcre2_real_match_data_8> data_;
  };

  struct Match {
    size_t begin = 0;
    size_t end = 0;
  };

  static absl::StatusOr<Regex> Compile(std::string_view pattern, bool literal = false);

  // The first match that is not empty, at or after `from`. `text` must be valid UTF-8.
  absl::StatusOr<std::optional<Match>> Find(std::string_view text, size_t from, Scratch& scratch) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
  std::shared_ptr<pcre2_real_match_context_8> context_;
  bool jit_ = false;  // false where the system forbids executable memory
};

}  // namespace sfi::bpe
