// Answers the other ranks of this host while this one is busy: a Unix socket, and a thread that sleeps on it.
#pragma once

#include <thread>

#include "memory/service_address.hpp"

namespace braid::gpu {

class PeerService {
 public:
  struct Request {
    enum class Kind : uint8_t { map, unmap, streamBarrier };

    Kind kind = Kind::map;
    int32_t rank = 0;
    uint64_t serial = 0;  ///< Names one of that rank's registrations.
    uint64_t window = 0;  ///< Counted from 1.
    uint64_t bytes = 0;   ///< Of the memory whose descriptor follows; 0 if none does.
  };

  struct Handlers {
    std::function<void(const Request&, const Socket&)> answer;
    /// Comes after every request and wake(), and again soon for as long as it returns true.
    std::function<bool()> tidy;
  };

  /// How long one rank waits for another's service. That may be stopped, or held up inside CUDA.
  static constexpr Seconds kTimeout{5};

  /// Listens at once. Requests wait for start().
  PeerService();
  PeerService(const PeerService&) = delete;
  PeerService& operator=(const PeerService&) = delete;
  ~PeerService() { stop(); }

  [[nodiscard]] ServiceAddress address() const { return {listener_->address(), secret_}; }
  static Socket ask(const ServiceAddress& peer, const Request& request, const Deadline& deadline);

  void start(Handlers handlers);
  /// It never blocks.
  void wake() const { waker_.wake(); }
  /// Ends the thread, and refuses all requests from now on.
  void stop();

 private:
  void serve(const Handlers& handlers);

  const Secret secret_;
  std::unique_ptr<Listener> listener_;
  Waker waker_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace braid::gpu
