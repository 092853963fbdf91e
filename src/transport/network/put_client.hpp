// The origin's side of puts over TCP; put_server.hpp has the protocol. The caller's thread sends the data,
// straight from the source buffer.
#pragma once

#include "transport/network/put_server.hpp"

namespace braid {

/// A rank's connection to one peer's PutServer. Its functions throw ncclRemoteError if the connection fails or the peer
/// refuses a put, and it cannot be used after that.
class PutClient {
 public:
  /// Called at least every Deadline::kCheckInterval while the client waits. It ends the wait by throwing.
  using WaitCheck = std::function<void()>;

  PutClient(const PutAddress& server, int32_t rank, int peer, Connector::Options options, Seconds silence,
            const WaitCheck& check);

  /// Returns once the source may be reused.
  void send(const PutHeader& header, const std::byte* source, const WaitCheck& check);
  /// Returns once the server has all puts so far.
  void flush(const WaitCheck& check);

 private:
  void await(short event, const WaitCheck& check) const;
  [[noreturn]] void failBroken() const;

  Socket socket_;
  int peer_;
  size_t unanswered_ = 0;
};

}  // namespace braid
