// The rank under test is the unmodified library, behind its C ABI. The other process speaks the control protocol to it
// over real sockets, and answers each all-gather by giving every rank a copy of rank 0's block, changed only where
// ranks must differ.
#include "bench/made_up_job.hpp"

#include <sys/resource.h>

#include <cstdio>
#include <future>

#include "base/resource_limits.hpp"
#include "base/shared_memory.hpp"
#include "base/system.hpp"
#include "bench/entry_points.hpp"
#include "bench/nccl_library.hpp"
#include "bootstrap/check_in.hpp"
#include "bootstrap/control_ring.hpp"
#include "bootstrap/zero_runs.hpp"
#include "comm/init/rank_facts.hpp"
#include "processes.hpp"

namespace braid::bench {
namespace {

constexpr Seconds kTimeForMadeUpJob{120};

template <class T>
T blockAs(std::span<const std::byte> block) {
  T value;
  if (decodeZeroRuns(block, writableBytesOf(value)) != sizeof value)
    fail(ncclInternalError, "the library was not built with this program");
  return value;
}

/// One of the other ranks of rank 0's host. Its arena is an empty one of the size of rank 0's.
class MadeUpNeighbour {
 public:
  MadeUpNeighbour(const Secret& secret, int rank)
      : secret_(secret), rank_(rank), listener_(Address::freshLocal(), sizeof rank_, secret) {}

  [[nodiscard]] Address address() const { return listener_.address(); }

  /// Takes rank 0's arena, and answers with one of its own.
  void tradeArenas(const Address& first, const Deadline& deadline) {
    const Descriptor given = listener_.await(deadline, "rank 0").socket.receiveDescriptor(deadline, "rank 0");
    const Descriptor own = createMemoryFile(lseek(given.get(), 0, SEEK_END));
    connectToListener(first, secret_, bytesOf(rank_), deadline, "rank 0").sendDescriptor(own, deadline, "rank 0");
  }

 private:
  Secret secret_;
  int32_t rank_;
  Listener listener_;
};

/// All ranks but rank 0. They share one listener. As the last rank, this is sent rank 0's block of each all-gather.
class MadeUpRanks : ControlConnections::Handler {
 public:
  MadeUpRanks(const Secret& secret, int ranks, int hosts)
      : ranks_(ranks), hosts_(hosts), connections_(secret, ranks - 1, ranks, loadSettings(), *this) {
    for (int rank = 1; rank < ranks && hostOf(rank) == 0; ++rank) neighbours_.emplace_back(secret, rank);
  }

  /// Returns once rank 0 has left.
  void play(Listener& root) {
    const Listener::Connection checkIn = root.await(deadline_, "rank 0");
    const auto request = checkIn.helloAs<CheckIn>();
    CheckInReply{.code = request.code, .successor = connections_.addressList(), .cause = request.cause}.sendOn(
        checkIn.socket);
    if (request.code != ncclSuccess) return;
    connections_.setAddresses(0, request.addresses);
    connections_.dial(0);
    while (!hasLeft_) {
      deadline_.check("rank 0");
      std::vector<pollfd> watched;
      std::chrono::milliseconds limit = Deadline::kCheckInterval;
      connections_.watch(watched, limit);
      poll(watched.data(), watched.size(), static_cast<int>(limit.count()));
      connections_.serve(watched);
    }
  }

 private:
  [[nodiscard]] int hostOf(int rank) const { return rank * hosts_ / ranks_; }

  void opened(int /*peer*/) override {}
  void lost(int /*peer*/, DepartureKind /*how*/, std::string_view /*tried*/) override { hasLeft_ = true; }

  void received(int /*peer*/, ControlMessage message) override {
    hasLeft_ |= message.kind == ControlMessage::Kind::departures;
    if (message.kind != ControlMessage::Kind::blocks || message.origin != 0 || message.number < nextNumber_) return;
    nextNumber_ = message.number + 1;
    BruckAllGather::forEachBlock(0, message.body, ranks_, [&](int rank, std::span<const std::byte> block) {
      if (rank == 0) answer(message.number, block);
    });
    ++gathers_;
  }

  void answer(uint64_t number, std::span<const std::byte> first) {
    constexpr size_t kMessageBytes = 32 * kKiB;
    ControlMessage message{.kind = ControlMessage::Kind::blocks, .origin = 1, .number = number};
    for (int rank = 1; rank < ranks_; ++rank) {
      appendBlock(rank, first, message.body);
      if (message.body.size() < kMessageBytes && rank + 1 < ranks_) continue;
      Bytes frame;
      message.appendTo(frame);
      connections_.send(0, frame);
      message.origin = rank + 1;
      message.body.clear();
    }
    if (gathers_ != kFactsGather) return;
    hasTopology_ = blockAs<RankFacts>(first).namesTopologyFile;
    trading_ = std::async(std::launch::async, [this, exchange = blockAs<RankFacts>(first).exchange] {
      for (MadeUpNeighbour& neighbour : neighbours_) neighbour.tradeArenas(exchange, deadline_);
    });
  }

