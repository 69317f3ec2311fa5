#include "common/channel/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cstddef>
#include <cstring>
#include <string>

#include "absl/strings/escaping.h"
#include "openssl/crypto.h"
#include "openssl/rand.h"

namespace paramd {
namespace {

constexpr size_t kSecretBytes = 16;
// Other users can send to the socket too, and must not keep the shard reading.
constexpr int kMaxDatagrams = 64;

UniqueFd OpenDatagramSocket() {
  return UniqueFd(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

std::optional<std::string> RandomBytes() {
  std::string bytes(kSecretBytes, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), kSecretBytes) != 1) return {};
  return bytes;
}

// `call` is bind or connect.
bool WithAbstractName(int (*call)(int, const sockaddr*, socklen_t), const UniqueFd& socket,
                      const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t size = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + size) == 0;
}

// A datagram of one byte, with room for one descriptor.
struct DescriptorDatagram {
  char byte = 0;
  iovec run{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &run,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

UniqueFd CreateSealedFile() {
  UniqueFd file(memfd_create("paramd", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // A page that has been cut off would raise SIGBUS.
  const bool is_sealed =
      ftruncate(file.get(), SharedMemory::kBytes) == 0 &&
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0;
  return is_sealed ? std::move(file) : UniqueFd();
}

}  // namespace

std::optional<SharedMemory> SharedMemory::Map(const UniqueFd& file) {
  struct stat about {};
  if (fstat(file.get(), &about) != 0 || about.st_size != kBytes) return {};
  void* start = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) return {};
  // A data loader's processes would keep it after the worker's death.
  madvise(start, kBytes, MADV_DONTFORK);
  SharedMemory memory;
  memory.start_.reset(static_cast<char*>(start), [](char* mapped) { munmap(mapped, kBytes); });
  return memory;
}

std::optional<MemoryOffer> MemoryOffer::Open() {
  const std::optional<std::string> name = RandomBytes();
  const std::optional<std::string> secret = RandomBytes();
  if (!name || !secret) return {};
  MemoryOffer offer;
  offer.socket_ = OpenDatagramSocket();
  offer.message_.set_socket_name("paramd-" + absl::BytesToHexString(*name));
  offer.message_.set_secret(*secret);
  if (!WithAbstractName(bind, offer.socket_, offer.message_.socket_name())) return {};
  return offer;
}

std::optional<SharedMemory> MemoryOffer::Grant() const {
  sockaddr_un sender{};
  socklen_t sender_size = 0;
  bool knows_secret = false;
  for (int i = 0; i < kMaxDatagrams && !knows_secret; ++i) {
    std::array<char, kSecretBytes> secret{};
    sender_size = sizeof(sender);
    if (recvfrom(socket_.get(), secret.data(), secret.size(), 0,
                 reinterpret_cast<sockaddr*>(&sender), &sender_size) < 0) {
      break;
    }
    knows_secret = CRYPTO_memcmp(secret.data(), message_.secret().data(), kSecretBytes) == 0;
  }
  if (!knows_secret) return {};

  const UniqueFd file = CreateSealedFile();
  std::optional<SharedMemory> memory = SharedMemory::Map(file);
  if (!memory) return {};
  DescriptorDatagram datagram;
  datagram.header.msg_name = &sender;
  datagram.header.msg_namelen = sender_size;
  cmsghdr* rights = CMSG_FIRSTHDR(&datagram.header);
  *rights = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  const int fd = file.get();
  std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
  if (sendmsg(socket_.get(), &datagram.header, MSG_NOSIGNAL) < 0) return {};
  return memory;
}

std::optional<MemoryRequest> MemoryRequest::Send(const direct::v1::Offer& offer) {
  MemoryRequest request;
  request.socket_ = OpenDatagramSocket();
  const int fd = request.socket_.get();
  // Once it is connected, only the shard can send to it. The kernel then chooses its own name.
  const sockaddr_un unnamed{.sun_family = AF_UNIX};
  if (!WithAbstractName(connect, request.socket_, offer.socket_name()) ||
      bind(fd, reinterpret_cast<const sockaddr*>(&unnamed), sizeof(sa_family_t)) != 0 ||
      send(fd, offer.secret().data(), offer.secret().size(), MSG_NOSIGNAL) < 0) {
    return {};
  }
  return request;
}

std::optional<SharedMemory> MemoryRequest::Take() const {
  DescriptorDatagram datagram;
  if (recvmsg(socket_.get(), &datagram.header, MSG_CMSG_CLOEXEC) < 0) return {};
  const cmsghdr* rights = CMSG_FIRSTHDR(&datagram.header);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) return {};
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
  return SharedMemory::Map(UniqueFd(fd));
}

}  // namespace paramd
