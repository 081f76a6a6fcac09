#include "server/text/bpe/pipeline.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "server/text/bpe/nfc.h"

namespace sfi::bpe {
namespace {

std::string Apply(const Rewrite& rewrite, std::string_view text, bool at_text_start) {
  if (const auto* replace = std::get_if<Replace>(&rewrite)) {
    return absl::StrReplaceAll({text.data(), text.size()}, {{replace->from, replace->to}});
  }
  if (const auto* prepend = std::get_if<Prepend>(&rewrite)) {
    const bool skip = text.empty() || (prepend->unless_present && text.starts_with(prepend->prefix)) ||
                      (prepend->at_text_start_only && !at_text_start);
    return std::string(skip ? "" : prepend->prefix).append(text);
  }
  return ToNfc(text);
}

// Normalizes each run of one origin by itself, so that every byte of the result still has one origin.
TracedText NormalizeRuns(const std::vector<Rewrite>& normalizer, TracedText text, bool at_text_start) {
  for (const Rewrite& rewrite : normalizer) {
    text = text.MapRuns([&](std::string_view run) {
      const bool applies = run.data() == text.text().data() || !std::holds_alternative<Prepend>(rewrite);
      return applies ? Apply(rewrite, run, at_text_start) : std::string(run);
    });
  }
  return text;
}

// One call of Encode. Pieces go depth first, so none is stored. `at_start`: the piece begins the whole text.
class Encoding {
 public:
  Encoding(const Pipeline& pipeline, ScopedSegments segments, std::vector<int32_t>& ids)
      : pipeline_(pipeline), segments_(segments), ids_(ids) {}

  absl::Status Run(std::string_view text, const TracedText* source) {
    const AddedTokens& later_tokens = pipeline_.normalized_added_tokens;
    const auto pre_tokenize = [&](std::string_view piece, bool at_start) { return EncodeSegment(piece, at_start); };
    return CutAddedTokens(pipeline_.raw_added_tokens, text, source, true, [&](std::string_view raw, bool at_start) {
      if (source == nullptr || later_tokens.empty()) {
        return CutAddedTokens(later_tokens, pipeline_.Normalize(raw, at_start), nullptr, at_start, pre_tokenize);
      }
      const TracedText normalized = NormalizeRuns(pipeline_.normalizer, TracedText().Append(*source, raw), at_start);
      return CutAddedTokens(later_tokens, normalized.text(), &normalized, at_start, pre_tokenize);
    });
  }

 private:
  template <typename OnText>
  absl::Status CutAddedTokens(const AddedTokens& tokens, std::string_view text, const TracedText* source, bool at_start,
                              OnText on_text) {
    while (const std::optional<AddedTokens::Match> match = tokens.Find(text, source)) {
      SFI_RETURN_IF_ERROR(on_text(match->before, at_start));
      ids_.push_back(match->id);
      text = match->after;
      at_start = false;
    }
    return on_text(text, at_start);
  }

  absl::Status EncodeSegment(std::string_view text, bool at_start) {
    constexpr size_t kShortestCached = 128;
    if (segments_.cache == nullptr || text.size() < kShortestCached) return PreTokenize(0, text, at_start);
    std::string key = absl::StrCat(segments_.scope.size(), at_start ? "^" : ":", std::string(segments_.scope));
    key += text;
    if (segments_.cache->Find(key, ids_)) return absl::OkStatus();
    const size_t first = ids_.size();
    SFI_RETURN_IF_ERROR(PreTokenize(0, text, at_start));
    segments_.cache->Insert(std::move(key), std::span(ids_).subspan(first));
    return absl::OkStatus();
  }

  absl::Status PreTokenize(size_t step, std::string_view piece, bool at_start) {
    if (piece.empty()) return absl::OkStatus();
    if (step == pipeline_.pre_tokenizer.size()) {
      words_.Encode(piece, ids_);
      return absl::OkStatus();
    }
    if (const auto* rewrite = std::get_if<Rewrite>(&pipeline_.pre_tokenizer[step])) {
      return PreTokenize(step + 1, Apply(*rewrite, piece, at_start), at_start);
    }
    const auto& split = std::get<Split>(pipeline_.pre_tokenizer[step]);
    const auto pass_on = [&](size_t begin, size_t end) {
      return PreTokenize(step + 1, piece.substr(begin, end - begin), at_start && begin == 0);
    };
    using enum Split::Pieces;
    size_t begin = 0;  // of the next piece
    for (size_t done = 0; done < piece.size();) {
      SFI_ASSIGN_OR_RETURN(const std::optional<Regex::Match> found, split.regex.Find(piece, done, scratch_));
      const Regex::Match match = found.value_or(Regex::Match{piece.size(), piece.size()});
      if (split.pieces != kGapWithNextMatch) {
        if (split.pieces != kMatches) SFI_RETURN_IF_ERROR(pass_on(begin, match.begin));
        begin = match.begin;
      }
      if (split.pieces != kMatchWithNextGap) {
        if (split.pieces != kGaps) SFI_RETURN_IF_ERROR(pass_on(begin, match.end));
        begin = match.end;
      }
      done = match.end;
    }
    return pass_on(begin, piece.size());
  }

  const Pipeline& pipeline_;
  ScopedSegments segments_;
  std::vector<int32_t>& ids_;
  WordEncoder words_{pipeline_.model};
  Regex::Scratch scratch_;
};

}  // namespace

std::string Pipeline::Normalize(std::string_view text, bool at_text_start) const {
  std::string normalized(text);
  for (const Rewrite& rewrite : normalizer) normalized = Apply(rewrite, normalized, at_text_start);
  return normalized;
}

absl::Status Pipeline::Encode(std::string_view text, const TracedText* source, ScopedSegments segments,
                              std::vector<int32_t>& ids) const {
  return Encoding(*this, segments, ids).Run(text, source);
}

}  // namespace sfi::bpe
