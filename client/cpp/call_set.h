#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "google/protobuf/message.h"
#include "proto/wire_message.h"

namespace paramd {
class Credentials;
class ShardChannel;
}  // namespace paramd

// All of the client's contact with gRPC.
namespace paramd::client {

using Message = google::protobuf::Message;
using Interrupt = std::function<absl::Status()>;

// How often a thread that waits asks its Interrupt.
inline constexpr absl::Duration kInterruptInterval = absl::Milliseconds(50);

// Fails in a child that was forked after the first connection, where gRPC would hang.
absl::Status CheckNotForked();

// A connection to one shard.
struct Link {
  // `shard` is -1 if it is not known yet.
  Link(int shard, std::string address, std::shared_ptr<Credentials> credentials);

  // "shard 2 (host:7070)"
  std::string Describe() const;

  int shard;
  std::string address;
  std::shared_ptr<ShardChannel> channel;
  // Whether the address has ever led to a shard.
  std::shared_ptr<std::atomic<bool>> has_answered = std::make_shared<std::atomic<bool>>(false);
};

// Calls that run side by side, driven by one thread. Destroying it cancels those that are left.
class CallSet {
 public:
  struct Event {
    enum Kind { kSent, kReceived, kEnded, kTimedOut };

    Kind kind;
    // Counts the calls to Start.
    int call = -1;
    // For kEnded. An error names the shard.
    absl::Status status = absl::OkStatus();
  };

  explicit CallSet(const Interrupt& interrupt);
  ~CallSet();
  CallSet(const CallSet&) = delete;
  CallSet& operator=(const CallSet&) = delete;

  // Begins a call of a method of ParameterService, which leaves with its first Send. Each answer
  // is parsed into `response`, and stays there until the call of Next after its event.
  // With a `reader`, the data of its pieces are left there.
  int Start(const Link& link, const char* method, absl::Time deadline, Message& response,
            MessageReader* reader = nullptr);
  // Copies the request. A call may send again after its kSent.
  void Send(int call, const Message& request, bool last);
  // Leaves the writer empty.
  void Send(int call, MessageWriter& request, bool last);
  // Fails only if it is interrupted.
  absl::StatusOr<Event> Next(absl::Time deadline);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Whether the error is a server's own word, as opposed to a lost connection or a local timeout.
bool IsFromServer(const absl::Status& status);
// The shard that the error is about, if its address has never led to it.
std::optional<int> UnmetShard(const absl::Status& status);

}  // namespace paramd::client
