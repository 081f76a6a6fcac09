#include "server/text/tokenizer.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/status_context.h"
#include "base/status_macros.h"
#include "server/text/bpe/pipeline.h"
#include "server/text/detokenizer.h"
#include "server/text/text_util.h"
#include "server/text/utf8.h"

namespace sfi {
namespace {

// Positions are 32-bit, and normalization can triple a text.
constexpr size_t kMaxTextBytes = size_t{512} << 20U;

}  // namespace

struct Tokenizer::Impl : bpe::Pipeline {
  const Token& TokenOrEmpty(int32_t id) const {
    static const Token empty;
    return id >= 0 && id < std::ssize(tokens) ? tokens[id] : empty;
  }
};

Tokenizer::Tokenizer(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

absl::StatusOr<Tokenizer> Tokenizer::Load(const std::filesystem::path& model_dir, std::string_view chat_template) {
  const std::filesystem::path path = model_dir / "tokenizer.json";
  SFI_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  absl::StatusOr<Tokenizer> tokenizer = FromJson(text, chat_template);
  if (!tokenizer.ok()) return At(path.string(), tokenizer.status());
  return tokenizer;
}

absl::StatusOr<Tokenizer> Tokenizer::FromJson(std::string_view tokenizer_json, std::string_view chat_template) {
  SFI_ASSIGN_OR_RETURN(bpe::Pipeline pipeline, bpe::ParseTokenizerJson(tokenizer_json, chat_template));
  return Tokenizer(std::make_shared<const Impl>(Impl{std::move(pipeline)}));
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(std::string_view text, bool add_special_tokens,
                                                       const TracedText* source, ScopedSegments segments) const {
  if (text.size() > kMaxTextBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the text is longer than ", kMaxTextBytes, " bytes"));
  }
  SFI_RETURN_IF_ERROR(ValidateUtf8(text, "the text"));
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = impl_->leading_ids;
  SFI_RETURN_IF_ERROR(impl_->Encode(text, source, segments, ids));
  if (add_special_tokens) ids.insert(ids.end(), impl_->trailing_ids.begin(), impl_->trailing_ids.end());
  return ids;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  Detokenizer stream(*this, skip_special_tokens);
  std::string text;
  for (const int32_t id : ids) text += stream.Push(id);
  return text += stream.Finish();
}

int32_t Tokenizer::size() const { return static_cast<int32_t>(impl_->tokens.size()); }

std::string_view Tokenizer::TokenBytes(int32_t id) const { return impl_->TokenOrEmpty(id).bytes; }

bool Tokenizer::IsSpecial(int32_t id) const { return impl_->TokenOrEmpty(id).special; }

std::optional<int32_t> Tokenizer::FindToken(std::string_view text) const {
  if (const auto added = impl_->added_ids.find(std::string(text)); added != impl_->added_ids.end()) {
    return added->second;
  }
  const bpe::Model& model = impl_->model;
  // A SentencePiece vocabulary spells spaces and single bytes in its own way.
  int32_t id = model.Find(model.byte_level ? std::string(text)
                                           : absl::StrReplaceAll(std::string(text), {{" ", bpe::kSpaceMark}}));
  if (id == bpe::kNoToken && text.size() == 1) id = model.byte_tokens[static_cast<uint8_t>(text.front())];
  return id != bpe::kNoToken && TokenBytes(id) == text ? std::optional(id) : std::nullopt;
}

bool Tokenizer::strips_leading_space() const { return impl_->strips_leading_space; }

}  // namespace sfi
