// Runs single steps on one CPU rank's links, never waiting.
#pragma once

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
  };

  Stepper(const Connections& connections, uint64_t firstSequence, Status& status);

  /// With `thorough`, a link that is not ready is a fault if its peer has left.
  Outcome attempt(const Step& step, const Context& context, bool thorough);

 private:
  template <class Visitor>
  void forEachLink(const Ports& ports, Direction direction, Visitor visit);
  void awaitRoom(Link& link);
  void awaitSlot(const Link& link, uint32_t bytes);
  [[nodiscard]] bool hasLeft(const Link& link) const { return thorough_ && status_.hasDeparted(link.peer); }
  void fault(FaultKind kind, const Link& link, uint64_t header);

  void spread(const Pieces& move);
  void combine(const Combine& move);
  void collect(const Pieces& move);
  const std::byte* readInput(uint64_t offset, uint32_t bytes);
  void writeOutput(uint64_t offset, const std::byte* from, uint32_t bytes) const;
  void send(Link& link, const std::byte* payload, uint32_t bytes) const;
  void ringAll(const Ports& ports);
  void release(Link& link);

  LinkTable links_;
  std::vector<Doorbell> doorbells_;
  Status& status_;
  const VectorCode& code_ = vectorCodes().front();

  size_t unpackedStride_ = 0;
  std::vector<std::byte> unpacked_;  ///< A place for each source of a combine, and for its result.
  std::vector<std::byte> scaled_;

  Context context_;
  bool thorough_ = false;
  Outcome outcome_ = Outcome::done;
};

}  // namespace braid::cpu
