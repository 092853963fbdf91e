#include "comm/init/multicast_team.hpp"

#include <algorithm>

#include "base/system.hpp"
#include "bootstrap/listener.hpp"

namespace braid {

bool MulticastTeam::succeeds(const std::function<void()>& step) {
  std::optional<std::string> cause;
  try {
    step();
  } catch (const Error& error) {
    cause = error.what();
  }
  const std::vector<uint8_t> failed = ring_.allGather(uint8_t{cause.has_value()}, deadline_);
  const auto first = std::ranges::find(failed, 1);
  if (cause && first - failed.begin() == rank_) cause_ = *cause;
  return first == failed.end();
}

bool MulticastTeam::connect(Multicast& multicast) {
  const uint64_t mostBytes = std::ranges::max(ring_.allGather(uint64_t{multicast.bytes()}, deadline_));
  MemoryHandle object;
  const auto create = [&] {
    if (rank_ == first_) object = multicast.create(mostBytes);
  };
  if (!succeeds(create)) return false;
  object = broadcast(std::move(object));
  return succeeds([&] { multicast.join(object, mostBytes); }) && succeeds([&] { multicast.bind(); });
}

MemoryHandle MulticastTeam::broadcast(MemoryHandle own) {
  /// A fabric handle is plain bytes. For a descriptor, the others connect to a Unix socket.
  struct Source {
    std::optional<FabricHandle> fabric;
    Address address;
    Secret secret{};
  };
  Source source{own.fabric};
  std::optional<Listener> listener;
  if (own.file) {
    source.secret = randomValue<Secret>();
    source.address = listener.emplace(Address::freshLocal(), sizeof rank_, source.secret).address();
  }
  const std::vector<Source> sources = ring_.allGather(source, deadline_);
  const Source& first = sources[first_];
  const std::string name = text("rank {}", first_);
  if (first.fabric) return {.fabric = first.fabric};
  if (!listener) {
    const Socket socket = connectToListener(first.address, first.secret, bytesOf(rank_), deadline_, name);
    return {.file = socket.receiveDescriptor(deadline_, name)};
  }
  for (ptrdiff_t served = 0; served < neighbours_; ++served)
    listener->await(deadline_, "the other ranks to ask for a multicast object")
        .socket.sendDescriptor(own.file, deadline_, "a rank");
  return own;
}

}  // namespace braid
