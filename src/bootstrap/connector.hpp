// Connecting to a Listener.
#pragma once

#include "bootstrap/address_list.hpp"

namespace braid {

using Secret = std::array<uint64_t, 2>;

/// Tries a contact's addresses side by side, each a little after the last, and never waits. The first that answers
/// with the contact's token is given the secret and the greeting.
class Connector {
 public:
  /// The head start of a better address.
  static constexpr std::chrono::milliseconds kStagger{20};

  Connector(const AddressList& listener, const Secret& secret, std::span<const std::byte> greeting, std::string peer);

  /// Adds what to poll, for no longer than kStagger, before the next advance().
  void watch(std::vector<pollfd>& watched) const;
  /// The connection, once the gate has answered. Throws ncclRemoteError if no address is left.
  std::optional<Socket> advance();
  /// Each address, and how it has fared.
  [[nodiscard]] std::string describe() const;

 private:
  struct Attempt {
    Address address;
    Socket socket;
    uint64_t token = 0;
    size_t received = 0;
    std::string failure;
  };

  bool hear(Attempt& attempt) const;

  uint64_t token_;
  std::vector<std::byte> opening_;
  std::string peer_;
  std::vector<Attempt> attempts_;
  size_t started_ = 0;
  Clock::time_point lastStart_;
};

/// Knocks, and waits until the gate's owner has answered.
Socket connectToListener(const AddressList& listener, const Secret& secret, std::span<const std::byte> greeting,
                         const Deadline& deadline, std::string_view peer);
/// For a gate on a Unix socket, which need not answer first.
Socket connectToListener(const Address& listener, const Secret& secret, std::span<const std::byte> greeting,
                         const Deadline& deadline, std::string_view peer);

}  // namespace braid
