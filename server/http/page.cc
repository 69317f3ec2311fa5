#include "server/http/page.h"

#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "openssl/sha.h"
#include "server/http/page_files.h"

namespace paramd::server {
namespace {

// How a Content-Security-Policy names the one inline script or style that may run.
std::string HashSource(const std::string& text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return absl::StrCat("'sha256-", absl::Base64Escape(std::string(digest.begin(), digest.end())),
                      "'");
}

}  // namespace

const HttpResponse& WebPage() {
  static const HttpResponse page{
      200,
      "text/html; charset=utf-8",
      absl::StrReplaceAll(kPageHtml, {{"/*STYLE*/", kPageStyle}, {"/*SCRIPT*/", kPageScript}}),
      {{"Content-Security-Policy",
        absl::StrCat("default-src 'none'; script-src ", HashSource(kPageScript), "; style-src ",
                     HashSource(kPageStyle),
                     "; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
                     "frame-ancestors 'none'")},
       {"Referrer-Policy", "no-referrer"}}};
  return page;
}

}  // namespace paramd::server
