// The trial of GPUDirect RDMA, and links whose slots lie in GPU memory. UCX's cma transport stands in for a NIC: it too
// reads a sender's memory without the sender's help.
#include "rdma/wired_ranks.hpp"

namespace braid::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class GpuDirectOnHost : public testing::Test {
 protected:
  // UCX reads by cma from a peer that may fail only if this is set.
  void SetUp() override { setenv("UCX_CMA_MEMORY_INVALIDATE", "y", 1); }

  [[nodiscard]] Ucx::Request over(const char* transports) const {
    return {.interface = "lo", .overrides = {{"TLS", transports}}, .gpu = gpu};
  }

  std::shared_ptr<StandInGpu> gpu = std::make_shared<StandInGpu>();
};

TEST_F(GpuDirectOnHost, TheTrialPassesWhereTheReceiverReadsTheMemory) {
  std::vector<std::string> steps;
  gpu->onCopy = [&](std::span<std::byte> copied) { steps.push_back(formatBytes(copied.size())); };
  gpu->onFlush = [&] { steps.emplace_back("flush"); };
  // Over TCP a write needs the receiver's help, so only the reads are proved.
  EXPECT_FALSE(Ucx(over("tcp,cma")).proveGpuDirect(1));
  EXPECT_THAT(steps, testing::ElementsAre("128 B", "flush", "128 B", "256 KiB", "flush", "256 KiB", "16 KiB"));
}

TEST_F(GpuDirectOnHost, TheTrialFailsWhereUcxWouldCopy) {
  EXPECT_THAT([&] { Ucx(over("tcp")).proveGpuDirect(0.05); }, ThrowsMessage<Error>(HasSubstr("through the host")));
}

TEST_F(GpuDirectOnHost, TheTrialTellsAnRdmaReadFromSendsOverTheSamePort) {
  if (!hasSoftRoce()) GTEST_SKIP() << "needs scripts/softroce-check";
  EXPECT_TRUE(Ucx({.rdmaPorts = {"rxe0:1"}, .gpu = gpu}).proveGpuDirect(30));
  const Ucx sending({.rdmaPorts = {"rxe0:1"}, .overrides = {{"RNDV_SCHEME", "am"}}, .gpu = gpu});
  EXPECT_THAT([&] { sending.proveGpuDirect(1); }, ThrowsMessage<Error>(HasSubstr("through the host")));
}

TEST_F(GpuDirectOnHost, TheTrialFindsOneWrongBitAndAFailedFlush) {
  const Ucx ucx(over("tcp,cma"));
  gpu->onCopy = [copies = 0](std::span<std::byte> copied) mutable {
    if (++copies == 3) copied.back() ^= std::byte{1};
  };
  EXPECT_THAT([&] { ucx.proveGpuDirect(30); }, ThrowsMessage<Error>(HasSubstr("256 KiB that the NIC moved")));
  gpu->onFlush = [] { fail(ncclUnhandledCudaError, "cannot flush"); };
  EXPECT_THAT([&] { ucx.proveGpuDirect(30); }, ThrowsMessage<Error>(HasSubstr("cannot flush")));
}

TEST_F(GpuDirectOnHost, EqualRequestsShareAContext) {
  const Ucx first(over("tcp"));
  EXPECT_EQ(&Ucx(over("tcp")).context(), &first.context());
  EXPECT_NE(&Ucx(over("tcp,cma")).context(), &first.context());
  gpu = std::make_shared<StandInGpu>();
  EXPECT_NE(&Ucx(over("tcp")).context(), &first.context());
}

/// Rank 0 has its slots for rank 1 in GPU memory, and all other slots lie in host memory.
class MixedSlots : public GpuDirectOnHost {
 protected:
  static constexpr auto kUcx = PeerPath::Kind::ucx;

  void SetUp() override {
    GpuDirectOnHost::SetUp();
    Ucx::Request request = hasSoftRoce() ? Ucx::Request{.rdmaPorts = {"rxe0:1"}, .gpu = gpu} : over("tcp,cma");
    first = std::make_unique<WiredRank>(0, request,
                                        std::vector<PeerPath>{{}, {.kind = kUcx, .usesDeviceSlots = true}, {kUcx}});
    third = std::make_unique<WiredRank>(2, request, std::vector<PeerPath>{{kUcx}, {}, {}});
    request.gpu = nullptr;
    second =
        std::make_unique<WiredRank>(1, request, std::vector<PeerPath>{{.kind = kUcx, .hasDeviceSlots = true}, {}, {}});
    first->connectWith(*second);
    first->connectWith(*third);
    const std::vector<std::byte> greeting = patternOf(8);
    for (WiredRank* peer : {second.get(), third.get()}) ASSERT_EQ(first->send(*peer, 0, greeting), greeting);
  }

