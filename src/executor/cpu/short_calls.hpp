// The fast path of a small lone call on a CPU: a OneShot or TwoShot call of one round on one channel runs from start to
// end with no cursor. It fills the same slots as the general path, so ranks need not agree on which they take. Each
// move first polls briefly without any check for faults; a wait that lasts makes the same checks as the general path.
#pragma once

#include "algorithm/algorithms.hpp"
#include "executor/cpu/moves.hpp"

namespace braid::cpu {

class ShortCalls {
 public:
  ShortCalls(const Connections& connections, LinkEnds& ends, Workspace& workspace, const Status& status,
             Doorbell doorbell)
      : ends_(ends),
        workspace_(workspace),
        status_(status),
        doorbell_(doorbell),
        isCrowded_(connections.crowded),
        sharesMemoryWithAll_(!connections.proxy) {}

  [[nodiscard]] bool takes(const Shape& shape) const {
    return sharesMemoryWithAll_ && shape.rounds == 1 && shape.channels == 1 && isDirect(shape.algorithm);
  }

  /// Returns false if the call gave up on an abort or a fault.
  [[nodiscard]] bool run(const Context& context);

 private:
  template <Protocol kProtocol>
  bool runUnder(const Context& context);
  template <Protocol kProtocol, class Rounds, Collective kKind>
  bool runAs(const Context& context);
  template <Protocol kProtocol>
  bool runRound(const Step& round, const Context& context);
  template <class Condition>
  bool holdsSoon(Condition holds) const;
  bool hasRoom(const Ports& ports);
  template <Protocol kProtocol, class Sizes>
  bool haveArrived(const Ports& ports, uint64_t digest, Sizes bytesOf);
  bool await(const Step& step, const Context& context);
  void inferCredits(const Ports& ports);
  template <Protocol kProtocol>
  void prefetchNextSlots(const Ports& ports, uint32_t bytes, bool runsAhead);

  LinkEnds& ends_;
  Workspace& workspace_;
  const Status& status_;
  Doorbell doorbell_;
  bool isCrowded_;
  bool sharesMemoryWithAll_;
};

}  // namespace braid::cpu
