#include "server/stores/etcd_store.h"

#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "nlohmann/json.hpp"
#include "server/stores/blocking_store.h"

namespace paramd::server {
namespace {

class EtcdStore final : public BlockingStore {
 public:
  EtcdStore(std::vector<std::string> urls, const std::string& key, StoreCredentials credentials)
      : urls_(std::move(urls)), key_(absl::Base64Escape(key)), http_(std::move(credentials)) {}

  std::string Describe() const override { return "etcd"; }

 private:
  using Json = nlohmann::json;

  absl::StatusOr<Entry> ReadNow() override {
    PARAMD_ASSIGN_OR_RETURN(const Json answer, Ask("kv/range", {{"key", key_}}));
    if (!answer.contains("kvs")) return Entry();
    const Json& found = answer["kvs"].at(0);
    Entry entry{.revision = found.at("mod_revision")};
    if (absl::Base64Unescape(found.value("value", ""), &entry.value)) return entry;
    return absl::DataLossError("its value is not base64");
  }

  // Sending it to a second member is safe: it takes effect at most once.
  absl::StatusOr<bool> ReplaceNow(const std::string& revision, const std::string& value) override {
    Json request;
    request["compare"][0] = {{"key", key_},
                             {"target", "MOD"},
                             {"result", "EQUAL"},
                             {"mod_revision", revision.empty() ? "0" : revision}};
    request["success"][0]["request_put"] = {{"key", key_}, {"value", absl::Base64Escape(value)}};
    PARAMD_ASSIGN_OR_RETURN(const Json answer, Ask("kv/txn", request));
    return answer.value("succeeded", false);
  }

  // Tries each member in turn, beginning with the one that has last answered.
  absl::StatusOr<Json> Ask(const char* route, const Json& request) {
    const absl::MutexLock lock(&mu_);
    absl::Status failure;
    for (size_t tried = 0; tried < urls_.size(); ++tried, member_ = (member_ + 1) % urls_.size()) {
      const bool had_token = !token_.empty();
      absl::StatusOr<Json> answer = AskMember(route, request);
      // A token expires, and is void after a restart or a change of roles.
      if (!answer.ok() && had_token) answer = AskMember(route, request);
      if (answer.ok()) return answer;
      // A refusal says more than a member that is down.
      if (failure.ok() || absl::IsUnavailable(failure))
        failure = Within(urls_[member_], answer.status());
    }
    return failure;
  }

  absl::StatusOr<Json> AskMember(const char* route, const Json& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    const std::string base = urls_[member_] + "/v3/";
    if (token_.empty() && !http_.credentials().user.empty()) {
      PARAMD_ASSIGN_OR_RETURN(const std::string password, http_.ReadSecret());
      PARAMD_ASSIGN_OR_RETURN(const Json answer,
                              Post(base + "auth/authenticate", "",
                                   {{"name", http_.credentials().user}, {"password", password}}));
      token_ = answer.value("token", "");
    }
    absl::StatusOr<Json> answer = Post(base + route, token_, request);
    if (!answer.ok()) token_.clear();
    return answer;
  }

  absl::StatusOr<Json> Post(const std::string& url, const std::string& token, const Json& request) {
    const std::string body = request.dump(-1, ' ', false, Json::error_handler_t::replace);
    PARAMD_ASSIGN_OR_RETURN(HttpClient::Response response, http_.Ask("POST", url, token, body));
    // So it answers a wrong password and a missing one. Nothing else can be wrong with our
    // requests.
    if (response.status == 400) return absl::UnauthenticatedError(ErrorOf(response).message());
    if (response.status != 200) return ErrorOf(response);
    Json answer = Json::parse(response.body, nullptr, /*allow_exceptions=*/false);
    if (answer.contains("header")) return answer;
    return absl::UnavailableError("this is not etcd's answer");
  }

  const std::vector<std::string> urls_;
  const std::string key_;
  HttpClient http_;
  absl::Mutex mu_;
  size_t member_ ABSL_GUARDED_BY(mu_) = 0;
  std::string token_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

std::unique_ptr<MapStore> MakeEtcdStore(std::vector<std::string> urls, const std::string& key,
                                        StoreCredentials credentials) {
  return std::make_unique<EtcdStore>(std::move(urls), key, std::move(credentials));
}

}  // namespace paramd::server
