#include "server/responses/store.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "server/core/served_model.h"

namespace sfi::responses {
namespace {

constexpr size_t kNodeBytes = 64;  // about what a container and the allocator add to an element

}  // namespace

size_t ResponseStore::PieceHash::operator()(const rest::Piece& piece) const {
  return absl::HashOf(piece.kind, piece.text, piece.call_id, piece.name);
}

size_t ResponseStore::Entry::bytes() const {
  return sizeof(Entry) + 2 * (kNodeBytes + id.size()) + body.capacity() + sizeof(void*) * pieces.capacity();
}

void ResponseStore::Put(int32_t key, const std::string& id, std::string body, rest::Conversation input,
                        const rest::Conversation& output) {
  Entry entry{.id = id, .body = std::move(body), .first_output = input.size()};
  input.insert(input.end(), output.begin(), output.end());
  entry.pieces.reserve(input.size());

  const std::lock_guard lock(mutex_);
  Shelf& shelf = shelves_[key];
  for (const rest::Piece& piece : input) {
    Pieces::value_type& held = *shelf.pieces.try_emplace(piece).first;  // a copy has no spare capacity
    if (held.second++ == 0) shelf.bytes += kNodeBytes + piece.bytes();
    entry.pieces.push_back(&held);
  }
  shelf.bytes += entry.bytes();
  shelf.by_id[id] = shelf.entries.insert(shelf.entries.end(), std::move(entry));
  while (HeldBytes() > capacity_) {
    Shelf& fullest = std::ranges::max_element(shelves_, {}, [](const auto& each) { return each.second.bytes; })->second;
    Remove(fullest, fullest.entries.begin());
  }
}

bool ResponseStore::Erase(int32_t key, const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (Use(key, id) == nullptr) return false;
  Remove(shelves_[key], shelves_[key].by_id[id]);
  return true;
}

std::optional<std::string> ResponseStore::Body(int32_t key, const std::string& id) {
  const std::lock_guard lock(mutex_);
  const Entry* entry = Use(key, id);
  return entry != nullptr ? std::optional(entry->body) : std::nullopt;
}

std::optional<rest::Conversation> ResponseStore::ConversationOf(int32_t key, const std::string& id) {
  const std::lock_guard lock(mutex_);
  const Entry* entry = Use(key, id);
  if (entry == nullptr) return std::nullopt;
  rest::Conversation conversation;
  for (const Pieces::value_type* held : entry->pieces) conversation.push_back(held->first);
  return conversation;
}

std::optional<rest::Piece> ResponseStore::OutputItem(int32_t key, const std::string& id, size_t index) {
  const std::lock_guard lock(mutex_);
  const Entry* entry = Use(key, id);
  if (entry == nullptr || index >= entry->pieces.size() - entry->first_output) return std::nullopt;
  return entry->pieces[entry->first_output + index]->first;
}

size_t ResponseStore::bytes() const {
  const std::lock_guard lock(mutex_);
  return HeldBytes();
}

const ResponseStore::Entry* ResponseStore::Use(int32_t key, const std::string& id) {
  Shelf& shelf = shelves_[key];
  const auto found = shelf.by_id.find(id);
  if (found == shelf.by_id.end()) return nullptr;
  shelf.entries.splice(shelf.entries.end(), shelf.entries, found->second);
  return &*found->second;
}

void ResponseStore::Remove(Shelf& shelf, std::list<Entry>::iterator entry) {
  for (Pieces::value_type* held : entry->pieces) {
    if (--held->second > 0) continue;
    shelf.bytes -= kNodeBytes + held->first.bytes();
    shelf.pieces.erase(shelf.pieces.find(held->first));
  }
  shelf.bytes -= entry->bytes();
  shelf.by_id.erase(entry->id);
  shelf.entries.erase(entry);
}

size_t ResponseStore::HeldBytes() const {
  size_t bytes = 0;
  for (const auto& [key, shelf] : shelves_) bytes += shelf.bytes;
  return bytes;
}

std::string ItemId(const char* prefix, const std::string& response_id, size_t index) {
  return absl::StrCat(prefix, response_id.substr(response_id.find('_')), "_", index);
}

std::optional<rest::Piece> FindItem(ResponseStore& store, int32_t key, const std::string& item_id) {
  const std::vector<std::string> parts = absl::StrSplit(item_id, absl::MaxSplits('_', 2));
  size_t index = 0;
  if (parts.size() != 3 || !absl::SimpleAtoi(parts[2], &index)) return std::nullopt;
  return store.OutputItem(key, "resp_" + parts[1], index);
}

std::string NotStored(const char* what, const std::string& id) {
  return absl::StrCat(
      what, " ", Quoted(id),
      " was not found. A response is kept only with `store`, for its own API key, in the memory of the "
      "server that made it, and until newer ones need the room. Send the whole conversation as `input`");
}

}  // namespace sfi::responses
