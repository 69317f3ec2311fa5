#include "server/cluster/peer_call.h"

#include <atomic>

#include "server/base/task_group.h"

namespace paramd::server {
namespace {

// Cancels a stream that is silent for too long, or whose call is interrupted.
class Watchdog {
 public:
  Watchdog(Stream& stream, absl::Duration silence, const Call& call) : tasks_(call.executor()) {
    tasks_.Spawn(Lane::kCalls, [this, &stream, silence, call](const Call& /*call*/) {
      return Watch(stream, silence, call.In(Lane::kCalls).Unless(done_));
    });
  }

  // While it is odd, the caller is busy with an answer.
  void CountTurn() { ++turns_; }
  // Why it has cancelled the stream, if it has.
  Task<absl::Status> Stop() {
    const absl::Status cause = absl::CancelledError();
    done_.Cancel(cause);
    co_await tasks_.Stop(cause);
    co_return cause_;
  }

 private:
  Task<> Watch(Stream& stream, absl::Duration silence, Call call) {
    absl::Status status;
    while (status.ok()) {
      const int64_t turns = turns_;
      status = co_await call.Sleep(silence);
      if (status.ok() && turns == turns_ && turns % 2 == 0)
        status = absl::UnavailableError("it is silent");
    }
    if (!done_.cause().ok()) co_return;
    cause_ = status;
    stream.Cancel();
  }

  const Canceller done_;
  TaskGroup tasks_;
  std::atomic<int64_t> turns_ = 0;
  absl::Status cause_;
};

}  // namespace

Task<absl::Status> CallPeer(PeerDialer& dialer, const PeerDialer::Target& target,
                            const google::protobuf::Message& request,
                            google::protobuf::Message& response,
                            absl::FunctionRef<Task<absl::Status>()> visit, absl::Duration silence,
                            const Call& call) {
  PARAMD_CO_RETURN_IF_ERROR(call.interruption());
  // Its own status says why a stream has ended.
  const auto converse = [&](Stream& stream, Watchdog& watchdog) -> Task<absl::Status> {
    const absl::Status sent = co_await stream.Send(request);
    for (bool has_more = sent.ok(); has_more;) {
      PARAMD_CO_ASSIGN_OR_RETURN(has_more, co_await stream.Receive(response));
      watchdog.CountTurn();
      if (has_more) PARAMD_CO_RETURN_IF_ERROR(co_await visit());
      watchdog.CountTurn();
    }
    co_return absl::OkStatus();
  };
  const auto talk = [&](Stream& stream) -> Task<absl::Status> {
    Watchdog watchdog(stream, silence, call);
    const absl::Status status = co_await CatchErrors(converse(stream, watchdog));
    PARAMD_CO_RETURN_IF_ERROR(co_await watchdog.Stop());
    co_return status;
  };
  co_return co_await dialer.Dial(target, talk);
}

}  // namespace paramd::server
