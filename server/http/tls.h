#pragma once

#include <openssl/ssl.h>

#include "absl/status/status.h"
#include "server/core/port_rules.h"

namespace sfi {

// Gives `context` the certificates and their key. An error names the flag at fault.
absl::Status ConfigureTls(const PortRules& rules, SSL_CTX* context);

}  // namespace sfi
