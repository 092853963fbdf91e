// Runs single steps on one CPU rank's links, never waiting.
#pragma once

#include "base/first_error.hpp"
#include "executor/cpu/doorbell.hpp"
#include "executor/cpu/vector_code.hpp"
#include "executor/executor.hpp"

namespace braid::cpu {

class Stepper {
 public:
  enum class Outcome : uint8_t { done, blocked, faulted };

  /// Where and for which call a step runs.
  struct Context {
    const Task* task = nullptr;
    int channel = 0;
    uint64_t number = 0;  ///< 0 for a send or receive.
    uint64_t digest = 0;
    bool mayStall = true;  ///< False for a receive that was posted ahead, whose waiting is no news.
  };

  /// `driven` is the proxy if the caller drives it, and null if there is none or its thread does all the work.
  Stepper(const Connections& connections, uint64_t firstSequence, Status& status, Proxy* driven);

  /// With `thorough`, a link that is not ready is a fault if its peer has left.
  Outcome attempt(const Step& step, const Context& context, bool thorough);

  /// Whether a slot waits in one of a route's links on the first channel: at `port`, or at any if that is negative.
  [[nodiscard]] bool hasArrival(Route route, int port);
  /// Any thread may call it.
  [[nodiscard]] std::vector<PeerTraffic> traffic() const;

 private:
  struct Peer {
    Doorbell doorbell;
    PeerTraffic traffic;
    Clock::time_point withoutCreditSince;
  };

  /// Flagged lines gain nothing where the reading thread itself fills the slot, and the proxy knows only LL's.
  [[nodiscard]] Protocol protocolOn(const Link& link) const {
    const Protocol protocol = context_.task->protocol;
    return link.isRelayed && (driven_ != nullptr || protocol == Protocol::ll128) ? Protocol::simple : protocol;
  }
  template <class Visitor>
  void forEachLink(const Ports& ports, Direction direction, Visitor visit);
  void awaitRoom(Link& link);
  void awaitSlot(const Link& link, uint32_t bytes);
  [[nodiscard]] bool hasLeft(const Link& link) const { return thorough_ && status_.hasDeparted(link.peer); }
  void fault(FaultKind kind, const Link& link, uint64_t header);

  void stage(const Combine& move);
  void spread(const Pieces& move);
  void combine(const Combine& move);
  std::byte* placeForResult(const Combine& move);
  void collect(const Pieces& move);
  const std::byte* readInput(uint64_t offset, uint32_t bytes);
  void writeOutput(uint64_t offset, const std::byte* from, uint32_t bytes) const;
  void send(Link& link, const std::byte* payload, uint32_t bytes);
  void ringAll(const Ports& ports);
  void release(Link& link);

  LinkTable links_;
  std::vector<Peer> peers_;
  Proxy* driven_;
  Status& status_;
  const VectorCode& code_ = vectorCodes().front();

  size_t unpackedStride_ = 0;
  std::vector<std::byte> unpacked_;  ///< A place for each source of a combine, and for its result.
  std::vector<std::byte> scaled_;
  size_t scratchStride_ = 0;
  std::unique_ptr<std::byte[]> scratch_;  ///< For each channel, if there are staged algorithms.
  Task inScratch_;                        ///< A staged task, as its moves see it.

  Context context_;
  bool thorough_ = false;
  Outcome outcome_ = Outcome::done;
};

}  // namespace braid::cpu
