// Stream sockets whose every wait can end.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <span>
#include <string>
#include <type_traits>

#include "base/deadline.hpp"
#include "base/descriptor.hpp"

namespace braid {

/// A socket address small enough to travel in a unique id.
struct Address {
  alignas(sockaddr) std::array<std::byte, 28> raw{};
  uint32_t length = 0;

  /// `host` holds 4 bytes for IPv4 or 16 for IPv6. `scope` is the interface of a link-local address.
  static Address internet(std::span<const std::byte> host, uint16_t port, uint32_t scope = 0);
  /// A fresh name among the abstract Unix sockets, which leave nothing in the file system.
  static Address freshLocal();

  [[nodiscard]] int family() const;
  [[nodiscard]] uint16_t port() const;
  [[nodiscard]] std::string toString() const;
};

template <class T>
std::span<const std::byte> bytesOf(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return std::as_bytes(std::span(&value, 1));
}

template <class T>
std::span<std::byte> writableBytesOf(T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return std::as_writable_bytes(std::span(&value, 1));
}

/// In each function, `peer` names the other side in errors. A closed connection is ncclRemoteError.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&&) = default;
  Socket& operator=(Socket&&) = default;
  ~Socket();

  static Socket listenOn(const Address& address);
  static Socket connectTo(const Address& address, const Deadline& deadline, std::string_view peer);
  /// Only starts to connect. The socket is empty, with errno set, if that fails at once.
  static Socket dial(const Address& address);

  /// An empty socket if nobody is waiting.
  [[nodiscard]] Socket accept() const;
  [[nodiscard]] Address address() const;

  void send(std::span<const std::byte> bytes, const Deadline& deadline, std::string_view peer) const;
  void receive(std::span<std::byte> bytes, const Deadline& deadline, std::string_view peer) const;
  /// Reads what has arrived, without waiting. Empty if the connection has ended.
  [[nodiscard]] std::optional<size_t> receiveSome(std::span<std::byte> bytes) const;
  /// Writes what fits, likewise. After either, errno tells why a connection has ended, and is 0 if the peer closed it.
  [[nodiscard]] std::optional<size_t> sendSome(std::span<const std::byte> bytes) const;

  void sendDescriptor(const Descriptor& descriptor, const Deadline& deadline, std::string_view peer) const;
  [[nodiscard]] Descriptor receiveDescriptor(const Deadline& deadline, std::string_view peer) const;

  [[nodiscard]] pollfd readable() const { return {descriptor_.get(), POLLIN, 0}; }
  [[nodiscard]] int number() const { return descriptor_.get(); }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }

 private:
  explicit Socket(Descriptor descriptor);
  void nap(short event, const Deadline& deadline, std::string_view peer) const;

  Descriptor descriptor_;
};

/// Why receiveSome() or sendSome() has just found a connection ended.
std::string whyEnded();

/// Ends a poll() from another thread.
class Waker {
 public:
  Waker();
  void wake() const;
  void clear() const;
  [[nodiscard]] pollfd readable() const { return {event_.get(), POLLIN, 0}; }

 private:
  Descriptor event_;
};

}  // namespace braid
