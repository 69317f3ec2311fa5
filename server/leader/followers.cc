#include "server/leader/followers.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/limits.h"
#include "common/base/text.h"

namespace paramd::server {
namespace {

// Bounds the memory that a frozen follower can tie up.
constexpr int64_t kMaxUnacknowledged = 100'000;

// Leaves the record as it was.
std::shared_ptr<const SentRecord> Encode(peer::Record& record) {
  google::protobuf::Map<int32_t, int64_t> parts;
  const auto swap_parts = [&] {
    if (record.has_commit()) record.mutable_commit()->mutable_parts()->swap(parts);
  };
  swap_parts();
  SentRecord sent{record.SerializeAsString()};
  for (const auto& [partition, part] : parts) {
    if (partition >= std::ssize(sent.parts)) sent.parts.resize(partition + 1);
    sent.parts[partition] = part;
  }
  swap_parts();
  return std::make_shared<const SentRecord>(std::move(sent));
}

}  // namespace

peer::Record RecordFor(const std::string& job, uint64_t job_id) {
  peer::Record record;
  record.set_job(job);
  record.set_job_id(job_id);
  return record;
}

Followers::Followers(Context& context, peer::Hello self)
    : context_(context), self_(std::move(self)) {
  for (const std::string& address : self_.peers()) peers_.push_back({address});
  PeerOf(context_.map().leader()).address = self_.advertised_address();
  UpdateHealth();
}

int64_t Followers::Publish(peer::Record record, Concerns concerns) {
  const std::shared_ptr<const SentRecord> sent = peers_.size() > 1 ? Encode(record) : nullptr;
  context_.Emit(std::make_shared<const peer::Record>(std::move(record)));
  if (sent == nullptr) return 0;
  if (context_.now() >= batch_ends_) {
    is_busy_ = context_.now() < batch_ends_ + kBatchInterval &&
               end() - first_of_batch_ > kRecordsSentAtOnce;
    batch_ends_ = context_.now() + kBatchInterval;
    first_of_batch_ = end();
  }
  records_.push_back(sent);
  is_busy_ |= end() - first_of_batch_ > kRecordsSentAtOnce;
  if (concerns == Concerns::kAll || !is_busy_) {
    ReleaseAll();
  } else {
    for (int partition = 0; partition < std::ssize(sent->parts); ++partition) {
      if (sent->parts[partition] != 0) Release(context_.map().PrimaryOf(partition));
    }
    // Those that had everything must begin to wait for the end of the interval.
    for (Peer& peer : peers_) {
      if (peer.sent + 1 == end()) peer.has_records.Notify();
    }
  }
  if (std::ssize(records_) >= kMaxUnacknowledged) UpdateHealth();
  return end();
}

void Followers::Release(NodeId node) {
  PeerOf(node).due = end();
  PeerOf(node).has_records.Notify();
}

void Followers::ReleaseAll() {
  for (int i = 0; i < std::ssize(peers_); ++i) Release(NodeId{i});
}

absl::Status Followers::CheckBelongs(const peer::Hello& hello) const {
  if (hello.version() != self_.version()) {
    return Forbidden("shard 0 runs paramd %s, but this shard runs %s", self_.version(),
                     Quote(hello.version()));
  }
  if (!std::equal(hello.peers().begin(), hello.peers().end(), self_.peers().begin(),
                  self_.peers().end())) {
    return Forbidden("shard 0 has the peers %s, but this shard has %s",
                     Quote(absl::StrJoin(self_.peers(), ",")),
                     Quote(absl::StrJoin(hello.peers(), ",")));
  }
  if (hello.shard() < 0 || hello.shard() >= self_.peers_size() ||
      NodeId{hello.shard()} == context_.map().leader() || hello.incarnation() == 0) {
    return Forbidden("a cluster of %s has no place for shard %d",
                     Count(self_.peers_size(), "shard"), hello.shard());
  }
  return absl::OkStatus();
}

absl::StatusOr<Followers::Admission> Followers::Connect(const peer::Hello& hello) {
  const NodeId node{hello.shard()};
  Peer& peer = PeerOf(node);
  const bool is_new = peer.incarnation != hello.incarnation();
  // It tries again, and gets in if the other connection turns out to be dead.
  if (is_new && peer.connection != 0) {
    return absl::AlreadyExistsError("another process is connected as " + Describe(node));
  }
  if (is_new) {
    peer.received = end();
    peer.is_stopping = false;
  } else if (hello.leader_incarnation() == self_.incarnation()) {
    peer.received = std::clamp(hello.received(), peer.received, end());
  }
  peer.sent = peer.received;
  peer.incarnation = hello.incarnation();
  peer.address = hello.advertised_address();
  peer.connection = ++last_connection_;
  Release(node);
  Trim();

  Admission admission{.answer = {.connection = {node, peer.connection}}, .is_new = is_new};
  peer::Welcome& welcome = admission.answer.welcome;
  welcome.set_leader_incarnation(self_.incarnation());
  welcome.set_received(peer.received);
  for (const Peer& other : peers_) welcome.add_addresses(other.address);
  context_.Log(LogLevel::kInfo, "%s has %s", Describe(node), is_new ? "joined" : "reconnected");
  if (hello.instruction_set() != self_.instruction_set()) {
    context_.Log(
        LogLevel::kWarning,
        "shard %d computes with %s and shard 0 with %s, so the last bits of results may depend on "
        "the shard count; give all the same --device and --instruction-set",
        hello.shard(), Quote(hello.instruction_set()), self_.instruction_set());
  }
  return admission;
}

void Followers::Disconnect(Connection connection) {
  Peer& peer = PeerOf(connection.node);
  if (peer.connection != connection.number) return;
  peer.connection = 0;
  peer.has_records.Notify();
  UpdateHealth();
  context_.Log(LogLevel::kInfo, "%s has disconnected; jobs cannot change until it is back",
               Describe(connection.node));
}

Task<absl::StatusOr<SentRecords>> Followers::Next(Connection connection,
                                                  const Requester& requester) {
  Peer& peer = PeerOf(connection.node);
  const auto is_over = [&] { return peer.connection != connection.number; };
  const auto awaited = [] { return "records"; };
  PARAMD_CO_RETURN_IF_ERROR(co_await context_.Await(
      peer.has_records, requester, [&] { return peer.sent < end() || is_over(); }, awaited));
  const absl::Time latest = batch_ends_;
  const Requester timed = requester.RecheckingAt(latest);
  PARAMD_CO_RETURN_IF_ERROR(co_await context_.Await(
      peer.has_records, timed,
      [&] { return peer.sent < peer.due || context_.now() >= latest || is_over(); }, awaited));
  if (is_over()) co_return absl::AbortedError("the connection is over");
  SentRecords batch;
  for (size_t bytes = 0; peer.sent < end() && bytes < kChunkBytes; ++peer.sent) {
    bytes += batch.emplace_back(records_[peer.sent - first_])->bytes.size();
  }
  co_return batch;
}

void Followers::Acknowledge(Connection connection, int64_t received) {
  Peer& peer = PeerOf(connection.node);
  if (peer.connection != connection.number) return;
  peer.received = std::clamp(received, peer.received, peer.sent);
  Trim();
}

void Followers::Trim() {
  int64_t everywhere = end();
  for (const Peer& peer : peers_) {
    if (peer.incarnation != 0) everywhere = std::min(everywhere, peer.received);
  }
  for (; first_ < everywhere; ++first_) records_.pop_front();
  UpdateHealth();
}

void Followers::NoteStopping(NodeId node) {
  PeerOf(node).is_stopping = true;
  UpdateHealth();
}

void Followers::UpdateHealth() {
  absl::Status connected;
  if (const std::optional<NodeId> away = FirstFollowerFailing([this](const Peer& peer) {
        return peer.connection != 0 && end() - peer.received < kMaxUnacknowledged;
      })) {
    connected = absl::UnavailableError(Describe(*away) + (PeerOf(*away).connection == 0
                                                              ? " is not connected"
                                                              : " has fallen too far behind"));
  }
  std::optional<NodeId> stopping;
  if (const auto found = std::ranges::find_if(peers_, &Peer::is_stopping); found != peers_.end()) {
    stopping = NodeId{static_cast<int>(found - peers_.begin())};
  }
  peers_changed_.Notify();
  if (connected == connected_ && stopping == first_stopping_) return;
  connected_ = connected;
  first_stopping_ = stopping;
  context_.NotifyAll();
}

absl::Status Followers::CheckWhole() const {
  if (!connected_.ok() || !first_stopping_) return connected_;
  return absl::UnavailableError(Describe(*first_stopping_) + " is stopping");
}

Requester Followers::UnlessAway(const Requester& requester) const {
  if (peers_.size() == 1) return requester;
  const absl::Time from = context_.now() + kReconnectionGrace;
  return requester.RecheckingAt(from).Unless(
      [this, from] { return context_.now() < from ? absl::OkStatus() : connected_; });
}

std::optional<NodeId> Followers::FirstFollowerFailing(Test test) const {
  for (int i = 0; i < std::ssize(peers_); ++i) {
    if (NodeId{i} != context_.map().leader() && !test(peers_[i])) return NodeId{i};
  }
  return std::nullopt;
}

std::vector<NodeId> Followers::Absent() const {
  std::vector<NodeId> absent;
  for (int i = 0; i < std::ssize(peers_); ++i) {
    if (NodeId{i} != context_.map().leader() && peers_[i].connection == 0) {
      absent.push_back(NodeId{i});
    }
  }
  return absent;
}

Task<absl::Status> Followers::AwaitAll(Test test, const char* to_do, const Requester& requester) {
  co_return co_await context_.Await(
      peers_changed_, requester, [&] { return !FirstFollowerFailing(test); },
      [&] {
        const std::optional<NodeId> late = FirstFollowerFailing(test);
        return absl::StrCat(Describe(late.value_or(NodeId())), " to ", to_do);
      });
}

Task<absl::Status> Followers::AwaitWhole(const Requester& requester) {
  const auto is_there = [](const Peer& peer) { return peer.connection != 0 && !peer.is_stopping; };
  co_return co_await AwaitAll(is_there, "connect", requester);
}

Task<absl::Status> Followers::AwaitFormed(const Requester& requester) {
  const auto has_joined = [](const Peer& peer) { return peer.incarnation != 0; };
  co_return co_await AwaitAll(has_joined, "join the cluster", requester);
}

Task<absl::Status> Followers::AwaitReceived(int64_t count, bool only_connected,
                                            const Requester& requester) {
  const auto has_all = [&](const Peer& peer) {
    return peer.received >= count || (only_connected && peer.connection == 0);
  };
  co_return co_await AwaitAll(has_all, "confirm the change, which has been made", requester);
}

std::vector<std::string> Followers::addresses() const {
  std::vector<std::string> addresses;
  addresses.reserve(peers_.size());
  for (const Peer& peer : peers_) addresses.push_back(peer.address);
  return addresses;
}

std::string Followers::Describe(NodeId node) const {
  return absl::StrCat("shard ", IndexOf(node), " (", peers_[IndexOf(node)].address, ")");
}

}  // namespace paramd::server
