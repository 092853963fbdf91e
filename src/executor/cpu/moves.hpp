// A step's three moves on a CPU (spread, combine and collect; see algorithm/step.hpp), over links that the caller has
// found ready. A slot is published by a release store of its header, and freed by a release store of its credit; the
// peer's doorbell is rung after either.
#pragma once

#include "algorithm/buffers.hpp"
#include "executor/cpu/copies.hpp"
#include "executor/cpu/lines.hpp"
#include "executor/cpu/link_ends.hpp"
#include "executor/cpu/single_copy.hpp"
#include "executor/cpu/vector_code.hpp"

namespace braid::cpu {

constexpr size_t kMaxSources = kMaxDirectCpuRanks;

/// Whether the output is so large that writing it through the caches would only evict the slots, both from a core's own
/// cache and from the one that ranks share.
inline bool outgrowsCaches(const Shape& shape) {
  constexpr uint64_t kForOneRank = kMiB;
  constexpr uint64_t kForAllRanks = 16 * kMiB;
  const uint64_t bytes = shape.bytes * blocksOf(shape.collective, shape.ranks, true).output;
  return bytes >= kForOneRank && bytes >= kForAllRanks / shape.ranks;
}

/// The buffers and the reduction code that moves need beside the links.
class Workspace {
 public:
  explicit Workspace(const Machine& machine) {
    size_t largestSlot = 0;
    for (const RouteCapacity& route : machine.routes) {
      stride_ = std::max<size_t>(
          {stride_, route.slotPayload[indexOf(Protocol::ll)], route.slotPayload[indexOf(Protocol::ll128)]});
      largestSlot = std::max<size_t>(largestSlot, std::ranges::max(route.slotPayload));
    }
    unpacked_.resize((kMaxSources + 1) * stride_);
    scaled_.resize(largestSlot);
    scratchStride_ = machine.scratchBytes();
    scratch_ =
        std::make_unique_for_overwrite<std::byte[]>(scratchStride_ * machine.routes[indexOf(Route::cube)].channels);
  }

  [[nodiscard]] const VectorCode& code() const { return code_; }
  /// Room for the payload of LL or LL128 slots: a place for each source of a combine, and then one for its result.
  std::byte* unpacked(size_t place) { return &unpacked_[place * stride_]; }
  /// Room for a piece of the input, multiplied by a scaled sum's factor.
  std::byte* scaled() { return scaled_.data(); }
  /// A channel's work area for Doubling and Halving.
  std::byte* scratch(int channel) { return &scratch_[channel * scratchStride_]; }
  SlotWriter& writer() { return writer_; }

 private:
  const VectorCode code_ = vectorCodes().front();
  SlotWriter writer_;
  size_t stride_ = 0;
  std::vector<std::byte> unpacked_;
  std::vector<std::byte> scaled_;
  size_t scratchStride_ = 0;
  std::unique_ptr<std::byte[]> scratch_;
};

/// Runs moves over links of any kind, under the task's protocol. With kSharedOnly, all links are in shared memory and
/// use kProtocol, so that the compiler drops the other cases.
template <bool kSharedOnly = false, Protocol kProtocol = Protocol::simple>
class Moves {
 public:
  /// `singleCopy` is null unless it covers the task, and has then borrowed the step's pieces.
  Moves(LinkEnds& ends, Workspace& workspace, const Task& task, const Context& context,
        SingleCopy* singleCopy = nullptr)
      : ends_(ends),
        workspace_(workspace),
        task_(task),
        channel_(context.channel),
        digest_(context.digest),
        singleCopy_(singleCopy) {}

  void spread(const Pieces& move) {
    if (move.ports.count == 0) return;
    const bool alike = move.stride == 0;
    const std::byte* common = alike ? readInput(move.offset, move.bytesOf(0)) : nullptr;
    ends_.forEach(move.ports, channel_, Direction::out, [&](Link& link, int i) {
      send(link, alike ? common : readInput(move.offsetOf(i), move.bytesOf(i)), move.bytesOf(i));
    });
    ringAll(move.ports);
  }

