#include "server/stores/kubernetes_store.h"

#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "nlohmann/json.hpp"
#include "server/stores/blocking_store.h"

namespace paramd::server {
namespace {

class KubernetesStore final : public BlockingStore {
 public:
  KubernetesStore(const std::string& url, const std::string& space, std::string name,
                  StoreCredentials credentials)
      : list_url_(absl::StrCat(url, "/api/v1/namespaces/", space, "/configmaps")),
        name_(std::move(name)),
        http_(std::move(credentials)) {}

  std::string Describe() const override { return "the ConfigMap " + name_; }

 private:
  using Json = nlohmann::json;

  // Without a resourceVersion the API server reads through to its own store.
  absl::StatusOr<Entry> ReadNow() override {
    PARAMD_ASSIGN_OR_RETURN(const HttpClient::Response response,
                            Ask("GET", list_url_ + "/" + name_, ""));
    if (response.status == 404) return Entry();
    if (response.status != 200) return ErrorOf(response);
    const Json found = Json::parse(response.body);
    Entry entry{.revision = found.at("metadata").at("resourceVersion")};
    if (absl::Base64Unescape(found.value(Json::json_pointer("/binaryData/map"), ""), &entry.value))
      return entry;
    return absl::DataLossError("its value is not base64");
  }

  absl::StatusOr<bool> ReplaceNow(const std::string& revision, const std::string& value) override {
    Json object = {{"apiVersion", "v1"}, {"kind", "ConfigMap"}};
    object["metadata"]["name"] = name_;
    if (!revision.empty()) object["metadata"]["resourceVersion"] = revision;
    object["binaryData"]["map"] = absl::Base64Escape(value);
    PARAMD_ASSIGN_OR_RETURN(const HttpClient::Response response,
                            revision.empty()
                                ? Ask("POST", list_url_, object.dump())
                                : Ask("PATCH", list_url_ + "/" + name_, object.dump()));
    if (response.status == 200 || response.status == 201) return true;
    if (response.status == 409 || (response.status == 404 && !revision.empty())) return false;
    return ErrorOf(response);
  }

  absl::StatusOr<HttpClient::Response> Ask(const char* method, const std::string& url,
                                           const std::string& body) {
    if (http_.credentials().secret_file.empty()) return http_.Ask(method, url, "", body);
    PARAMD_ASSIGN_OR_RETURN(const std::string token, http_.ReadSecret());
    return http_.Ask(method, url, "Bearer " + token, body);
  }

  const std::string list_url_;
  const std::string name_;
  HttpClient http_;
};

}  // namespace

std::unique_ptr<MapStore> MakeKubernetesStore(const std::string& url, const std::string& space,
                                              const std::string& name,
                                              StoreCredentials credentials) {
  return std::make_unique<KubernetesStore>(url, space, name, std::move(credentials));
}

}  // namespace paramd::server
