#include "server/access/certificates.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/address.h"
#include "openssl/err.h"
#include "openssl/pem.h"
#include "openssl/rand.h"
#include "openssl/x509v3.h"
#include "re2/re2.h"

namespace paramd::server {
namespace {

// Nothing renews them by itself, and an expiry would stop every job.
constexpr int kAuthorityDays = 30 * 365;
constexpr int kCertificateDays = 10 * 365;
// For machines whose clocks are behind.
constexpr int kBackdatedDays = 1;

using KeyPointer = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;
using X509Pointer = std::unique_ptr<X509, decltype(&X509_free)>;
using BioPointer = std::unique_ptr<BIO, decltype(&BIO_free)>;
using Extensions = std::vector<std::pair<int, std::string>>;

absl::Status OpenSslFailed(const char* doing) {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  return absl::InternalError(
      absl::StrCat("cannot ", doing, ": ", reason != nullptr ? reason : "OpenSSL refuses"));
}

BioPointer BioOf(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

template <class Write>
absl::StatusOr<std::string> ToPem(const Write& write) {
  const BioPointer output(BIO_new(BIO_s_mem()), BIO_free);
  if (write(output.get()) != 1) return OpenSslFailed("write PEM");
  char* data = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(output.get(), &data));
  return std::string(data, size);
}

absl::StatusOr<KeyPointer> KeyFromPem(const std::string& text, const char* role) {
  // With a passphrase to try, OpenSSL does not ask at the terminal.
  std::string passphrase;
  KeyPointer key(PEM_read_bio_PrivateKey(BioOf(text).get(), nullptr, nullptr, passphrase.data()),
                 EVP_PKEY_free);
  if (key == nullptr) return Invalid("%s is not a PEM key without a passphrase", role);
  return key;
}

// The first that `fits`, or null.
template <class Fits>
X509Pointer FindCertificate(const std::string& text, const Fits& fits) {
  const BioPointer input = BioOf(text);
  while (true) {
    X509Pointer one(PEM_read_bio_X509(input.get(), nullptr, nullptr, nullptr), X509_free);
    if (one == nullptr || fits(one.get())) return one;
  }
}

X509Pointer CertificateOfKey(const std::string& text, EVP_PKEY* key) {
  return FindCertificate(text, [key](X509* one) { return X509_check_private_key(one, key) == 1; });
}

std::string FormatIp(int family, const void* bytes) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(family, bytes, text.data(), text.size());
  return text.data();
}

std::optional<std::string> AsIp(const std::string& host) {
  for (const int family : {AF_INET, AF_INET6}) {
    in6_addr bytes{};
    if (inet_pton(family, host.c_str(), &bytes) == 1) return FormatIp(family, &bytes);
  }
  return std::nullopt;
}

// Without an `issuer` it signs itself.
absl::StatusOr<std::string> SignCertificate(const char* title, EVP_PKEY* key, int days,
                                            Extensions extensions, X509* issuer,
                                            EVP_PKEY* issuer_key) {
  const X509Pointer owner(X509_new(), X509_free);
  X509* made = owner.get();
  uint64_t serial = 0;
  if (made == nullptr ||
      RAND_bytes(reinterpret_cast<unsigned char*>(&serial), sizeof(serial)) != 1) {
    return OpenSslFailed("begin a certificate");
  }
  if (issuer == nullptr) issuer = made;
  // Two authorities in one file, as during a rotation, must differ in name.
  const std::string name = absl::StrCat(title, " ", absl::Hex(serial));
  bool done = X509_set_version(made, X509_VERSION_3) == 1 &&
              ASN1_INTEGER_set_uint64(X509_get_serialNumber(made), serial | 1) == 1 &&
              X509_time_adj_ex(X509_getm_notBefore(made), -kBackdatedDays, 0, nullptr) != nullptr &&
              X509_time_adj_ex(X509_getm_notAfter(made), days, 0, nullptr) != nullptr &&
              X509_NAME_add_entry_by_txt(X509_get_subject_name(made), "CN", MBSTRING_ASC,
                                         reinterpret_cast<const unsigned char*>(name.c_str()), -1,
                                         -1, 0) == 1 &&
              X509_set_issuer_name(made, X509_get_subject_name(issuer)) == 1 &&
              X509_set_pubkey(made, key) == 1;
  // Python's ssl module demands both from 3.13 on.
  extensions.emplace_back(NID_subject_key_identifier, "hash");
  if (issuer != made) extensions.emplace_back(NID_authority_key_identifier, "keyid,issuer");
  X509V3_CTX context{};
  X509V3_set_ctx(&context, issuer, made, nullptr, nullptr, 0);
  for (const auto& [nid, value] : extensions) {
    X509_EXTENSION* extension = X509V3_EXT_conf_nid(nullptr, &context, nid, value.c_str());
    done = done && extension != nullptr && X509_add_ext(made, extension, -1) == 1;
    X509_EXTENSION_free(extension);
  }
  if (!done || X509_sign(made, issuer_key, EVP_sha256()) <= 0) {
    return OpenSslFailed("sign a certificate");
  }
  return ToPem([made](BIO* output) { return PEM_write_bio_X509(output, made); });
}

}  // namespace

