#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "paramd/v1/data.pb.h"
#include "proto/scattered_bytes.h"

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

class MessageWriter {
 public:
  struct Buffer {
    std::unique_ptr<char[]> data;
    size_t size = 0;
    size_t capacity = 0;
  };

  // Adds a Tensor or Rows without data under the field number, and returns where its data go.
  template <class Piece>
  char* AddPiece(int field, const Piece& piece, size_t data_bytes) {
    return AddPiece(field, piece, Piece::kDataFieldNumber, data_bytes);
  }
  // Makes all that has been added one field of the message.
  void Enclose(int field);
  // Adds the fields that are set.
  void AddFields(const google::protobuf::MessageLite& message);

  size_t size() const { return size_; }
  // The message is their bytes, end to end. Leaves the writer empty.
  std::vector<Buffer> Release();

 private:
  char* AddPiece(int field, const google::protobuf::MessageLite& piece, int data_field,
                 size_t data_bytes);
  char* Append(size_t bytes);

  std::vector<Buffer> buffers_;
  size_t size_ = 0;
};

// The bytes of a message that has come in. The `data` of its pieces stay in them.
class MessageReader {
 public:
  // Accepts and gives what the stock parser does, except that each piece's `data` must be read
  // through DataOf. `owner` keeps the runs alive.
  bool Parse(std::vector<std::string_view> runs, std::shared_ptr<const void> owner,
             google::protobuf::Message& message);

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

  std::shared_ptr<const void> owner_;
  std::vector<std::string_view> runs_;
  std::vector<ScatteredBytes> data_;
};

}  // namespace paramd
