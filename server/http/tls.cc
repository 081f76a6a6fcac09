#include "server/http/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>

#include <memory>
#include <string>

#include "absl/strings/str_cat.h"

namespace sfi {
namespace {

auto Reader(const std::string& text) {
  return std::unique_ptr<BIO, decltype(&BIO_free)>(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())),
                                                   BIO_free);
}

// Or OpenSSL would ask at the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*user*/) { return -1; }

}  // namespace

absl::Status ConfigureTls(const PortRules& rules, SSL_CTX* context) {
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION);
  const auto chain = Reader(rules.tls_certificates);
  const auto next = [&] {
    return std::unique_ptr<X509, decltype(&X509_free)>(PEM_read_bio_X509(chain.get(), nullptr, NoPassword, nullptr),
                                                       X509_free);
  };
  const auto own = next();
  if (!own) return absl::InvalidArgumentError("--ssl-certfile holds no PEM certificate");
  bool usable = SSL_CTX_use_certificate(context, own.get()) == 1;
  for (auto issuer = next(); usable && issuer; issuer = next())
    usable = SSL_CTX_add1_chain_cert(context, issuer.get()) == 1;
  if (!usable) {
    const char* reason = ERR_reason_error_string(ERR_peek_last_error());
    return absl::InvalidArgumentError(
        absl::StrCat("--ssl-certfile cannot be used: ", reason != nullptr ? reason : "refused"));
  }

  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(Reader(rules.tls_key).get(), nullptr, NoPassword, nullptr), EVP_PKEY_free);
  if (!key) return absl::InvalidArgumentError("--ssl-keyfile holds no PEM private key without a password");
  if (SSL_CTX_use_PrivateKey(context, key.get()) != 1 || SSL_CTX_check_private_key(context) != 1) {
    return absl::InvalidArgumentError("--ssl-keyfile is not the key of the first certificate in --ssl-certfile");
  }
  ERR_clear_error();  // reading to the chain's end left one
  return absl::OkStatus();
}

}  // namespace sfi