  std::unique_ptr<WiredRank> first;
  std::unique_ptr<WiredRank> second;
  std::unique_ptr<WiredRank> third;
};

TEST_F(MixedSlots, OnlyTheLinksWithOnePeerLieOnTheGpuAndAreFlushedBeforeTheyArrive) {
  const auto isOnGpu = [&](int peer, Direction direction) {
    const auto offset = uintptr_t(first->link(peer, direction).bulk) - uintptr_t(first->parts.deviceBulk.get());
    return offset < first->parts.links->deviceBytes();
  };
  EXPECT_TRUE(isOnGpu(1, Direction::in) && isOnGpu(1, Direction::out));
  EXPECT_FALSE(isOnGpu(2, Direction::in) || isOnGpu(2, Direction::out));

  uint64_t flushes = 0;
  gpu->onFlush = [&] {
    EXPECT_FALSE(hasArrived(*first->link(1, Direction::in, flushes).header(), flushes));
    ++flushes;
  };
  uint64_t sequence = 0;
  for (const size_t bytes : {1U, 129U, WiredRank::kSlotBytes}) {
    const std::vector<std::byte> payload = patternOf(bytes);
    for (WiredRank* peer : {second.get(), third.get()}) {
      EXPECT_TRUE(peer->send(*first, sequence, payload) == payload) << bytes << " from " << peer->parts.rank;
      EXPECT_TRUE(first->send(*peer, sequence + 1, payload) == payload) << bytes << " to " << peer->parts.rank;
    }
    EXPECT_EQ(flushes, ++sequence);
  }
}

// After a rendezvous, the pass that brings the payload would publish the header too.
TEST_F(MixedSlots, ALargePayloadIsWrittenBeforeItsFlagIsSent) {
  const std::vector<std::byte> payload = patternOf(WiredRank::kSlotBytes);
  ASSERT_TRUE(third->send(*first, 0, payload) == payload);
  const Link out = third->link(0, Direction::out, 1);
  const Link in = first->link(2, Direction::in, 1);
  std::ranges::copy(payload, out.area(Protocol::simple));
  *out.filling() = fillingWord(Protocol::simple, payload.size());
  *out.header() = headerWord(1, 0);
  std::vector<OutgoingFrame> frames;
  third->parts.links->collectFilled(frames);
  EXPECT_EQ(frames.at(0).target, reinterpret_cast<uintptr_t>(in.area(Protocol::simple)));
  third->wire->send(frames, nullptr);
  const auto isWritten = [&] {
    return std::ranges::equal(payload, std::span(in.area(Protocol::simple), payload.size()));
  };
  for (const Deadline limit(Seconds(60)); !isWritten() && !limit.expired();) {
    third->wire->progress();
    if (!isWritten()) first->wire->progress();
  }
  EXPECT_TRUE(isWritten());
  EXPECT_FALSE(hasArrived(*in.header(), 1));
  for (const Deadline limit(Seconds(60)); !hasArrived(*in.header(), 1) && !limit.expired();) {
    third->wire->progress();
    first->wire->progress();
  }
  EXPECT_TRUE(hasArrived(*in.header(), 1));
}

TEST_F(MixedSlots, AShortPayloadIsPaddedOnlyIfItTouchesGpuMemory) {
  constexpr size_t kLastPadded = 127;
  for (WiredRank* peer : {second.get(), third.get()}) {
    const int rank = peer->parts.rank;
    peer->link(0, Direction::out).area(Protocol::simple)[kLastPadded] = std::byte{9};
    peer->send(*first, 0, patternOf(4));
    EXPECT_EQ(first->link(rank, Direction::in).area(Protocol::simple)[kLastPadded], std::byte(rank == 1 ? 9 : 0));
  }
}

TEST_F(MixedSlots, AFailedFlushIsAnErrorAndTheSlotNeverArrives) {
  gpu->onFlush = [] { fail(ncclUnhandledCudaError, "cannot flush"); };
  EXPECT_THAT([&] { second->send(*first, 0, patternOf(500)); }, ThrowsMessage<Error>(HasSubstr("cannot flush")));
  EXPECT_FALSE(hasArrived(*first->link(1, Direction::in).header(), 0));
}

}  // namespace
}  // namespace braid::test
