#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/hub/hub_client.h"

namespace sfi {

// One model's part of the Hugging Face cache, which huggingface_hub and other servers may be using at the same time.
//
//   models--ORG--NAME/blobs/ETAG                the contents
//   models--ORG--NAME/snapshots/COMMIT/FILE     a link to a blob
//   models--ORG--NAME/refs/BRANCH               a commit
//   models--ORG--NAME/.no_exist/COMMIT/FILE     huggingface_hub's note that the commit has no such file
//   .locks/models--ORG--NAME/ETAG.lock          held with flock by whoever writes the blob
class ModelCache {
 public:
  ModelCache(const std::filesystem::path& cache, const std::string& model);

  std::filesystem::path Snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

  std::optional<std::string> CommitOf(const std::string& revision) const;
  absl::Status SetCommit(const std::string& revision, const std::string& commit) const;

  bool KnownAbsent(const std::string& commit, const std::string& name) const;

  // Puts the file in its commit's snapshot, downloading what is missing of it.
  absl::Status Add(HubClient& hub, const RemoteFile& file) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace sfi
