#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "common/channel/shared_memory.h"
#include "common/channel/stream_socket.h"
#include "common/wire/wire_message.h"

// A direct connection carries the calls that move weights, one at a time, without gRPC's copies.
// It goes to the shard's usual port, and the client begins it with kDirectPreface. TLS follows if
// the shard has it, and then frames:
//
//   client   kHello     kShare    kCall kMessage ...
//   shard      kWelcome   kShare                     kMessage ... kStatus
//
// kShare is sent only by a client that has made a MemoryRequest. Then a large message lies in a
// slot of the shared memory, and its frame only says where.
//
// A distant client asks for stripes in its kHello, and opens so many more connections. Each sends
// kStripePreface, the secret from kWelcome and a byte with its number, and is answered with a byte.
// If all are, the client sends kStripe, and all later bytes of either end travel as Stripes.
namespace paramd {

// Neither HTTP/2 nor TLS begins with its first byte.
inline constexpr std::string_view kDirectPreface = "paramd-direct/1\n";
inline constexpr std::string_view kStripePreface = "paramd-stripe/1\n";
inline constexpr size_t kStripeSecretBytes = 16;
inline constexpr int kMaxStripes = 16;
// Of any frame but a message. A token fits, and so does an error.
inline constexpr size_t kMaxControlFrameBytes = 8192;

enum class FrameKind : uint8_t {
  kHello = 1,
  kWelcome,
  kShare,
  kCall,
  kMessage,
  kStatus,
  // A slot has been read, and can be used again.
  kRelease,
  // The shard is alive, though the call is waiting.
  kHeartbeat,
  kStripe,
};

// One that has come in.
struct Frame {
  // Reads a frame that is not skipped. With a `reader` the weights stay where they are.
  bool Parse(google::protobuf::Message& message, MessageReader* reader = nullptr) const;

  FrameKind kind{};
  // No more messages of this call follow from that end.
  bool is_last = false;
  size_t size = 0;
  // Null if it was skipped. In shared memory it lasts until the next Receive.
  std::shared_ptr<const char[]> bytes = nullptr;
  bool is_shared = false;
};

// Either end of a direct connection, after its preface. No call waits. Errors are UNAVAILABLE, and
// leave it unusable. Not thread-safe.
class FrameConnection {
 public:
  // Says whether a frame of so many bytes gets a buffer. Otherwise it is skipped.
  using Admit = absl::FunctionRef<bool(size_t)>;

  explicit FrameConnection(UniqueFd fd) : socket_(std::move(fd)) {}

  StreamSocket& socket() { return socket_; }
  bool has_shared_memory() const { return memory_.has_value(); }
  void SetSharedMemory(std::optional<SharedMemory> memory, SharedMemory::Direction outgoing);

  // Between two calls. No kRelease of the first may follow it.
  void FreeAllSlots();
  // False while a large message would have to go without a slot.
  bool has_free_slot() const { return !memory_ || slots_in_use_ < SharedMemory::kSlots; }
  // It writes into the next slot if there is one, and else borrows what it can. Queue it before
  // asking for another, and ask only when nothing is left to flush.
  MessageWriter NewMessage();
  // Leaves the writer empty.
  void Queue(FrameKind kind, MessageWriter& message, bool is_last = false);
  void Queue(FrameKind kind, const google::protobuf::MessageLite& message);
  void Queue(FrameKind kind);
  // True once all that was queued has left.
  absl::StatusOr<bool> Flush();
  bool has_unsent() const { return !unsent_.empty() || socket_.has_unsent(); }

  // The next frame that is not a kRelease, if all of it has come. It may queue a
  // kRelease for the one before.
  absl::StatusOr<std::optional<Frame>> Receive(Admit admit);
  // Whether Receive may give a frame though the descriptor is not readable.
  bool may_hold_input() const { return begin_ < end_ || socket_.may_hold_input(); }

 private:
  struct Header {
    FrameKind kind{};
    uint8_t is_last = 0;
    uint8_t is_shared = 0;
    uint8_t slot = 0;
    // In the slot.
    uint32_t offset = 0;
    uint32_t size = 0;
  };

  void QueueHeader(const Header& header);
  void QueueCopy(std::string_view bytes);
  absl::StatusOr<bool> ReadAhead();
  absl::StatusOr<bool> ReadBody();
  absl::Status BeginFrame(const Header& header, Admit admit);

  StreamSocket socket_;
  std::optional<SharedMemory> memory_;
  SharedMemory::Direction outgoing_{};
  size_t next_slot_ = 0;
  size_t slots_in_use_ = 0;
  // One for each message that it has ever put into a slot.
  uint64_t releases_allowed_ = 0;
  bool owes_release_ = false;

  std::deque<MessageWriter::Buffer> unsent_;
  // Of the first of those.
  size_t sent_bytes_ = 0;

  // So that a small call takes one system call.
  std::array<char, 4096> ahead_{};
  size_t begin_ = 0;
  size_t end_ = 0;
  std::optional<Frame> incoming_;
  // Where the rest of its bytes go. Null while those of a skipped frame are read.
  char* body_ = nullptr;
  size_t missing_ = 0;
};

}  // namespace paramd
