// The frames of network links, and the choice of addresses and RDMA devices.
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "bootstrap/address_list.hpp"
#include "network/decoders.hpp"
#include "transport/network/ucx.hpp"

namespace braid::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

/// Both ends of the ring link from rank 2 to rank 0, with sequence numbers that are about to wrap around.
class Frames : public testing::Test {
 protected:
  static constexpr uint64_t kFirst = UINT64_MAX - 1;

  /// Fills a slot as a kernel would, and returns the bytes that the proxy would send for it.
  std::vector<std::byte> send(Protocol protocol, uint32_t value) {
    if (protocol == Protocol::ll) {
      *reinterpret_cast<uint64_t*>(out.area(protocol)) = llWord(value, out.sequence);
    } else {
      std::memcpy(out.area(protocol), &value, sizeof value);
    }
    *out.filling() = fillingWord(protocol, sizeof value);
    *out.header() = headerWord(out.sequence, 77);
    ++out.sequence;
    std::vector<OutgoingFrame> frames;
    sender.links.collectFilled(frames);
    std::vector<std::byte> stream;
    for (const OutgoingFrame& outgoing : frames) {
      std::ranges::copy(bytesOf(outgoing.frame), std::back_inserter(stream));
      std::ranges::copy(outgoing.payload, std::back_inserter(stream));
    }
    return stream;
  }

  void expectRefused(const Frame& frame, const std::string& cause, int peer = 2) {
    EXPECT_THAT([&] { receiver.links.reserve(peer, frame); }, testing::ThrowsMessage<Error>(HasSubstr(cause)));
  }

  NetworkRank sender{2, kFirst};
  NetworkRank receiver{0, kFirst};
  Link out = sender.links.link({2, 0, Route::ring, 0}, Direction::out);
  Link in = receiver.links.link({0, 0, Route::ring, 0}, Direction::in);
  FrameReader reader{receiver.links, 2};
};

TEST_F(Frames, ArriveInAnyOrderAndAnyPieces) {
  const auto first = send(Protocol::ll, 11);
  reader.read(send(Protocol::simple, 22));
  for (const std::byte& next : first) {
    EXPECT_FALSE(hasArrived(*in.header(), in.sequence));
    reader.read({&next, 1});
  }
  EXPECT_EQ(*in.header(), headerWord(kFirst, 77));
  // A GPU thread waits for two LL words at once, so the second needs its flag too.
  const auto* words = reinterpret_cast<const uint64_t*>(in.area(Protocol::ll));
  EXPECT_EQ(words[0], llWord(11, kFirst));
  EXPECT_EQ(words[1] >> 32, llFlag(kFirst));
  ++in.sequence;
  EXPECT_EQ(*reinterpret_cast<const uint32_t*>(in.area(Protocol::simple)), 22U);
}

TEST_F(Frames, CreditsWaitForDataUntilHalfTheSlotsAreUsed) {
  std::vector<OutgoingFrame> credits;
  for (const size_t expected : {0, 0, 1}) {
    reader.read(send(Protocol::simple, 1));
    *in.credit = ++in.sequence;
    receiver.links.collectUrgentCredits(credits);
    ASSERT_EQ(credits.size(), expected);
  }
  FrameReader back(sender.links, 0);
  Frame overtaken = credits[0].frame;
  --overtaken.sequence;
  back.read(bytesOf(credits[0].frame));
  back.read(bytesOf(overtaken));
  EXPECT_EQ(*out.credit, kFirst + 3);
}

