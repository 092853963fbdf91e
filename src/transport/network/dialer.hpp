// Makes a rank's data connections, each when it is first needed, and never waits. Of two ranks the lower one always
// dials, so that they cannot make one connection twice; the higher one knocks only to ask for that.
#pragma once

#include <list>
#include <set>

#include "bootstrap/listener.hpp"

namespace braid {

class Dialer {
 public:
  static constexpr int kMaxStripes = 64;

  struct Outcome {
    int peer;
    int stripe;
    Socket socket;  ///< Empty if the peer is out of reach.
    std::string failure;
  };

  /// `interface` is the one to advertise first, if it is usable.
  Dialer(const Secret& secret, int rank, const std::string& interface);

  [[nodiscard]] const AddressList& addressList() const { return listener_.addressList(); }
  /// `contacts` is indexed by rank. Only peers whose contact is valid may connect.
  void learn(std::vector<AddressList> addressLists) { addressLists_ = std::move(addressLists); }

  /// Does nothing if that connection was asked for before, by either end.
  void connect(int peer, int stripe);
  void watch(std::vector<pollfd>& watched) const;
  /// Whether advance() is due after Connector::kStagger, even if nothing that is watched stirs.
  [[nodiscard]] bool isKnocking() const { return !calls_.empty(); }
  /// Whether a peer may have sent on a connection that advance() has yet to return.
  [[nodiscard]] bool isAdmitting() const { return listener_.hasStrangers(); }
  /// The connections that have been made, or have failed, since the last call.
  std::vector<Outcome> advance();

 private:
  struct Greeting {
    int32_t rank;
    int32_t stripe;
  };

  struct Call {
    int peer;
    int stripe;
    Connector connector;
  };

  Secret secret_;
  int rank_;
  Listener listener_;
  std::vector<AddressList> addressLists_;
  std::set<std::pair<int, int>> asked_;
  std::set<std::pair<int, int>> admitted_;
  std::list<std::pair<int, int>> waiting_;
  std::list<Call> calls_;
};

}  // namespace braid
