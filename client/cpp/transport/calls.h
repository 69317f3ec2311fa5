#pragma once

#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/transport/link.h"
#include "common/wire/wire_message.h"
#include "google/protobuf/message.h"

namespace paramd::client {

using Message = google::protobuf::Message;
using Interrupt = std::function<absl::Status()>;

// How often a thread that waits asks its Interrupt.
inline constexpr absl::Duration kInterruptInterval = absl::Milliseconds(50);
// So that the caller's own timer fires first: it knows which shard holds up the others.
inline constexpr absl::Duration kDeadlineSlack = absl::Milliseconds(20);

// Calls that run side by side, driven by one thread. Destroying it cancels those that are left.
// Not thread-safe.
class Calls {
 public:
  struct Event {
    enum Kind { kSent, kReceived, kEnded, kTimedOut };

    Kind kind;
    // Counts the calls to Start.
    int call = -1;
    // For kEnded. An error names the shard.
    absl::Status status = absl::OkStatus();
  };

  virtual ~Calls() = default;

  // Begins a call of a method of ParameterService, which leaves with its first Send. Each answer
  // is parsed into `response`, and stays there until the call of Next after its event.
  // With a `reader`, the data of its pieces are left there.
  virtual int Start(const Link& link, const char* method, absl::Time deadline, Message& response,
                    MessageReader* reader) = 0;
  // For the call's next Send. What it borrows must last as long as this object.
  virtual MessageWriter NewMessage(int /*call*/) { return {}; }
  // Leaves the writer empty. A call may send again after its kSent.
  virtual void Send(int call, MessageWriter& request, bool last) = 0;
  // Fails only if it is interrupted.
  virtual absl::StatusOr<Event> Next(absl::Time deadline) = 0;
  // On a direct connection, what a shard does not read yet takes none of its memory.
  virtual bool is_direct() const { return false; }

  // Starts a call that has one request, and sends a copy of that.
  void Ask(const Link& link, const char* method, absl::Time deadline, const Message& request,
           Message& response, MessageReader* reader = nullptr) {
    const int call = Start(link, method, deadline, response, reader);
    MessageWriter writer = NewMessage(call);
    writer.AddFields(request);
    Send(call, writer, /*last=*/true);
  }
};

}  // namespace paramd::client
