#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/hub/files.h"
#include "server/hub/hub_client.h"

struct evp_md_ctx_st;

namespace sfi {

// A file on its way into the cache. It grows under another name, which outlives the process, and takes `path` only
// when it is whole and its hash is right. The caller holds the blob's lock.
class PartialBlob {
 public:
  // Keeps what an earlier download left.
  static absl::StatusOr<PartialBlob> Open(const std::filesystem::path& path, const RemoteFile& remote);

  int64_t size() const { return size_; }

  // `position` is size(), or zero to start again.
  absl::Status Write(int64_t position, std::string_view bytes);

  // DataLoss, with the bytes dropped, if they are not the hub's.
  absl::Status Commit();

 private:
  PartialBlob(std::filesystem::path path, RemoteFile remote, File file);

  void StartHash();
  void Count(std::string_view bytes);
  bool HashMatches();
  absl::Status Clear();

  std::filesystem::path path_;
  RemoteFile remote_;
  File file_;
  int64_t size_ = 0;
  std::shared_ptr<evp_md_ctx_st> hash_;  // null if the ETag is no hash that we know
};

}  // namespace sfi
