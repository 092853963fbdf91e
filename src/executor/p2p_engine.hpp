// What asynchronous calls need of a CPU executor beyond running a call to its end.
#pragma once

#include "plan/task.hpp"

namespace braid {

/// Carries sends and receives that start and end one by one, while others are in flight. Its user must hold the
/// communicator.
class P2pEngine {
 public:
  virtual ~P2pEngine() = default;

  /// A peer may have one task in flight in each direction. The task must stay where it is until it has ended.
  virtual void start(const Task& task) = 0;
  /// Moves all that can move, or else idles for a moment; Executor::wake() cuts that short. Returns false on an abort
  /// or a fault.
  [[nodiscard]] virtual bool advance() = 0;
  [[nodiscard]] virtual bool isCarrying(const Task& task) const = 0;

  /// Whether the start of a send from that peer has arrived.
  [[nodiscard]] virtual bool hasSendFrom(int peer) = 0;
  /// Whether data has arrived for a collective that this rank has not begun.
  [[nodiscard]] virtual bool isAwaited() = 0;
};

}  // namespace braid
