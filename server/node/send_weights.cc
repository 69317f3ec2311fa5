#include "server/node/send_weights.h"

#include "absl/cleanup/cleanup.h"
#include "common/base/limits.h"
#include "server/config/placement.h"

namespace paramd::server {

Task<absl::Status> SendWeights(Replica& replica, Stream& stream, WeightSource& source,
                               const WeightMessages& messages) {
  // When a step of many workers closes they all read at once, so each gets a block at a time.
  constexpr int kFewSenders = 8;
  std::atomic<int>& senders = replica.weight_senders();
  ++senders;
  const absl::Cleanup done = [&senders] { --senders; };

  for (const google::protobuf::Message* fields = &messages.first;; fields = &messages.rest) {
    const size_t bytes = senders <= kFewSenders ? kChunkBytes : kBlockElements * sizeof(float);
    if (source.rows && source.rows->may_use_disk())
      co_await replica.shard().resources().executor.SwitchTo(Lane::kRows);
    MessageWriter message = stream.NewMessage();
    if (source.tensors) source.tensors->Read(bytes, message);
    if (source.rows && (!source.tensors || source.tensors->done()))
      PARAMD_CO_RETURN_IF_ERROR(source.rows->Read(bytes, message));
    message.Enclose(messages.field);
    message.AddFields(*fields);
    if (source.done()) co_return co_await stream.Write(message, messages.flush);
    PARAMD_CO_RETURN_IF_ERROR(co_await stream.Write(message, Stream::Flush::kNow));
  }
}

}  // namespace paramd::server
