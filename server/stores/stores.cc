#include "server/stores/stores.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "common/base/file_system.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/address.h"
#include "common/net/credentials.h"
#include "re2/re2.h"
#include "server/stores/etcd_store.h"
#include "server/stores/kubernetes_store.h"

namespace paramd::server {
namespace {

constexpr char kDefaultName[] = "paramd";
constexpr char kServiceAccount[] = "/var/run/secrets/kubernetes.io/serviceaccount/";
// What Kubernetes allows, and what is safe in a URL.
constexpr char kNamePattern[] = "[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?";

absl::Status CheckStoreName(const std::string& name) {
  if (RE2::FullMatch(name, kNamePattern)) return absl::OkStatus();
  return Invalid("%s must be of lower-case letters, digits, '-' and '.'", Quote(name));
}

absl::StatusOr<std::unique_ptr<MapStore>> OpenEtcd(const std::string& members,
                                                   const std::string& name, bool has_tls,
                                                   StoreCredentials credentials, bool is_insecure) {
  if (credentials.user.empty() != credentials.secret_file.empty()) {
    return Invalid("--cluster-user and --cluster-secret-file go together");
  }
  PARAMD_RETURN_IF_ERROR(CheckStoreName(name));
  PARAMD_ASSIGN_OR_RETURN(std::vector<std::string> urls, ParseAddressList(members));
  for (std::string& url : urls) {
    if (!has_tls && !is_insecure && !Address::Parse(url)->ResolvesToLoopback()) {
      return Invalid(
          "without TLS, anyone on the way to %s could change the map. Use etcds://, or add "
          "--insecure if the "
          "network is private",
          url);
    }
    url.insert(0, has_tls ? "https://" : "http://");
  }
  return MakeEtcdStore(std::move(urls), "/paramd/" + name, std::move(credentials));
}

absl::StatusOr<std::unique_ptr<MapStore>> OpenKubernetes(std::string server, std::string space,
                                                         const std::string& name,
                                                         StoreCredentials credentials) {
  if (!credentials.user.empty()) return Invalid("--cluster-user is for etcd alone");
  if (server.empty()) {
    const std::string host = FromEnvironment("KUBERNETES_SERVICE_HOST");
    if (host.empty())
      return Invalid("this is not a pod, so give kubernetes://HOST:PORT/NAMESPACE/NAME");
    server = (host.find(':') == std::string::npos ? host : "[" + host + "]") + ":" +
             FromEnvironment("KUBERNETES_SERVICE_PORT");
    const std::string account = kServiceAccount;
    PARAMD_ASSIGN_OR_RETURN(space, LocalFileSystem().ReadWholeFile(account + "namespace"));
    if (credentials.ca_file.empty()) credentials.ca_file = account + "ca.crt";
    if (credentials.secret_file.empty()) credentials.secret_file = account + "token";
  }
  PARAMD_ASSIGN_OR_RETURN(const Address address, Address::Parse(server));
  PARAMD_RETURN_IF_ERROR(CheckStoreName(space));
  PARAMD_RETURN_IF_ERROR(CheckStoreName(name));
  return MakeKubernetesStore("https://" + address.ToString(), space, name, std::move(credentials));
}

}  // namespace

absl::StatusOr<std::unique_ptr<MapStore>> OpenStore(const std::string& where,
                                                    StoreCredentials credentials,
                                                    bool is_insecure) {
  if (credentials.certificate_file.empty() != credentials.key_file.empty()) {
    return Invalid("--cluster-cert and --cluster-key go together");
  }
  for (const std::string* file : {&credentials.ca_file, &credentials.certificate_file,
                                  &credentials.key_file, &credentials.secret_file}) {
    if (!file->empty()) PARAMD_RETURN_IF_ERROR(LocalFileSystem().ReadWholeFile(*file).status());
  }
  std::string scheme;
  std::string hosts;
  std::string space;
  std::string name;
  if (RE2::FullMatch(where, "((?i)etcds?)://([^/@]+)(?:/([^/]*))?", &scheme, &hosts, &name)) {
    const bool has_tls = absl::AsciiStrToLower(scheme) == "etcds";
    if (!has_tls && !(credentials.ca_file.empty() && credentials.key_file.empty())) {
      return Invalid("certificates are given, but only etcds:// uses TLS");
    }
    return OpenEtcd(hosts, name.empty() ? kDefaultName : name, has_tls, std::move(credentials),
                    is_insecure);
  }
  if (RE2::FullMatch(where, "(?i:kubernetes)(?:://([^/@]+)/([^/]+))?(?:/([^/]+))?", &hosts, &space,
                     &name)) {
    return OpenKubernetes(hosts, space, name.empty() ? kDefaultName : name, std::move(credentials));
  }
  // The value is left out, since it may hold a password.
  return Invalid(
      "it must be etcd://HOST:PORT[,HOST:PORT...][/NAME], the same with etcds:// for TLS, "
      "kubernetes[/NAME] in a pod, or "
      "kubernetes://HOST:PORT/NAMESPACE[/NAME]");
}

}  // namespace paramd::server
