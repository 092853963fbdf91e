// Only the job gets in: every connection opens with the job's secret, and nothing else it sends is read before that.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#include "bootstrap/socket.hpp"

namespace braid {

using Secret = std::array<uint64_t, 2>;

/// Text of bounded size, for messages of fixed size.
template <size_t kSize>
struct FixedText {
  std::array<char, kSize> characters{};

  FixedText() = default;
  explicit FixedText(std::string_view value) { value.copy(characters.data(), kSize); }
  [[nodiscard]] std::string_view view() const { return {characters.data(), strnlen(characters.data(), kSize)}; }
};

/// Connects to a Gate and presents the secret and a greeting.
Socket knock(const Address& gate, const Secret& secret, std::span<const std::byte> greeting, const Patience& patience,
             std::string_view peer);

/// A listener that never waits for any one client, so a stray or silent one delays nobody.
class Gate {
 public:
  struct Guest {
    Socket socket;
    Secret secret{};
    std::vector<std::byte> greeting;

    template <class T>
    [[nodiscard]] T greetingAs() const {
      T value{};
      std::ranges::copy(greeting, writableBytesOf(value).begin());
      return value;
    }
  };

  Gate(const Address& address, size_t greetingBytes, std::function<bool(const Secret&)> knows);
  Gate(const Address& address, size_t greetingBytes, const Secret& secret);

  [[nodiscard]] const Address& address() const { return address_; }
  /// Adds what to poll before the next admit().
  void watch(std::vector<pollfd>& watched) const;
  /// A client that has presented a known secret and a whole greeting, if there is one by now.
  std::optional<Guest> admit();
  /// Waits for such a client.
  Guest await(const Patience& patience, std::string_view awaited);

 private:
  struct Stranger {
    Guest guest;
    size_t received = 0;
  };
  enum class Progress : uint8_t { waiting, admitted, refused };

  Progress hear(Stranger& stranger) const;

  Socket listener_;
  Address address_;
  size_t greetingBytes_;
  std::function<bool(const Secret&)> knows_;
  std::deque<Stranger> strangers_;
};

}  // namespace braid
