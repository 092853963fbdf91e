// Only the job gets in: every connection opens with the job's secret, and nothing else it sends is read before that.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#include "bootstrap/connector.hpp"

namespace braid {

/// Text of bounded size, for messages of fixed size.
template <size_t kSize>
struct FixedText {
  std::array<char, kSize> characters{};

  FixedText() = default;
  explicit FixedText(std::string_view value) { value.copy(characters.data(), kSize); }
  [[nodiscard]] std::string_view view() const { return {characters.data(), strnlen(characters.data(), kSize)}; }
};

/// A listener that never waits for any one client, so a stray or silent one delays nobody.
class Listener {
 public:
  struct Connection {
    Socket socket;
    Secret secret{};
    std::vector<std::byte> greeting;

    template <class T>
    [[nodiscard]] T helloAs() const {
      T value{};
      std::ranges::copy(greeting, writableBytesOf(value).begin());
      return value;
    }
  };

  struct OnNetwork {
    /// An interface to advertise first, if it is usable.
    std::string preferred;
    /// The one address and port to listen on, in place of all usable addresses and any port.
    std::optional<AddressList> fixed;
  };

  /// A gate that other hosts can reach, through contact(). It reads NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY.
  Listener(const OnNetwork& place, size_t greetingBytes, std::function<bool(const Secret&)> knows);
  Listener(const OnNetwork& place, size_t greetingBytes, const Secret& secret);
  /// A gate on a Unix socket, reached through address().
  Listener(const Address& local, size_t greetingBytes, const Secret& secret);

  [[nodiscard]] const AddressList& addressList() const { return addressList_; }
  [[nodiscard]] Address address() const { return listeners_.front().address(); }
  /// Whether a client has yet to finish its greeting.
  [[nodiscard]] bool hasStrangers() const { return !strangers_.empty(); }
  /// Adds what to poll before the next admit().
  void watch(std::vector<pollfd>& watched) const;
  /// A client that has presented a known secret and a whole greeting, if there is one by now.
  std::optional<Connection> accept();
  /// Waits for such a client.
  Connection await(const Deadline& deadline, std::string_view awaited);

 private:
  struct PendingConnection {
    Connection guest;
    size_t received = 0;
  };
  enum class Progress : uint8_t { waiting, admitted, refused };

  Progress hear(PendingConnection& stranger) const;

  Socket acceptOne();

  std::vector<Socket> listeners_;
  AddressList addressList_;  ///< Its token is 0 on a Unix socket.
  size_t greetingBytes_;
  std::function<bool(const Secret&)> knows_;
  std::deque<PendingConnection> strangers_;
};

}  // namespace braid
