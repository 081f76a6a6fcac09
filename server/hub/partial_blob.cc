#include "server/hub/partial_blob.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/check.h"
#include "common/status_macros.h"
#include "server/hub/download_progress.h"

namespace sfi {
namespace {

absl::Status CheckRoom(const File& file, int64_t needed) {
  struct statvfs disk {};
  // Some network file systems report no size at all.
  if (fstatvfs(file.descriptor(), &disk) != 0 || disk.f_blocks == 0) return absl::OkStatus();
  const auto available = static_cast<int64_t>(disk.f_bavail * disk.f_frsize);
  if (needed <= available) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("it needs ", FormatBytes(needed), " and the disk of ",
                                                   file.path().parent_path().string(), " has ", FormatBytes(available),
                                                   " free: make room, or set HF_HOME to a folder on another disk"));
}

}  // namespace

PartialBlob::PartialBlob(std::filesystem::path path, RemoteFile remote, File file)
    : path_(std::move(path)), remote_(std::move(remote)), file_(std::move(file)) {
  StartHash();
}

absl::StatusOr<PartialBlob> PartialBlob::Open(const std::filesystem::path& path, const RemoteFile& remote) {
  SFI_RETURN_IF_ERROR(CreateParentFolders(path));
  SFI_ASSIGN_OR_RETURN(File file, File::Open(path.string() + ".incomplete", O_RDWR | O_CREAT | O_APPEND));
  PartialBlob blob(path, remote, std::move(file));
  while (true) {
    SFI_ASSIGN_OR_RETURN(const std::string_view bytes, blob.file_.Read());
    if (bytes.empty()) break;
    blob.Count(bytes);
  }
  if (blob.size_ > remote.size) SFI_RETURN_IF_ERROR(blob.Clear());
  SFI_RETURN_IF_ERROR(CheckRoom(blob.file_, remote.size - blob.size_));
  return blob;
}

void PartialBlob::StartHash() {
  const bool git_blob = remote_.etag.size() == 40;
  if (!(git_blob || remote_.etag.size() == 64) || !std::ranges::all_of(remote_.etag, absl::ascii_isxdigit)) return;
  hash_.reset(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  SFI_CHECK(EVP_DigestInit_ex(hash_.get(), git_blob ? EVP_sha1() : EVP_sha256(), nullptr) == 1);
  if (git_blob) {
    const std::string header = absl::StrCat("blob ", remote_.size);
    EVP_DigestUpdate(hash_.get(), header.c_str(), header.size() + 1);  // with its NUL
  }
}

void PartialBlob::Count(std::string_view bytes) {
  size_ += static_cast<int64_t>(bytes.size());
  if (hash_) EVP_DigestUpdate(hash_.get(), bytes.data(), bytes.size());
}

bool PartialBlob::HashMatches() {
  if (!hash_) return true;
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned int length = 0;
  EVP_DigestFinal_ex(hash_.get(), digest, &length);
  return absl::EqualsIgnoreCase(absl::BytesToHexString({reinterpret_cast<const char*>(digest), length}), remote_.etag);
}

absl::Status PartialBlob::Clear() {
  if (ftruncate(file_.descriptor(), 0) != 0) return FileError("write", file_.path(), errno);
  size_ = 0;
  StartHash();
  return absl::OkStatus();
}

absl::Status PartialBlob::Write(int64_t position, std::string_view bytes) {
  if (position == 0) SFI_RETURN_IF_ERROR(Clear());
  SFI_CHECK(position == size_);
  if (static_cast<int64_t>(bytes.size()) > remote_.size - size_) {
    SFI_RETURN_IF_ERROR(Clear());
    return absl::DataLossError(absl::StrCat("more came than the ", remote_.size, " bytes that the hub announced"));
  }
  SFI_RETURN_IF_ERROR(file_.Write(bytes));
  Count(bytes);
  return absl::OkStatus();
}

absl::Status PartialBlob::Commit() {
  if (size_ < remote_.size) {
    return absl::UnavailableError(absl::StrCat("it ended after ", size_, " of ", remote_.size, " bytes"));
  }
  if (!HashMatches()) {
    SFI_RETURN_IF_ERROR(Clear());
    return absl::DataLossError(absl::StrCat("what came does not have the hash ", remote_.etag));
  }
  // Without the flush, a power cut could leave the final name on a file with holes.
  if (fsync(file_.descriptor()) != 0 || rename(file_.path().c_str(), path_.c_str()) != 0) {
    return FileError("write", path_, errno);
  }
  return absl::OkStatus();
}

}  // namespace sfi