absl::StatusOr<HostNames> ParseHostNames(const std::string& list) {
  const RE2 dns_name(R"((\*\.)?([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63})");
  constexpr size_t kMaxNameBytes = 253;
  HostNames hosts;
  for (const absl::string_view item :
       absl::StrSplit(list, absl::ByAnyChar(", \t\r\n"), absl::SkipEmpty())) {
    std::string host = absl::AsciiStrToLower(item);
    if (const absl::StatusOr<Address> address = Address::Parse(host); address.ok()) {
      host = address->host;
    }
    if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
    if (host.ends_with('.')) host.pop_back();
    const std::optional<std::string> ip = AsIp(host);
    if (ip == "0.0.0.0" || ip == "::") {
      return Invalid("%s is for listening; give the names that callers dial", *ip);
    }
    if (!ip && (host.size() > kMaxNameBytes || !RE2::FullMatch(host, dns_name))) {
      return Invalid("%s is neither a host name nor an IP address", Quote(std::string(item)));
    }
    hosts.insert(ip.value_or(host));
  }
  return hosts;
}

absl::StatusOr<std::string> NewPrivateKey() {
  const KeyPointer key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  if (key == nullptr) return OpenSslFailed("make a key");
  return ToPem([&key](BIO* output) {
    return PEM_write_bio_PrivateKey(output, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  });
}

absl::StatusOr<std::string> NewAuthority(const std::string& key) {
  PARAMD_ASSIGN_OR_RETURN(const KeyPointer own, KeyFromPem(key, "the CA's key"));
  return SignCertificate("paramd CA", own.get(), kAuthorityDays,
                         {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                          {NID_key_usage, "critical,keyCertSign,cRLSign"}},
                         nullptr, own.get());
}

absl::StatusOr<std::string> IssueCertificate(const std::string& key, const HostNames& hosts,
                                             const std::string& authorities,
                                             const std::string& authority_key) {
  PARAMD_ASSIGN_OR_RETURN(const KeyPointer own, KeyFromPem(key, "the certificate's key"));
  PARAMD_ASSIGN_OR_RETURN(const KeyPointer signer, KeyFromPem(authority_key, "the CA's key"));
  const X509Pointer issuer = CertificateOfKey(authorities, signer.get());
  if (issuer == nullptr) return Invalid("the CA's key does not belong to its certificate");
  if (X509_cmp_current_time(X509_get0_notAfter(issuer.get())) < 0) {
    return Invalid("the CA has expired");
  }
  const auto with_kind = [](std::string* out, const std::string& host) {
    absl::StrAppend(out, AsIp(host) ? "IP:" : "DNS:", host);
  };
  return SignCertificate("paramd shard", own.get(), kCertificateDays,
                         {{NID_basic_constraints, "critical,CA:FALSE"},
                          {NID_key_usage, "critical,digitalSignature"},
                          {NID_ext_key_usage, "serverAuth,clientAuth"},
                          {NID_subject_alt_name, absl::StrJoin(hosts, ",", with_kind)}},
                         issuer.get(), signer.get());
}

absl::StatusOr<IssuedCertificate> InspectCertificate(const std::string& certificate,
                                                     const std::string& key,
                                                     const std::string& authorities) {
  PARAMD_ASSIGN_OR_RETURN(const KeyPointer own, KeyFromPem(key, "its key"));
  const X509Pointer found = CertificateOfKey(certificate, own.get());
  if (found == nullptr) return Invalid("it is not a PEM certificate of the key beside it");
  const auto signed_it = [&](X509* one) {
    return X509_verify(found.get(), X509_get0_pubkey(one)) == 1;
  };
  if (FindCertificate(authorities, signed_it) == nullptr) {
    return Invalid("the CA beside it has not signed it");
  }
  IssuedCertificate issued;
  if (std::tm end{}; ASN1_TIME_to_tm(X509_get0_notAfter(found.get()), &end) == 1) {
    issued.expiry = absl::FromTM(end, absl::UTCTimeZone());
  }
  const std::unique_ptr<GENERAL_NAMES, decltype(&GENERAL_NAMES_free)> names(
      static_cast<GENERAL_NAMES*>(
          X509_get_ext_d2i(found.get(), NID_subject_alt_name, nullptr, nullptr)),
      GENERAL_NAMES_free);
  for (int i = 0; i < sk_GENERAL_NAME_num(names.get()); ++i) {
    int type = 0;
    const auto* value = static_cast<const ASN1_STRING*>(
        GENERAL_NAME_get0_value(sk_GENERAL_NAME_value(names.get(), i), &type));
    if (type != GEN_DNS && type != GEN_IPADD) continue;
    const std::string bytes(reinterpret_cast<const char*>(ASN1_STRING_get0_data(value)),
                            ASN1_STRING_length(value));
    if (type == GEN_DNS) {
      issued.hosts.insert(absl::AsciiStrToLower(bytes));
    } else if (bytes.size() == sizeof(in_addr) || bytes.size() == sizeof(in6_addr)) {
      issued.hosts.insert(
          FormatIp(bytes.size() == sizeof(in_addr) ? AF_INET : AF_INET6, bytes.data()));
    }
  }
  return issued;
}

}  // namespace paramd::server
