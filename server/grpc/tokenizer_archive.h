#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/core/server_options.h"

namespace sfi {

struct TokenizerArchive {
  std::string zip;
  std::string sha256;  // in hexadecimal
};

// The files from which a gateway rebuilds the model's text handling, with --chat-template in place of the model's own.
// The same files give the same bytes.
absl::StatusOr<TokenizerArchive> PackTokenizer(const ServerOptions& options);

}  // namespace sfi