  void appendBlock(int rank, std::span<const std::byte> first, Bytes& body) const {
    const int host = hostOf(rank);
    if (gathers_ == kAddressGather) {
      const AddressList& shared = connections_.addressList();
      const AddressList successor = rank + 1 < ranks_ ? shared : blockAs<RingAddresses>(first).own;
      BruckAllGather::append(encodeZeroRuns(bytesOf(RingAddresses{shared, successor})), body);
    } else if (gathers_ == kFactsGather) {
      auto facts = blockAs<RankFacts>(first);
      facts.process = getpid();
      facts.kernel += host;
      facts.network += host;
      facts.hostKey += host;
      if (host > 0) facts.host = FixedText<64>(text("made-up-host-{}.example", host));
      if (host == 0) facts.exchange = neighbours_[rank - 1].address();
      BruckAllGather::append(encodeZeroRuns(bytesOf(facts)), body);
    } else {
      const bool isSilent = hasTopology_ && gathers_ == kRoutesGather && hostOf(rank - 1) == host;
      BruckAllGather::append(isSilent ? first.first(0) : first, body);
    }
  }

  static constexpr int kAddressGather = 0;
  static constexpr int kFactsGather = 1;
  static constexpr int kRoutesGather = 3;  ///< Only with a topology file, and only each host's first rank has a block.

  const int ranks_;
  const int hosts_;
  const Deadline deadline_{kTimeForMadeUpJob};
  ControlConnections connections_;
  std::deque<MadeUpNeighbour> neighbours_;
  std::future<void> trading_;
  int gathers_ = 0;  ///< How many have been answered.
  uint64_t nextNumber_ = 0;
  bool hasTopology_ = false;
  bool hasLeft_ = false;
};

/// The process's CPU time in seconds, and the peak of its resident memory in MiB.
std::pair<double, double> usageSoFar() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const auto secondsOf = [](timeval time) { return double(time.tv_sec) + double(time.tv_usec) / 1e6; };
  return {secondsOf(usage.ru_utime) + secondsOf(usage.ru_stime), double(usage.ru_maxrss) * kKiB / kMiB};
}

void measureInit(const ncclUniqueId& id, int ranks, int hosts) {
  const EntryPoints api(ownLibraryPath());
  ncclComm_t comm = nullptr;
  const double before = usageSoFar().first;
  const auto start = Clock::now();
  api.check(api.braidInit(&comm, ranks, id, 0, braidDeviceCpu));
  const double seconds = Seconds(Clock::now() - start).count();
  const auto [after, peak] = usageSoFar();
  api.check(api.destroy(comm));
  std::puts(text("# Init of one CPU rank, whose peers are made up\n"
                 "#{:>7} {:>7} {:>10} {:>14} {:>14}\n{:>8} {:>7} {:>10.1f} {:>14.1f} {:>14.1f}",
                 "ranks", "hosts", "time (ms)", "CPU time (ms)", "peak RSS (MiB)", ranks, hosts, 1e3 * seconds,
                 1e3 * (after - before), peak)
                .c_str());
}

}  // namespace

int measureMadeUpJob(int ranks, int hosts) {
  if (ranks % hosts != 0)
    fail(ncclInvalidArgument, "{} made-up ranks do not fill {} hosts evenly; see --hosts", ranks, hosts);
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) failErrno("open a pipe");
  const Descriptor reader(ends[0]);
  const Descriptor writer(ends[1]);
  return cli::runProcesses(2, [&](int process) {
    try {
      ncclUniqueId id{};
      if (process == 0) {
        if (read(reader.get(), &id, sizeof id) != sizeof id) failErrno("read the id");
        measureInit(id, ranks, hosts);
        return 0;
      }
      raiseOpenFileLimit();
      const auto secret = randomValue<Secret>();
      Listener root(Listener::OnNetwork{}, sizeof(CheckIn), secret);
      MadeUpRanks others(secret, ranks, hosts);
      id = UniqueId{.secret = secret, .root = root.addressList()}.pack();
      if (write(writer.get(), &id, sizeof id) != sizeof id) failErrno("pass on the id");
      others.play(root);
      return 0;
    } catch (const std::exception& error) {
      std::fprintf(stderr, "braid: %s\n", error.what());
      return 1;
    }
  });
}

}  // namespace braid::bench
