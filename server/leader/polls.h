#pragma once

#include <map>
#include <memory>
#include <vector>

#include "server/leader/followers.h"

namespace paramd::server {

// Asks all shards to do something, and gathers their verdicts. Not thread-safe.
class Polls {
 public:
  struct Tally {
    // By replica.
    std::map<int, peer::Verdict> verdicts;
    // A shard has restarted, and knows nothing of the question.
    bool is_void = false;
    // The question is about the copies themselves. One that fails beside another that does not is
    // suspected, and so is one that keeps the others waiting if it should be `quick`.
    bool judges_copies = false;
    bool is_quick = false;
    Condition has_verdict;
  };
  // Verdicts are gathered while it lives.
  using Poll = std::shared_ptr<Tally>;
  // By replica. Unless the poll judges copies, only the primaries'.
  using Verdicts = std::vector<peer::Verdict>;

  Polls(Context& context, Followers& followers) : context_(context), followers_(followers) {}

  Poll Ask(peer::Record record);
  // Waits for every shard `to_do` it. Fails if one could not.
  Task<absl::StatusOr<Verdicts>> Await(Poll poll, const char* to_do, const Requester& requester);
  // Asks about a Propose record, and goes on with adopt() as soon as the last shard has agreed.
  // Withdraws the proposal if either fails.
  Task<absl::Status> Propose(const peer::Record& record, const Requester& requester,
                             absl::FunctionRef<Task<absl::Status>(const Verdicts&)> adopt);

  void ListSuspicions(std::vector<Suspicion>& suspicions) const;

  void Receive(int replica, const peer::Verdict& verdict);
  // For when a shard has restarted.
  void VoidAll();

 private:
  Context& context_;
  Followers& followers_;
  std::map<uint64_t, Tally> tallies_;
};

}  // namespace paramd::server
