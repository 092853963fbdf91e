#include "network/decoders.hpp"

#include <functional>

#include "bootstrap/address_list.hpp"
#include "bootstrap/control_message.hpp"
#include "protocol/report.hpp"

namespace braid::test {
namespace {

using Input = std::span<const std::byte>;

/// The input's first byte chooses the first sequence number, the size of each read, and whether the receiver frees
/// slots.
void feedFrames(Input input) {
  if (input.empty()) return;
  const auto mode = std::to_integer<size_t>(input[0]);
  NetworkRank rank(0, mode % 2 == 0 ? 0 : UINT64_MAX - 1);
  FrameReader reader(rank.links, 2);
  Link ring = rank.links.link({0, 0, Route::ring, 0}, Direction::in);
  std::vector<OutgoingFrame> credits;
  for (input = input.subspan(1); !input.empty();) {
    const size_t piece = std::min(input.size(), 1 + mode / 4);
    reader.read(input.first(piece));
    input = input.subspan(piece);
    if (mode % 4 < 2) continue;
    while (hasArrived(*ring.header(), ring.sequence)) *ring.credit = ++ring.sequence;
    rank.links.collectUrgentCredits(credits);
  }
}

void feedControl(Input input) {
  while (const auto message = decodeControl(input, 8)) {
    if (message->kind == ControlMessage::Kind::departures) std::ignore = message->departures();
  }
}

void feedReports(Input input) {
  while (!input.empty()) RankReport::decode(input, 8);
}

void feedAddressList(Input input) {
  AddressList addressList;
  std::ranges::copy(input.first(std::min(input.size(), sizeof addressList)), writableBytesOf(addressList).begin());
  if (addressList.toString().empty()) fail(ncclInternalError, "the address list is malformed");
}

}  // namespace

int feedDecoders(Input input) {
  int accepted = 0;
  for (const auto feed : {feedFrames, feedControl, feedReports, feedAddressList}) {
    try {
      feed(input);
      ++accepted;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right outcome.
    }
  }
  return accepted;
}

}  // namespace braid::test

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  braid::test::feedDecoders(std::as_bytes(std::span(data, size)));
  return 0;
}
