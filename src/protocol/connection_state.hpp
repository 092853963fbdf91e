// What a transport that works over connections knows of them. Shared memory has nothing of the kind to tell.
#pragma once

#include <string>

namespace braid {

struct ConnectionState {
  /// Whether more of the peer's data may still become visible: a connection from it has not been read to its end. Over
  /// a network, word that a peer has left can overtake its last data.
  bool mayDeliver = false;
  /// Why a connection with the peer has ended or could not be made. Empty if none has.
  std::string breakage;
};

}  // namespace braid
