#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "server/text/jinja/value.h"

namespace sfi {

// What a model folder says about chat. A template that is absent is empty.
struct ChatFiles {
  std::string default_template;
  std::string tool_use_template;  // takes the default's place when there are tools
  jinja::Dict special_tokens;     // "bos_token" and the like, to their text
};

absl::StatusOr<ChatFiles> ReadChatFiles(const std::filesystem::path& model_dir);

}  // namespace sfi
