#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

// File operations whose errors name the file and the cause.
namespace sfi {

// Follows links.
bool IsFile(const std::filesystem::path& path);

// Pipes too.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

absl::Status CreateParentFolders(const std::filesystem::path& path);

// Readers see the old contents or the new, never a part.
absl::Status ReplaceFile(const std::filesystem::path& path, std::string_view contents);
absl::Status ReplaceWithLink(const std::filesystem::path& path, const std::filesystem::path& target);

// "cannot `action` `path`: " and the meaning of `error_number`.
absl::Status FileError(std::string_view action, const std::filesystem::path& path, int error_number);

// An open file, closed with this object.
class File {
 public:
  static absl::StatusOr<File> Open(const std::filesystem::path& path, int flags);
  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  const std::filesystem::path& path() const { return path_; }

  // The next bytes, which last until the next call; none at the end.
  absl::StatusOr<std::string_view> Read();
  absl::Status Write(std::string_view bytes);

 private:
  File(std::filesystem::path path, int descriptor);

  std::filesystem::path path_;
  int descriptor_;
  std::string buffer_;
};

}  // namespace sfi
