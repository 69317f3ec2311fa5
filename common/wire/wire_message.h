#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/wire/scattered_bytes.h"
#include "paramd/v1/data.pb.h"

// Writes and reads the messages that carry weights without copying their `data` to and from
// strings, which costs more than sending it. What travels is ordinary Protocol Buffers:
//
//   tag length            the Chunk, if the pieces are in one
//     tag length          a piece: a Tensor or Rows
//       name, ids ...     by the stock serializer
//       tag length data   filled in place
//     ...
//   other fields          by the stock serializer
namespace paramd {

// Builds one message in buffers that a transport can take over. Not thread-safe.
class MessageWriter {
 public:
  struct Buffer {
    static Buffer Allocate(size_t capacity);
    char* Append(size_t bytes) { return data + std::exchange(size, size + bytes); }

    // Null if the bytes are borrowed, or lie in the writer's room.
    std::unique_ptr<char[]> owned;
    char* data = nullptr;
    size_t size = 0;
    size_t capacity = 0;
  };

  // One that owns all of its buffers.
  MessageWriter() = default;
  // One that refers to the caller's float32 elements, and does not copy them.
  static MessageWriter Borrowing();
  // One that writes into `room` for as long as that is enough.
  static MessageWriter Into(std::span<char> room);

  // Adds a Tensor or Rows without data under the field number, and returns where its data go.
  template <class Piece>
  char* AddPiece(int field, const Piece& piece, size_t data_bytes) {
    return AddPiece(field, piece, Piece::kDataFieldNumber, data_bytes, data_bytes);
  }
  // The same with the elements as its data.
  template <class Piece>
  void AddPiece(int field, const Piece& piece, std::span<const float> elements, ElementType type) {
    AddElements(field, piece, Piece::kDataFieldNumber, elements, type);
  }
  // Makes all that has been added one field of the message. Call it once at most.
  void Enclose(int field);
  // Adds the fields that are set.
  void AddFields(const google::protobuf::MessageLite& message);
  // Adds one field: a message that has been encoded, with the fields of `more` merged into it.
  void AddField(int field, std::string_view encoded, const google::protobuf::MessageLite& more);

  size_t size() const { return size_; }
  // Where the message begins in its room, if all of it is there.
  std::optional<size_t> offset_in_room() const;
  // The message is their bytes, end to end. Leaves the writer empty.
  std::vector<Buffer> Release();

 private:
  // The caller fills so many of the data's bytes, and adds a buffer with the rest.
  char* AddPiece(int field, const google::protobuf::MessageLite& piece, int data_field,
                 size_t data_bytes, size_t filled_bytes);
  void AddElements(int field, const google::protobuf::MessageLite& piece, int data_field,
                   std::span<const float> elements, ElementType type);
  char* Append(size_t bytes);

  bool borrows_ = false;
  // If it is not null, the first buffer lies in it.
  char* room_ = nullptr;
  std::vector<Buffer> buffers_;
  size_t size_ = 0;
};

// The bytes of a message that has come in. The `data` of its pieces stay in them.
// Not thread-safe.
class MessageReader {
 public:
  // Accepts and gives what the stock parser does, except that each piece's `data` must be read
  // through DataOf. `owner` keeps the runs alive. If they are shared, another process may change
  // them at any time, so that two reads of the data can differ.
  bool Parse(std::vector<std::string_view> runs, std::shared_ptr<const void> owner,
             google::protobuf::Message& message, bool is_shared = false);
  // For whoever reads the data twice.
  void CopySharedData();

  // Valid until the next Parse. If there has been none, the piece's own.
  template <class Piece>
  ScatteredBytes DataOf(const Piece& piece) const {
    return Resolve(piece.data());
  }

 private:
  // Copies the fields to `to`, with an index into `data_` for each `data`. False if the stock
  // parser must judge them.
  bool Strip(ScatteredBytes fields, const google::protobuf::Descriptor& type, std::string& to);
  ScatteredBytes Resolve(const std::string& data) const;

  bool is_shared_ = false;
  std::shared_ptr<const void> owner_;
  std::vector<std::string_view> runs_;
  std::vector<ScatteredBytes> data_;
};

}  // namespace paramd