TEST_F(Frames, ThatNoPeerMaySendAreRefused) {
  const Frame good{Frame::Kind::slot, uint8_t(Protocol::simple), uint8_t(Route::ring), 0, 0, uint32_t(kFirst), 8};
  const auto with = [&](auto field, auto value) {
    Frame frame = good;
    frame.*field = value;
    return frame;
  };
  expectRefused(good, "rank 1 sent a frame for a link that it does not have", 1);
  expectRefused(with(&Frame::kind, Frame::Kind{9}), "does not have");
  expectRefused(with(&Frame::route, 200), "does not have");
  expectRefused(with(&Frame::channel, 1), "does not have");
  expectRefused(with(&Frame::port, UINT32_MAX), "does not have");
  expectRefused(with(&Frame::bytes, NetworkRank::kSimpleBytes + 1), "which no slot holds");
  expectRefused(with(&Frame::protocol, 1), "which no slot holds");
  expectRefused(with(&Frame::sequence, good.sequence + 4), "without a credit");
  expectRefused({Frame::Kind::credit, 0, uint8_t(Route::pair), 0, 2, good.sequence + 1}, "never sent");
  receiver.links.reserve(2, good);
  expectRefused(good, "without a credit");
}

TEST_F(Frames, DamagedStreamsAreRefusedOrHarmless) {
  std::vector<std::byte> stream{std::byte{0x23}};
  for (const Protocol protocol : {Protocol::ll, Protocol::simple, Protocol::ll}) {
    std::ranges::copy(send(protocol, 5), std::back_inserter(stream));
  }
  const int intact = feedDecoders(stream);
  std::mt19937 random(1);
  int refused = 0;
  for (int i = 0; i < 500; ++i) {
    std::vector<std::byte> damaged = stream;
    damaged[random() % damaged.size()] = static_cast<std::byte>(random());
    refused += feedDecoders(damaged) < intact ? 1 : 0;
  }
  EXPECT_GT(refused, 100);
}

TEST(AddressList, KeepsRoomForBothFamilies) {
  std::vector<IpAddress> hosts(30);
  for (size_t i = 0; i < hosts.size(); ++i) hosts[i] = {i < 10 ? AF_INET6 : AF_INET, {std::byte{10}, std::byte(i)}};
  const AddressList list = AddressList::advertising(hosts);
  EXPECT_EQ(list.hosts(AF_INET6), std::vector(hosts.begin(), hosts.begin() + 4));
  EXPECT_EQ(list.hosts(AF_INET), std::vector(hosts.begin() + 10, hosts.begin() + 14));
}

TEST(RdmaPorts, FollowNcclsSettings) {
  std::string root = std::filesystem::temp_directory_path() / "braid-test-XXXXXX";
  ASSERT_NE(mkdtemp(root.data()), nullptr);
  for (const std::string port :
       {"mlx5_1/ports/1", "mlx5_1/ports/2", "mlx5_10/ports/1", "mlx5_2/ports/1", "hfi0/ports/1"}) {
    const auto folder = std::filesystem::path(root) / "sys/class/infiniband" / port;
    std::filesystem::create_directories(folder);
    std::ofstream(folder / "state") << (port.starts_with("mlx5_2") ? "1: DOWN\n" : "4: ACTIVE\n");
  }
  Settings settings;
  settings.topology.systemRoot = root;
  const auto under = [&](const char* list, const std::vector<std::string>& nearest = {}) {
    settings.network.rdmaDevices = NameFilter(list, true);
    return rdmaPorts(settings, nearest);
  };
  EXPECT_THAT(under("mlx5"), ElementsAre("mlx5_10:1", "mlx5_1:1", "mlx5_1:2"));
  EXPECT_THAT(under("=mlx5_1:2, hfi0"), ElementsAre("hfi0:1", "mlx5_1:2"));
  EXPECT_THAT(under("^mlx5_1"), ElementsAre("hfi0:1"));
  EXPECT_THAT(under("^=mlx5_1"), ElementsAre("hfi0:1", "mlx5_10:1"));
  EXPECT_THAT(under("mlx5", {"mlx5_10", "hfi0"}), ElementsAre("mlx5_10:1"));
  settings.network.rdmaDisabled = true;
  EXPECT_THAT(under("mlx5"), ElementsAre());
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace braid::test
