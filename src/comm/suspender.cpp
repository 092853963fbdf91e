#include "comm/suspender.hpp"

#include "comm/init/multicast_team.hpp"

namespace braid {
namespace {

/// What each rank contributes to a suspend's all-gather.
struct SuspendFacts {
  uint64_t collectives = 0;
  uint64_t keepsAllSlots = 0;
};

std::unique_ptr<Tracer::Span> traced(const Dispatcher& dispatcher, std::string_view name) {
  return dispatcher.tracer ? std::make_unique<Tracer::Span>(*dispatcher.tracer, name) : nullptr;
}

}  // namespace

/// What each rank contributes to a resume's first all-gather.
struct Suspender::ResumeFacts {
  Address exchange;
  std::optional<FabricHandle> fabric;
  bool isReady = false;
};

SuspendableArena* Suspender::arenaOf(const Connections& connections) {
  for (const auto& transport : connections.transports) {
    if (auto* arena = dynamic_cast<SuspendableArena*>(transport.get())) return arena;
  }
  return nullptr;
}

void Suspender::runOrFailAllRanks(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception&) {
    const Error error = currentError();
    error.code() == ncclRemoteError ? parts_.health.conclude(error) : parts_.health.fail(error);
  }
  parts_.health.throwIfFailed();
}

/// LL's flag is zero once in 2^32 slots. The sender cleans a link's slots shortly before that (Link::cleanIfDue()), and
/// zeros that came after the cleaning would pass for data.
bool Suspender::isZeroAboutToBeAFlag() const {
  if (parts_.arena == nullptr) return false;
  // For a link of n slots, the cleaning begins 2n slots before the flag is zero. The sender's count of slots cannot be
  // read here, but the receiver's credit can, and that trails the count by at most n. So the margin is 3n.
  constexpr uint32_t kMostSlotsOfLink = UINT8_MAX;
  constexpr uint32_t kMargin = 3 * kMostSlotsOfLink;
  const auto isNear = [](uint64_t credit) { return static_cast<uint32_t>(credit) >= UINT32_MAX - kMargin; };
  return std::ranges::any_of(ArenaLayout(machine()).credits(), [&](ByteRange credits) {
    return std::ranges::any_of(parts_.arena->readWords(credits), isNear);
  });
}

void Suspender::release(const Block& barrierBlock) {
  if (parts_.nvls != nullptr) parts_.nvls->release();
  if (parts_.arena != nullptr) parts_.arena->release(idle_);
  if (buffers_ != nullptr) buffers_->release(barrierBlock);
}

void Suspender::suspend(const Block& barrierBlock) {
  const auto span = traced(parts_.dispatcher, "CommSuspend");
  runOrFailAllRanks([&] {
    if (buffers_ != nullptr) buffers_->awaitDevice();
    parts_.health.throwIfFailed();
    const Health::InMeeting meeting(parts_.health, Meeting::suspend);
    const SuspendFacts own{CallLog(parts_.dispatcher.parts.executor->status()).last(), isZeroAboutToBeAFlag()};
    const std::vector<SuspendFacts> all = parts_.ring.allGather(own, untilFailure());
    const auto [least, most] = std::ranges::minmax_element(all, {}, &SuspendFacts::collectives);
    if (least->collectives != most->collectives) {
      return parts_.health.concludeSuspendMismatch(least->collectives + 1, static_cast<int>(most - all.begin()),
                                                   static_cast<int>(least - all.begin()));
    }
    idle_.clear();
    if (std::ranges::none_of(all, &SuspendFacts::keepsAllSlots)) idle_ = ArenaLayout(machine()).slotsOfCollectives();
    parts_.lifeCycle.suspend();
    release(barrierBlock);
    log::info(log::kAlloc, "rank {} is suspended", parts_.rank);
  });
}

