// Reads tokenizer.json into a Pipeline.
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "server/text/bpe/pipeline.h"
#include "server/text/text_util.h"
#include "server/text/utf8.h"

namespace sfi::bpe {
namespace {

using Json = nlohmann::json;

constexpr int64_t kMaxTokens = 1 << 22;
constexpr size_t kMaxSteps = 64;  // of one Sequence, nested ones included
// What "use_regex" stands for: GPT-2's pattern.
constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

absl::Status Unsupported(const std::string& what) { return absl::UnimplementedError(what + " is not supported"); }

// A field that may be absent or null.
const Json& Optional(const Json& object, const char* key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

template <typename T>
T FieldOr(const Json& object, const char* key, T fallback) {
  const Json& field = Optional(object, key);
  return field.is_null() ? std::move(fallback) : field.get<T>();
}

const std::string& Text(const Json& json) { return json.get_ref<const std::string&>(); }
const std::string& Type(const Json& json) { return Text(json.at("type")); }

absl::StatusOr<int32_t> Id(const Json& json) {
  if (!json.is_number_integer()) return absl::InvalidArgumentError("an id is not a whole number");
  const auto id = json.get<int64_t>();
  if (id < 0 || id >= kMaxTokens) return absl::InvalidArgumentError(absl::StrCat("the id ", id, " is out of range"));
  return static_cast<int32_t>(id);
}

// A component's steps, with each Sequence, whose list is under `key`, opened up.
absl::StatusOr<std::vector<const Json*>> Steps(const Json& component, const char* key) {
  std::vector<const Json*> steps;
  std::vector<const Json*> pending;
  if (!component.is_null()) pending.push_back(&component);
  while (!pending.empty()) {
    const Json* next = pending.back();
    pending.pop_back();
    if (Type(*next) == "Sequence") {
      const Json& parts = next->at(key);
      for (auto part = parts.rbegin(); part != parts.rend(); ++part) pending.push_back(&*part);
    } else {
      steps.push_back(next);
    }
  }
  if (steps.size() > kMaxSteps) return Unsupported(absl::StrCat("a list of more than ", kMaxSteps, " ", key));
  return steps;
}

// Byte-level vocabularies spell printable Latin-1 bytes as themselves, and the others, in order, from U+0100 on.
std::optional<std::string> ByteLevelBytes(std::string_view spelling) {
  static const std::vector<int> byte_of = [] {
    std::vector<int> table(256, -1);
    for (int byte = 0; byte < 256; ++byte) {
      if ((byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD)) {
        table[byte] = byte;
      } else {
        table.push_back(byte);
      }
    }
    return table;
  }();
  std::string bytes;
  for (size_t offset = 0; offset < spelling.size();) {
    const int32_t code_point = NextCodePoint(spelling, offset);
    if (code_point < 0 || code_point >= std::ssize(byte_of) || byte_of[code_point] < 0) return std::nullopt;
    bytes += static_cast<char>(byte_of[code_point]);
  }
  return bytes;
}

std::string FallbackSpelling(int byte) { return absl::StrFormat("<0x%02X>", byte); }

absl::StatusOr<Split::Pieces> PiecesOfSplit(const std::string& behavior, bool invert) {
  using enum Split::Pieces;
  if (behavior == "Isolated") return kBoth;
  if (behavior == "Removed") return invert ? kMatches : kGaps;
  if (behavior == "MergedWithPrevious") return invert ? kMatchWithNextGap : kGapWithNextMatch;
  if (behavior == "MergedWithNext") return invert ? kGapWithNextMatch : kMatchWithNextGap;
  return Unsupported("the Split behavior " + behavior);
}

class Reader {
 public:
  explicit Reader(std::string_view chat_template) : chat_template_(chat_template) {}

  absl::StatusOr<Pipeline> Read(const Json& root) && {
    const Json& model = root.at("model");
    // Old files give no type.
    const auto type = FieldOr<std::string>(model, "type", model.contains("merges") ? "BPE" : "(unnamed)");
    if (type != "BPE") return Unsupported("the tokenizer model " + type);

    SFI_RETURN_IF_ERROR(ForEachStep(Optional(root, "normalizer"), "normalizers", &Reader::ReadNormalizer));
    SFI_RETURN_IF_ERROR(ForEachStep(Optional(root, "pre_tokenizer"), "pretokenizers", &Reader::ReadPreTokenizer));
    SFI_RETURN_IF_ERROR(ReadDecoder(Optional(root, "decoder")));
    SFI_RETURN_IF_ERROR(ReadVocabulary(model));
    SFI_RETURN_IF_ERROR(ReadMerges(model.at("merges")));
    for (const Json& token : Optional(root, "added_tokens")) SFI_RETURN_IF_ERROR(ReadAddedToken(token));
    KeepMarkersOutOfWords();
    SFI_RETURN_IF_ERROR(ForEachStep(Optional(root, "post_processor"), "processors", &Reader::ReadPostProcessor));
    return std::move(out_);
  }

 private:
  absl::Status ForEachStep(const Json& component, const char* key, absl::Status (Reader::*read)(const Json&)) {
    SFI_ASSIGN_OR_RETURN(const std::vector<const Json*> steps, Steps(component, key));
    for (const Json* step : steps) SFI_RETURN_IF_ERROR((this->*read)(*step));
    return absl::OkStatus();
  }

  absl::Status ReadNormalizer(const Json& step) {
    const std::string& type = Type(step);
    if (type == "NFC") {
      out_.normalizer.emplace_back(Nfc{});
    } else if (type == "Prepend") {
      out_.normalizer.emplace_back(Prepend{Text(step.at("prepend"))});
    } else if (type == "Replace") {
      if (!step.at("pattern").contains("String")) return Unsupported("the normalizer Replace with a regex");
      out_.normalizer.emplace_back(Replace{Text(step.at("pattern").at("String")), Text(step.at("content"))});
    } else {
      return Unsupported("the normalizer " + type);
    }
    return absl::OkStatus();
  }

  absl::Status AddSplit(absl::StatusOr<Regex> regex, Split::Pieces pieces = Split::Pieces::kBoth) {
    if (regex.ok()) out_.pre_tokenizer.emplace_back(Split{*regex, pieces});
    return regex.status();
  }

  absl::Status ReadPreTokenizer(const Json& step) {
    const std::string& type = Type(step);
    if (out_.model.byte_level) return Unsupported("the pre-tokenizer " + type + " after ByteLevel");
    if (type == "ByteLevel") {
      out_.model.byte_level = true;
      if (FieldOr(step, "add_prefix_space", true)) out_.pre_tokenizer.emplace_back(Prepend{" ", true});
      return FieldOr(step, "use_regex", true) ? AddSplit(Regex::Compile(kByteLevelPattern)) : absl::OkStatus();
    }
    if (type == "Digits") {
      return AddSplit(Regex::Compile(FieldOr(step, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)"));
    }
    if (type == "Split") {
      SFI_ASSIGN_OR_RETURN(const Split::Pieces pieces,
                           PiecesOfSplit(Text(step.at("behavior")), FieldOr(step, "invert", false)));
      const bool literal = step.at("pattern").contains("String");
      return AddSplit(Regex::Compile(Text(step.at("pattern").at(literal ? "String" : "Regex")), literal), pieces);
    }
    if (type == "Metaspace") {
      if (Text(step.at("replacement")) != kSpaceMark) return Unsupported("Metaspace with this replacement");
      out_.pre_tokenizer.emplace_back(Replace{" ", kSpaceMark});
      if (const std::string scheme = PrependScheme(step); scheme != "never") {
        out_.pre_tokenizer.emplace_back(Prepend{kSpaceMark, true, scheme == "first"});
      }
      if (!FieldOr(step, "split", true)) return absl::OkStatus();
      return AddSplit(Regex::Compile(absl::StrCat(kSpaceMark, "[^", kSpaceMark, "]*")));
    }
    return Unsupported("the pre-tokenizer " + type);
  }

  static std::string PrependScheme(const Json& step) {
    return FieldOr(step, "add_prefix_space", true) ? FieldOr<std::string>(step, "prepend_scheme", "always") : "never";
  }

  // Decoding is a table of bytes, so only the two chains that amount to one are taken.
  absl::Status ReadDecoder(const Json& decoder) {
    SFI_ASSIGN_OR_RETURN(const std::vector<const Json*> steps, Steps(decoder, "decoders"));
    std::string chain;
    for (const Json* step : steps) {
      std::string name = Type(*step);
      const bool other_replace = name == "Replace" && (Optional(step->at("pattern"), "String") != kSpaceMark ||
                                                       Text(step->at("content")) != " ");
      const bool other_strip =
          name == "Strip" && (Text(step->at("content")) != " " || step->at("start") != 1 || step->at("stop") != 0);
      if (other_replace || other_strip) name += " with these settings";
      absl::StrAppend(&chain, chain.empty() ? "" : ", ", name);
    }
    out_.strips_leading_space = chain == "Replace, ByteFallback, Fuse, Strip";
    const bool sentence_piece = out_.strips_leading_space || chain == "Replace, ByteFallback, Fuse";
    if (out_.model.byte_level ? chain == "ByteLevel" : sentence_piece) return absl::OkStatus();
    return Unsupported(absl::StrCat("the decoder [", chain, "] ", out_.model.byte_level ? "with" : "without",
                                    " the ByteLevel pre-tokenizer"));
  }

  Pipeline::Token& TokenAt(int32_t id) {
    if (id >= std::ssize(out_.tokens)) out_.tokens.resize(id + 1);
    return out_.tokens[id];
  }

  int32_t FindSpelling(const std::string& spelling) const {
    const auto found = id_by_spelling_.find(spelling);
    return found == id_by_spelling_.end() ? kNoToken : found->second;
  }

  absl::Status ReadVocabulary(const Json& json) {
    if (FieldOr(json, "dropout", 0.0) != 0) return Unsupported("BPE dropout");
    for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
      if (!FieldOr<std::string>(json, affix, "").empty()) return Unsupported(affix);
    }
    Model& model = out_.model;
    const auto& vocabulary = json.at("vocab").get_ref<const Json::object_t&>();
    model.pieces.reserve(vocabulary.size());
    id_by_spelling_.reserve(vocabulary.size());
    for (const auto& [spelling, id_json] : vocabulary) {
      SFI_ASSIGN_OR_RETURN(const int32_t id, Id(id_json));
      id_by_spelling_.emplace(spelling, id);
      const std::optional<std::string> piece = model.byte_level ? ByteLevelBytes(spelling) : spelling;
      if (piece) model.pieces.emplace(*piece, id);
      TokenAt(id).bytes = Decoded(piece.value_or(spelling));
    }

    const bool byte_fallback = FieldOr(json, "byte_fallback", false);
    for (int byte = 0; byte < 256; ++byte) {
      const std::string bytes(1, static_cast<char>(byte));
      const int32_t id = model.Find(model.byte_level ? bytes : FallbackSpelling(byte));
      if (id != kNoToken) TokenAt(id).bytes = bytes;
      if (id == kNoToken && model.byte_level && byte_fallback) return Unsupported("byte_fallback with ByteLevel");
      model.byte_tokens[byte] = model.byte_level || byte_fallback ? id : kNoToken;
    }
    if (const Json& unknown = Optional(json, "unk_token"); !unknown.is_null()) {
      model.unknown = FindSpelling(Text(unknown));
    }
    model.fuse_unknown = FieldOr(json, "fuse_unk", false);
    model.ignore_merges = FieldOr(json, "ignore_merges", false);
    return absl::OkStatus();
  }

  std::string Decoded(const std::string& piece) const {
    return out_.model.byte_level ? piece : absl::StrReplaceAll(piece, {{kSpaceMark, " "}});
  }

  absl::Status ReadMerges(const Json& merges) {
    out_.model.merges.reserve(merges.size());
    uint32_t rank = 0;
    for (const Json& merge : merges) {
      std::string left;
      std::string right;
      if (merge.is_string()) {
        const std::string& both = Text(merge);
        if (both.starts_with("#version")) continue;
        const size_t space = both.find(' ');
        left = both.substr(0, space);
        if (space != std::string::npos) right = both.substr(space + 1);
      } else {
        left = Text(merge.at(0));
        right = Text(merge.at(1));
      }
      const std::array ids = {FindSpelling(left), FindSpelling(right), FindSpelling(left + right)};
      if (std::ranges::count(ids, kNoToken) > 0) {
        return absl::InvalidArgumentError(absl::StrCat("the merge of \"", left, "\" and \"", right,
                                                       "\" needs a token that is not in the vocabulary"));
      }
      out_.model.merges[Model::Pair(ids[0], ids[1])] = {rank++, ids[2]};
      if (!out_.model.byte_level) out_.model.AddSeam(left, right);
    }
    return absl::OkStatus();
  }

  Origin LeastTrustedFor(std::string_view content, bool special) const {
    // DeepSeek's models, and many fine-tunes, mark turns with tokens that their files do not call special.
    const bool has_bars = content.starts_with("<|") || content.starts_with("<｜") || content.ends_with("|>");
    if (special || (has_bars && chat_template_.find(content) != std::string_view::npos)) return Origin::kTemplate;
    // Some vocabularies add runs of white space, which mean nothing but their text. SentencePiece spells a space ▁.
    const auto is_blank = [](int32_t code_point) { return IsWhiteSpace(code_point) || code_point == U'▁'; };
    return DropLeading(content, is_blank).empty() ? Origin::kToolResult : Origin::kCaller;
  }

  // An added token may be in the vocabulary too. Where its text was not cut out, BPE must not put it together again.
  void KeepMarkersOutOfWords() {
    absl::erase_if(out_.model.pieces, [&](const auto& piece) { return markers_.contains(piece.second); });
    absl::erase_if(out_.model.merges, [&](const auto& merge) { return markers_.contains(merge.second.result); });
  }

  absl::Status ReadAddedToken(const Json& json) {
    const std::string& content = Text(json.at("content"));
    if (FieldOr(json, "single_word", false)) return Unsupported("single_word, on the added token " + content + ",");
    SFI_ASSIGN_OR_RETURN(const int32_t id, Id(json.at("id")));
    const bool special = FieldOr(json, "special", false);
    const AddedTokens::Token token{id, FieldOr(json, "lstrip", false), FieldOr(json, "rstrip", false),
                                   LeastTrustedFor(content, special)};
    if (FieldOr(json, "normalized", !special)) {
      out_.normalized_added_tokens.Add(out_.Normalize(content, true), token);
    } else {
      out_.raw_added_tokens.Add(content, token);
    }
    // Outside ASCII, a vocabulary's spelling may stand for other text, which must keep its id.
    const bool spells_itself = content.size() > 1 && std::ranges::all_of(content, absl::ascii_isgraph);
    if (token.least_trusted == Origin::kTemplate || spells_itself) markers_.insert(id);
    TokenAt(id) = {Decoded(content), special};
    out_.added_ids[content] = id;
    return absl::OkStatus();
  }

  absl::Status ReadPostProcessor(const Json& step) {
    if (Type(step) == "ByteLevel") return absl::OkStatus();  // it changes offsets only
    if (Type(step) != "TemplateProcessing") return Unsupported("the post-processor " + Type(step));
    std::vector<int32_t> leading;
    std::vector<int32_t>* side = &leading;
    for (const Json& item : step.at("single")) {
      if (item.contains("Sequence")) {
        if (side != &leading) return Unsupported("a post-processor that repeats the text");
        side = &out_.trailing_ids;
        continue;
      }
      for (const Json& id_json : step.at("special_tokens").at(Text(item.at("SpecialToken").at("id"))).at("ids")) {
        SFI_ASSIGN_OR_RETURN(const int32_t id, Id(id_json));
        if (id >= std::ssize(out_.tokens)) {
          return absl::InvalidArgumentError(absl::StrCat("the post-processor's id ", id, " is not in the vocabulary"));
        }
        side->push_back(id);
      }
    }
    out_.leading_ids.insert(out_.leading_ids.begin(), leading.begin(), leading.end());
    return absl::OkStatus();
  }

  std::string_view chat_template_;
  Pipeline out_;
  absl::flat_hash_set<int32_t> markers_;  // the added tokens that only their own text may make
  absl::flat_hash_map<absl::string_view, int32_t> id_by_spelling_;  // the keys live in the document
};

}  // namespace

absl::StatusOr<Pipeline> ParseTokenizerJson(std::string_view text, std::string_view chat_template) {
  try {
    return Reader(chat_template).Read(Json::parse(text));
  } catch (const Json::exception& error) {
    return absl::InvalidArgumentError("not a valid tokenizer file: " + ReplaceInvalidUtf8(error.what()));
  }
}

}  // namespace sfi::bpe
