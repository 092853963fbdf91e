#include "bootstrap/socket.hpp"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/un.h>

#include <cerrno>
#include <cstring>
#include <thread>

#include "base/system.hpp"
#include "bootstrap/atfork.hpp"

namespace braid {
namespace {

const sockaddr* asSockaddr(const Address& address) { return reinterpret_cast<const sockaddr*>(address.raw.data()); }

bool mayRetry() { return errno == EAGAIN || errno == EINTR; }

/// Unix sockets refuse the options of TCP, and need none.
void setOption(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

void sendAtOnce(const Descriptor& socket) { setOption(socket, IPPROTO_TCP, TCP_NODELAY, 1); }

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

Address Address::internet(std::span<const std::byte> host, uint16_t port, uint32_t scope) {
  const auto from = [](const auto& system) {
    Address address{.length = sizeof system};
    std::memcpy(address.raw.data(), &system, sizeof system);
    return address;
  };
  if (host.size() == sizeof(in_addr)) {
    sockaddr_in four{.sin_family = AF_INET, .sin_port = htons(port)};
    std::memcpy(&four.sin_addr, host.data(), sizeof four.sin_addr);
    return from(four);
  }
  sockaddr_in6 six{.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_scope_id = scope};
  std::memcpy(&six.sin6_addr, host.data(), sizeof six.sin6_addr);
  return from(six);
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

int Address::family() const { return asSockaddr(*this)->sa_family; }

uint16_t Address::port() const {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  uint16_t port = 0;
  std::memcpy(&port, &raw[offsetof(sockaddr_in, sin_port)], sizeof port);
  return ntohs(port);
}

std::string Address::toString() const {
  std::array<char, NI_MAXHOST> host{};
  if (family() == AF_UNIX ||
      getnameinfo(asSockaddr(*this), length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    return "its local socket";
  }
  return family() == AF_INET ? text("{}:{}", host.data(), port()) : text("[{}]:{}", host.data(), port());
}

Socket::Socket(Descriptor descriptor) : descriptor_(std::move(descriptor)) { closeInChildren(descriptor_.get()); }

Socket::~Socket() {
  if (!descriptor_) return;
  // Closing alone would leave the connection open in a child that was made without fork().
  shutdown(descriptor_.get(), SHUT_RDWR);
  forgetInChildren(descriptor_.get());
}

Socket Socket::listenOn(const Address& address) {
  Descriptor listener = openSocket(address);
  // A fixed port must be free again at once for the next job, and IPv4 has a listener of its own.
  if (address.family() != AF_UNIX && address.port() != 0) setOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.family() == AF_INET6) setOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 1);
  if (bind(listener.get(), asSockaddr(address), address.length) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    const int cause = errno;
    fail(ncclSystemError, "cannot listen on {}: {}", address.toString(), explainErrno(cause));
  }
  return Socket(std::move(listener));
}

Socket Socket::dial(const Address& address) {
  constexpr int kRetriesInHalfAMinute = 4;
  int cause = 0;
  {
    Descriptor descriptor(socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (!descriptor && errno != EAFNOSUPPORT) failErrno("open a socket");
    if (!descriptor) return {};
    sendAtOnce(descriptor);
    setOption(descriptor, IPPROTO_TCP, TCP_SYNCNT, kRetriesInHalfAMinute);
    if (connect(descriptor.get(), asSockaddr(address), address.length) == 0 || errno == EINPROGRESS) {
      return Socket(std::move(descriptor));
    }
    cause = errno;
  }
  errno = cause;
  return {};
}

Socket Socket::connectTo(const Address& address, const Deadline& deadline, std::string_view peer) {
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
    connection.nap(POLLOUT, deadline, peer);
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

void Socket::nap(short event, const Deadline& deadline, std::string_view peer) const {
  deadline.check(peer);
  pollfd watched{descriptor_.get(), event, 0};
  poll(&watched, 1, Deadline::kCheckInterval.count());
}

void Socket::send(std::span<const std::byte> bytes, const Deadline& deadline, std::string_view peer) const {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(descriptor_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      bytes = bytes.subspan(sent);
    } else if (mayRetry()) {
      nap(POLLOUT, deadline, peer);
    } else {
      failClosed(peer);
    }
  }
}

std::optional<size_t> Socket::receiveSome(std::span<std::byte> bytes) const {
  const ssize_t got = recv(descriptor_.get(), bytes.data(), bytes.size(), 0);
  if (got > 0) return got;
  if (got < 0 && mayRetry()) return 0;
  if (got == 0) errno = 0;
  return std::nullopt;
}

std::optional<size_t> Socket::sendSome(std::span<const std::byte> bytes) const {
  const ssize_t sent = ::send(descriptor_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (sent >= 0) return sent;
  if (mayRetry()) return 0;
  return std::nullopt;
}

std::string whyEnded() { return errno == 0 ? "Closed by the other side" : explainErrno(errno); }

void Socket::receive(std::span<std::byte> bytes, const Deadline& deadline, std::string_view peer) const {
  while (!bytes.empty()) {
    const auto got = receiveSome(bytes);
    if (!got) failClosed(peer);
    if (*got == 0) nap(POLLIN, deadline, peer);
    bytes = bytes.subspan(*got);
  }
}

void Socket::sendDescriptor(const Descriptor& descriptor, const Deadline& deadline, std::string_view peer) const {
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
    nap(POLLOUT, deadline, peer);
  }
}

Descriptor Socket::receiveDescriptor(const Deadline& deadline, std::string_view peer) const {
  Parcel parcel;
  ssize_t got = 0;
  while ((got = recvmsg(descriptor_.get(), &parcel.message, MSG_CMSG_CLOEXEC)) < 0 && mayRetry()) {
    nap(POLLIN, deadline, peer);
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
