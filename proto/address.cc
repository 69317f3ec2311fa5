#include "proto/address.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/status.h"
#include "proto/text.h"

namespace paramd {
namespace {

bool IsHost(std::string_view host) {
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  return !host.empty() && std::all_of(host.begin(), host.end(), [&](char letter) {
    return absl::ascii_isalnum(letter) || letter == '.' || letter == '-' || letter == '_' ||
           (bracketed && (letter == ':' || letter == '%'));
  });
}

}  // namespace

absl::StatusOr<Address> Address::Parse(std::string_view text) {
  const std::string trimmed(absl::StripAsciiWhitespace(AsAbsl(text)));
  const size_t colon = trimmed.rfind(':');
  Address address{.host = trimmed.substr(0, colon)};
  if (colon == std::string::npos || !IsHost(address.host) ||
      !absl::SimpleAtoi(trimmed.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return Invalid("the address %s is not of the form HOST:PORT, such as %s", Quote(text),
                   kDefaultAddress);
  }
  return address;
}

std::string Address::ToString() const { return absl::StrCat(host, ":", port); }

bool Address::IsLoopback() const {
  in_addr v4{};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == 127;
  return host == "localhost" || host == "[::1]";
}

absl::StatusOr<std::vector<std::string>> ParseAddressList(std::string_view text) {
  std::vector<std::string> addresses;
  const std::vector<std::string> items = absl::StrSplit(AsAbsl(text), ',');
  for (const std::string& item : items) {
    PARAMD_ASSIGN_OR_RETURN(const Address address, Address::Parse(item));
    addresses.push_back(address.ToString());
  }
  return addresses;
}

}  // namespace paramd
