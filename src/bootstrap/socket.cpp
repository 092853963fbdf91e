#include "bootstrap/socket.hpp"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/un.h>

#include <cerrno>
#include <cstring>
#include <thread>

#include "base/system.hpp"

namespace braid {
namespace {

const sockaddr* asSockaddr(const Address& address) { return reinterpret_cast<const sockaddr*>(address.raw.data()); }

bool mayRetry() { return errno == EAGAIN || errno == EINTR; }

void sendAtOnce(const Descriptor& socket) {
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);  // Unix sockets refuse, and need nothing.
}

Descriptor openSocket(const Address& address) {
  if (address.length < sizeof(sa_family_t) || address.length > address.raw.size()) {
    fail(ncclInvalidArgument, "a socket address of {} bytes is not valid", address.length);
  }
  return {socket(asSockaddr(address)->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "open a socket"};
}

[[noreturn]] void failClosed(std::string_view peer) { fail(ncclRemoteError, "{} closed the connection", peer); }

/// One byte of data with room for one descriptor beside it.
struct Parcel {
  Parcel() {
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = control.size();
  }

  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{};
};

}  // namespace

Address Address::loopback() {
  sockaddr_in inet{};
  inet.sin_family = AF_INET;
  inet.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  Address address{.length = sizeof inet};
  std::memcpy(address.raw.data(), &inet, sizeof inet);
  return address;
}

Address Address::freshLocal() {
  sockaddr_un local{};
  local.sun_family = AF_UNIX;
  const std::string name = text("braid-{:016x}", randomValue<uint64_t>());
  name.copy(&local.sun_path[1], name.size());
  Address address{.length = static_cast<uint32_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size())};
  std::memcpy(address.raw.data(), &local, address.length);
  return address;
}

std::string Address::toString() const {
  if (asSockaddr(*this)->sa_family != AF_INET) return "its local socket";
  sockaddr_in inet{};
  std::memcpy(&inet, raw.data(), sizeof inet);
  std::array<char, INET_ADDRSTRLEN> host{};
  inet_ntop(AF_INET, &inet.sin_addr, host.data(), host.size());
  return text("{}:{}", host.data(), ntohs(inet.sin_port));
}

Socket::~Socket() {
  // Closing alone would leave the connection open in any child forked meanwhile.
  if (descriptor_) shutdown(descriptor_.get(), SHUT_RDWR);
}

Socket Socket::listenOn(const Address& address) {
  Descriptor listener = openSocket(address);
  if (bind(listener.get(), asSockaddr(address), address.length) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    failErrno(text("listen on {}", address.toString()));
  }
  return Socket(std::move(listener));
}

Socket Socket::connectTo(const Address& address, const Patience& patience, std::string_view peer) {
  Socket connection(openSocket(address));
  sendAtOnce(connection.descriptor_);
  // Asking again reports how an attempt in progress has ended.
  while (connect(connection.descriptor_.get(), asSockaddr(address), address.length) != 0 && errno != EISCONN) {
    if (errno == EAGAIN) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));  // A Unix listener's queue is full.
    } else if (errno != EINPROGRESS && errno != EALREADY && errno != EINTR) {
      const std::string cause = explainErrno(errno);
      fail(ncclRemoteError, "cannot connect to {} at {}: {}", peer, address.toString(), cause);
    }
    connection.nap(POLLOUT, patience, peer);
  }
  return connection;
}

Socket Socket::accept() const {
  Descriptor accepted(accept4(descriptor_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (accepted) {
    sendAtOnce(accepted);
  } else if (!mayRetry() && errno != ECONNABORTED) {
    failErrno("accept a connection");
  }
  return Socket(std::move(accepted));
}

Address Socket::address() const {
  Address address{.length = sizeof address.raw};
  if (getsockname(descriptor_.get(), reinterpret_cast<sockaddr*>(address.raw.data()), &address.length) != 0) {
    failErrno("read a socket's address");
  }
  return address;
}

void Socket::nap(short event, const Patience& patience, std::string_view peer) const {
  patience.check(peer);
  pollfd watched{descriptor_.get(), event, 0};
  poll(&watched, 1, Patience::kNap.count());
}

void Socket::send(std::span<const std::byte> bytes, const Patience& patience, std::string_view peer) const {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(descriptor_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      bytes = bytes.subspan(sent);
    } else if (mayRetry()) {
      nap(POLLOUT, patience, peer);
    } else {
      failClosed(peer);
    }
  }
}

std::optional<size_t> Socket::receiveSome(std::span<std::byte> bytes) const {
  const ssize_t got = recv(descriptor_.get(), bytes.data(), bytes.size(), 0);
  if (got > 0) return got;
  if (got < 0 && mayRetry()) return 0;
  return std::nullopt;
}

void Socket::receive(std::span<std::byte> bytes, const Patience& patience, std::string_view peer) const {
  while (!bytes.empty()) {
    const auto got = receiveSome(bytes);
    if (!got) failClosed(peer);
    if (*got == 0) nap(POLLIN, patience, peer);
    bytes = bytes.subspan(*got);
  }
}

void Socket::sendDescriptor(const Descriptor& descriptor, const Patience& patience, std::string_view peer) const {
  Parcel parcel;
  cmsghdr* header = CMSG_FIRSTHDR(&parcel.message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof(int));
  const int number = descriptor.get();
  std::memcpy(CMSG_DATA(header), &number, sizeof number);
  while (sendmsg(descriptor_.get(), &parcel.message, MSG_NOSIGNAL) < 0) {
    if (errno == EPIPE || errno == ECONNRESET) failClosed(peer);
    if (!mayRetry()) failErrno("pass a descriptor");
    nap(POLLOUT, patience, peer);
  }
}

Descriptor Socket::receiveDescriptor(const Patience& patience, std::string_view peer) const {
  Parcel parcel;
  ssize_t got = 0;
  while ((got = recvmsg(descriptor_.get(), &parcel.message, MSG_CMSG_CLOEXEC)) < 0 && mayRetry()) {
    nap(POLLIN, patience, peer);
  }
  if (got <= 0) failClosed(peer);
  const cmsghdr* header = CMSG_FIRSTHDR(&parcel.message);
  if (header == nullptr || header->cmsg_type != SCM_RIGHTS) {
    // The kernel drops a descriptor for which the receiver has no room.
    fail(ncclSystemError, "cannot take a descriptor from {}: {}", peer, explainErrno(EMFILE));
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(header), sizeof number);
  return Descriptor(number);
}

Waker::Waker() : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event descriptor") {}

void Waker::wake() const { eventfd_write(event_.get(), 1); }

void Waker::clear() const {
  eventfd_t count = 0;
  eventfd_read(event_.get(), &count);
}

}  // namespace braid
