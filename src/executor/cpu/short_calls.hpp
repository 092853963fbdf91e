// Runs a lone direct call of one round from start to end, with no cursor. It fills the same slots as any other way to
// run the call, and a wait that lasts makes the same checks.
#pragma once

#include "executor/cpu/moves.hpp"

namespace braid::cpu {

class ShortCalls {
 public:
  ShortCalls(const Connections& connections, LinkEnds& ends, Workbench& bench, const Status& status, Doorbell doorbell)
      : ends_(ends),
        bench_(bench),
        status_(status),
        doorbell_(doorbell),
        isCrowded_(connections.crowded),
        sharesMemoryWithAll_(!connections.proxy) {}

  [[nodiscard]] bool takes(const Shape& shape) const {
    const Collective kind = shape.collective;
    if (!sharesMemoryWithAll_ || shape.rounds != 1 || shape.channels != 1) return false;
    if (shape.algorithm == Algorithm::twoShot) return kind == Collective::allReduce;
    return shape.algorithm == Algorithm::oneShot &&
           (kind == Collective::allReduce || kind == Collective::allGather || kind == Collective::reduceScatter ||
            kind == Collective::broadcast);
  }

  /// Returns false if it gave up.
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

  LinkEnds& ends_;
  Workbench& bench_;
  const Status& status_;
  Doorbell doorbell_;
  bool isCrowded_;
  bool sharesMemoryWithAll_;
};

}  // namespace braid::cpu
