#include "server/text/bpe/model.h"

#include <algorithm>
#include <functional>

#include "server/text/utf8.h"

namespace sfi::bpe {

int32_t Model::Find(std::string_view piece) const {
  const auto found = pieces.find(absl::string_view(piece.data(), piece.size()));
  return found == pieces.end() ? kNoToken : found->second;
}

void WordEncoder::AddSymbol(int32_t id) {
  if (id == kNoToken) {
    id = model_.unknown;
    if (id == kNoToken || (model_.fuse_unknown && !symbols_.empty() && symbols_.back().id == id)) return;
  }
  const auto index = static_cast<int32_t>(symbols_.size());
  symbols_.push_back({.id = id, .previous = index - 1, .next = index + 1});
}

void WordEncoder::SplitIntoSymbols(std::string_view word) {
  const auto byte_token = [&](char byte) { return model_.byte_tokens[static_cast<uint8_t>(byte)]; };
  symbols_.clear();
  if (model_.byte_level) {
    for (const char byte : word) AddSymbol(byte_token(byte));
    return;
  }
  for (size_t offset = 0; offset < word.size();) {
    const size_t start = offset;
    NextCodePoint(word, offset);
    const std::string_view character = word.substr(start, offset - start);
    const int32_t id = model_.Find(character);
    if (id == kNoToken && std::ranges::count(character, kNoToken, byte_token) == 0) {
      for (const char byte : character) AddSymbol(byte_token(byte));
    } else {
      AddSymbol(id);
    }
  }
}

void WordEncoder::QueueMerge(int32_t left) {
  Symbol& symbol = symbols_[left];
  symbol.merge.rank = kNoRank;
  if (symbol.next == std::ssize(symbols_)) return;
  const auto merge = model_.merges.find(Model::Pair(symbol.id, symbols_[symbol.next].id));
  if (merge == model_.merges.end()) return;
  symbol.merge = merge->second;
  queue_.push_back(uint64_t{symbol.merge.rank} << 32U | static_cast<uint32_t>(left));
  std::ranges::push_heap(queue_, std::greater());
}

void WordEncoder::Encode(std::string_view word, std::vector<int32_t>& ids) {
  if (const int32_t whole = model_.ignore_merges ? model_.Find(word) : kNoToken; whole != kNoToken) {
    ids.push_back(whole);
    return;
  }
  SplitIntoSymbols(word);
  const auto count = static_cast<int32_t>(symbols_.size());
  for (int32_t i = 0; i + 1 < count; ++i) QueueMerge(i);

  while (!queue_.empty()) {
    std::ranges::pop_heap(queue_, std::greater());
    const uint64_t entry = queue_.back();
    queue_.pop_back();
    const auto index = static_cast<int32_t>(entry & UINT32_MAX);
    Symbol& left = symbols_[index];
    if (left.merge.rank != entry >> 32U) continue;

    Symbol& right = symbols_[left.next];
    right.merge.rank = kNoRank;
    left.id = left.merge.result;
    left.next = right.next;
    if (left.next < count) symbols_[left.next].previous = index;
    QueueMerge(index);
    if (left.previous >= 0) QueueMerge(left.previous);
  }
  for (int32_t i = 0; i < count; i = symbols_[i].next) ids.push_back(symbols_[i].id);
}

}  // namespace sfi::bpe
