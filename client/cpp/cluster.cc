#include "client/cpp/cluster.h"

#include <algorithm>
#include <map>
#include <utility>

#include "paramd/v1/service.pb.h"
#include "proto/address.h"
#include "proto/credentials.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"

namespace paramd::client {
namespace {

constexpr absl::Duration kFirstPause = absl::Milliseconds(5);
constexpr absl::Duration kLongestPause = absl::Milliseconds(200);

absl::StatusOr<std::shared_ptr<Credentials>> OpenCredentials(ClientCredentials given) {
  if (given.token || given.token_file) {
    given.token = given.token.value_or("");
    given.token_file = given.token_file.value_or("");
  }
  return Credentials::Open(
      {given.token.value_or(FromEnvironment("PARAMD_TOKEN")),
       given.token_file.value_or(FromEnvironment("PARAMD_TOKEN_FILE")),
       given.tls_ca.value_or(FromEnvironment("PARAMD_TLS_CA")),
       given.tls_cert.value_or(FromEnvironment("PARAMD_TLS_CERT")),
       given.tls_key.value_or(FromEnvironment("PARAMD_TLS_KEY")),
       given.tls_server_name.value_or(FromEnvironment("PARAMD_TLS_SERVER_NAME"))});
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Cluster>> Cluster::Connect(const std::string& addresses,
                                                                ClientOptions options) {
  PARAMD_RETURN_IF_ERROR(CheckNotForked());
  if (!(options.timeout > absl::ZeroDuration())) {
    return Invalid("the timeout must be above 0, but is %s", absl::FormatDuration(options.timeout));
  }
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> given, ParseAddressList(addresses));
  PARAMD_ASSIGN_OR_RETURN(const auto credentials, OpenCredentials(options.credentials));
  const absl::Time deadline = absl::Now() + options.timeout;

  // An address that the caller gave is kept, since the advertised one may not be reachable.
  std::map<int, Link> dialled;
  std::map<int, v1::GetClusterResponse> answers;
  const auto dial = [&](const std::string& address) -> absl::Status {
    const Cluster one(options, {Link(-1, address, credentials)});
    v1::GetClusterRequest request;
    request.set_wait_until_formed(true);
    v1::GetClusterResponse answer;
    PARAMD_RETURN_IF_ERROR(one.Ask("GetCluster", {{0, &request, &answer}}, deadline));
    if (answer.shard() < 0 || answer.shard() >= answer.addresses_size() ||
        (!answers.empty() && answer.addresses_size() != answers.begin()->second.addresses_size())) {
      return Invalid("%s is not a shard of the same cluster as the addresses before it", address);
    }
    const auto [entry, is_new] = dialled.emplace(answer.shard(), one.link(0));
    if (!is_new) {
      return Invalid("both %s and %s are shard %d", entry->second.address, address, answer.shard());
    }
    entry->second.shard = answer.shard();
    answers[answer.shard()] = std::move(answer);
    return absl::OkStatus();
  };
  for (const std::string& address : given) PARAMD_RETURN_IF_ERROR(dial(address));
  if (!answers.contains(0)) {
    const std::string leader = answers.begin()->second.addresses(0);
    PARAMD_RETURN_IF_ERROR(dial(leader));
    if (!answers.contains(0)) return Forbidden("%s should be shard 0, but is not", leader);
  }

  std::vector<Link> links;
  for (int shard = 0; shard < answers[0].addresses_size(); ++shard) {
    links.push_back(dialled.contains(shard)
                        ? dialled.at(shard)
                        : Link(shard, answers[0].addresses(shard), credentials));
  }
  return std::shared_ptr<const Cluster>(new Cluster(std::move(options), std::move(links)));
}

absl::Duration Cluster::disk_timeout() const {
  return std::max(timeout(), absl::Seconds(kDefaultStepTimeoutSeconds));
}

absl::Status Cluster::NoAnswer(const Link& link) const {
  return absl::DeadlineExceededError(absl::StrFormat("%s: no answer in time (the timeout is %s)",
                                                     link.Describe(),
                                                     absl::FormatDuration(timeout())));
}

absl::Status Cluster::Retry(const absl::Time& deadline,
                            const std::function<absl::Status()>& attempt) const {
  PARAMD_RETURN_IF_ERROR(CheckNotForked());
  for (absl::Duration pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    absl::Status status = attempt();
    if (!absl::IsUnavailable(status) && !absl::IsAborted(status)) return status;
    // A last try with no time left would only hide the cause behind a timeout.
    if (absl::Now() + 2 * pause >= deadline) {
      return {status.code(), absl::StrFormat("%s (retried for %s)", status.message(),
                                             absl::FormatDuration(timeout()))};
    }
    // Not a sleep: gRPC reconnects only while some thread polls it.
    PARAMD_RETURN_IF_ERROR(CallSet(interrupt()).Next(absl::Now() + pause).status());
  }
}

absl::Status Cluster::AskOnce(const char* method, const std::vector<Question>& questions,
                              const Patience& patience,
                              const std::function<absl::Status(int)>& answered) const {
  PARAMD_RETURN_IF_ERROR(CheckNotForked());
  CallSet calls(patience.interrupt != nullptr ? *patience.interrupt : interrupt());
  for (const Question& question : questions) {
    const int call = calls.Start(link(question.shard), method, patience.deadline,
                                 *question.response, question.reader);
    calls.Send(call, *question.request, /*last=*/true);
  }
  std::vector<bool> ended(questions.size());
  for (size_t left = questions.size(); left > 0;) {
    PARAMD_ASSIGN_OR_RETURN(
        const CallSet::Event event,
        calls.Next(std::min(patience.deadline, absl::Now() + patience.silence)));
    if (event.kind == CallSet::Event::kTimedOut) {
      const auto silent = std::find(ended.begin(), ended.end(), false) - ended.begin();
      return NoAnswer(link(questions[silent].shard));
    }
    if (event.kind == CallSet::Event::kReceived && answered) {
      PARAMD_RETURN_IF_ERROR(answered(event.call));
    } else if (event.kind == CallSet::Event::kEnded) {
      PARAMD_RETURN_IF_ERROR(event.status);
      ended[event.call] = true;
      --left;
    }
  }
  return absl::OkStatus();
}

absl::Status Cluster::Ask(const char* method, const std::vector<Question>& questions,
                          absl::Time deadline) const {
  return Retry(deadline, [&] { return AskOnce(method, questions, {deadline}); });
}

}  // namespace paramd::client