void Suspender::resume(const Block& barrierBlock) {
  const auto span = traced(parts_.dispatcher, "CommResume");
  MemoryHandle arena;
  std::optional<DescriptorExchange> exchange;
  Multicast* multicast = nullptr;
  ResumeFacts own;
  std::optional<Error> allocationError;
  try {
    if (buffers_ != nullptr) buffers_->restore(barrierBlock);
    if (parts_.nvls != nullptr) multicast = &parts_.nvls->restore();
    if (parts_.arena != nullptr) arena = parts_.arena->restore();
    if (arena.file) own.exchange = exchange.emplace(parts_.secret, parts_.rank).address();
    own.fabric = arena.fabric;
    own.isReady = true;
  } catch (const std::exception&) {
    allocationError = currentError();
  }
  runOrFailAllRanks([&] {
    const Health::InMeeting meeting(parts_.health, Meeting::resume);
    const std::vector<ResumeFacts> all = parts_.ring.allGather(own, untilFailure());
    if (const auto lacking = std::ranges::find(all, false, &ResumeFacts::isReady); lacking != all.end()) {
      const std::string peer = parts_.health.describe(static_cast<int>(lacking - all.begin()));
      if (!allocationError) allocationError = Error(ncclRemoteError, text("{} cannot get its memory back", peer));
      return release(barrierBlock);
    }
    reattachPeers(arena, all, exchange ? &*exchange : nullptr);
    if (multicast != nullptr) reconnect(*multicast);
    if (buffers_ != nullptr) buffers_->shareRegisteredBuffers();
    // A kernel may start only once all peers' buffers are mapped here, and their owners see to that.
    parts_.ring.allGather(uint8_t{}, untilFailure());
    parts_.lifeCycle.resume();
    log::info(log::kAlloc, "rank {} has resumed", parts_.rank);
  });
  if (allocationError)
    fail(allocationError->code(), "{}; the communicator stays suspended on all ranks", allocationError->what());
}

void Suspender::reattachPeers(const MemoryHandle& own, std::span<const ResumeFacts> facts,
                              DescriptorExchange* exchange) {
  if (!own) return;
  const std::vector<int32_t>& hostOfRank = machine().hostOfRank;
  std::vector<int32_t> neighbours;
  for (int peer = 0; peer < machine().ranks; ++peer) {
    if (hostOfRank[peer] != hostOfRank[parts_.rank]) continue;
    neighbours.push_back(peer);
    if (own.fabric && peer != parts_.rank) parts_.arena->reattach(peer, {.fabric = facts[peer].fabric});
  }
  if (exchange == nullptr) return;
  std::vector<Address> addresses(facts.size());
  std::ranges::transform(facts, addresses.begin(), &ResumeFacts::exchange);
  const auto take = [&](int peer, Descriptor file) { parts_.arena->reattach(peer, {.file = std::move(file)}); };
  try {
    exchange->run(neighbours, addresses, own.file, take, Deadline(Seconds::max(), &parts_.health.failureOrDeparture()));
  } catch (const Error& error) {
    // A rank that fails or dies closes its sockets a moment before the ring says why.
    if (error.code() == ncclRemoteError) parts_.health.throwCauseIfOneComes();
    throw;
  }
}

/// Plans and graphs count on NVLS by now, so unlike an init a resume cannot do without it.
void Suspender::reconnect(Multicast& multicast) {
  const Deadline deadline(Seconds::max(), &parts_.health.failureOrDeparture());
  MulticastTeam team(parts_.ring, parts_.rank, machine().hostOfRank, deadline);
  if (team.connect(multicast)) return;
  if (!team.cause().empty()) fail(ncclUnhandledCudaError, "{}", team.cause());
  parts_.health.throwCauseIfOneComes();
  fail(ncclRemoteError, "another rank cannot set NVLS up again");
}

MemoryUse Suspender::memoryUse(const Block& barrierBlock) const {
  MemoryUse use = buffers_ != nullptr ? buffers_->use(barrierBlock) : MemoryUse{};
  if (parts_.nvls != nullptr) use.suspendable += parts_.nvls->bytes();
  if (parts_.arena == nullptr) return use;
  // A CPU rank's arena is host memory already, so what must be kept of it stays where it is.
  uint64_t freed = parts_.arena->bytes();
  if (buffers_ == nullptr) {
    freed = 0;
    for (const ByteRange& slots : ArenaLayout(machine()).slotsOfCollectives()) freed += slots.bytes;
  }
  use.suspendable += freed;
  use.persistent += parts_.arena->bytes() - freed;
  return use;
}

}  // namespace braid