  void combine(const Combine& move) {
    const size_t count = move.sources(task_.shape.rank);
    if (count == 0) return;
    std::array<const std::byte*, kMaxSources> sources;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    if (move.input != kNowhere) sources[move.inputPlace(task_.shape.rank)] = readInput(move.input, move.bytes);
    ends_.forEach(move.from, channel_, Direction::in,
                  [&](Link& link, int i) { sources[i] = receive(link, move.bytes, workspace_.unpacked(i)); });

    const std::byte* result = sources[0];
    if (count > 1 && move.bytes > 0) {
      std::byte* place = placeForResult(move);
      workspace_.code().reduce(task_.reduction, move.finishes, {sources.data(), count}, place, move.bytes);
      result = place;
    }
    ends_.forEach(move.to, channel_, Direction::out, [&](Link& link, int) { send(link, result, move.bytes); });
    ringAll(move.to);
    if (move.output != kNowhere) writeOutput(move.output, result, move.bytes);
    ends_.forEach(move.from, channel_, Direction::in, [&](Link& link, int) { release(link); });
  }

  void collect(const Pieces& move) {
    ends_.forEach(move.ports, channel_, Direction::in, [&](Link& link, int i) {
      if (const uint32_t bytes = move.bytesOf(i); bytes > 0) {
        // Flagged lines are unpacked straight into the output.
        writeOutput(move.offsetOf(i), receive(link, bytes, task_.output + move.offsetOf(i)), bytes);
      }
      release(link);
    });
  }

 private:
  static bool isNetwork(const Link& link) { return !kSharedOnly && link.isNetwork; }
  [[nodiscard]] Protocol protocolOn(const Link& link) const {
    return kSharedOnly ? kProtocol : ends_.protocolOn(link, task_.protocol);
  }

  [[nodiscard]] bool hasLoans() const { return !kSharedOnly && singleCopy_ != nullptr; }

  /// The payload of the link's slot. Flagged lines are unpacked into `room`.
  const std::byte* receive(const Link& link, uint32_t bytes, std::byte* room) const {
    const std::byte* borrowed = hasLoans() ? singleCopy_->borrowedFrom(link) : nullptr;
    return borrowed != nullptr ? borrowed : readSlot(link, protocolOn(link), bytes, room);
  }

  /// Where a combine reduces into, to save a copy: one of its destinations, preferably a Simple slot that a peer is
  /// waiting for. A network link's slot is the last choice, since a socket can send from anywhere.
  std::byte* placeForResult(const Combine& move) {
    std::byte* place = move.output != kNowhere ? task_.output + move.output : nullptr;
    if (place != nullptr && (workspace_.writer().streams(move.bytes) || (hasLoans() && singleCopy_->lends())))
      return place;
    ends_.forEach(move.to, channel_, Direction::out, [&](const Link& link, int) {
      if (protocolOn(link) == Protocol::simple && (!isNetwork(link) || place == nullptr)) {
        place = link.area(Protocol::simple);
      }
    });
    return place != nullptr ? place : workspace_.unpacked(kMaxSources);
  }

  const std::byte* readInput(uint64_t offset, uint32_t bytes) {
    if (bytes == 0) return nullptr;
    if (task_.reduction.factor == Factor::none) return task_.input + offset;
    workspace_.code().scale(task_.reduction, task_.input + offset, workspace_.scaled(), bytes);
    return workspace_.scaled();
  }

  void writeOutput(uint64_t offset, const std::byte* from, uint32_t bytes) const {
    if (bytes == 0 || task_.output + offset == from) return;
    (outgrowsCaches(task_.shape) ? copyStreaming : copyShared)(task_.output + offset, from, bytes);
  }

  void send(Link& link, const std::byte* payload, uint32_t bytes) {
    const uint64_t header = headerWord(link.sequence, digest_);
    if (isNetwork(link) && ends_.driven() != nullptr) {
      ends_.driven()->send(link, header, {payload, bytes});
    } else if (link.writesLines) {  // The links of a CPU's fan share whole slots, so one of them writes for all.
      uint64_t& headerInSlot = *link.header();
      link.cleanIfDue();
      if (!hasLoans() || !singleCopy_->offer(link, {payload, bytes}))
        fillSlot(link, protocolOn(link), payload, bytes, workspace_.writer());
      if (isNetwork(link)) storeRelaxed(*link.filling(), fillingWord(protocolOn(link), bytes));
      storeRelease(headerInSlot, header);
    }
    ++link.sequence;
    ends_.countSent(link, bytes);
  }

  void ringAll(const Ports& ports) {
    ends_.forEach(ports, channel_, Direction::out, [&](const Link& link, int) {
      if (!isNetwork(link)) ends_.ring(link);
    });
  }

  void release(Link& link) {
    storeRelease(*link.credit, ++link.sequence);
    if (!isNetwork(link)) ends_.ring(link);
  }

  LinkEnds& ends_;
  Workspace& workspace_;
  const Task& task_;
  int channel_;
  uint64_t digest_;
  SingleCopy* singleCopy_;
};

}  // namespace braid::cpu
