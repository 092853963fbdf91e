#include "memory/peer_mappings.hpp"

#include "base/portable.hpp"

namespace braid::gpu {

PeerMappings::Mapped PeerMappings::map(const PeerService::Request& part, const Allocation& memory) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<AddressRange> addresses;
  size_t stride = 0;
  if (part.window != 0) {
    Window& window = incomplete_[part.window];
    if (!window.addresses) {
      window.stride = roundUp<size_t>(part.bytes, kStrideUnit);
      window.addresses = std::make_shared<AddressRange>(window.stride * ranks_);
    }
    if (part.bytes <= window.stride) std::tie(addresses, stride) = std::tie(window.addresses, window.stride);
  }
  if (!addresses) addresses = std::make_shared<AddressRange>(part.bytes);
  std::byte* start = addresses->map(stride * part.rank, memory, part.bytes, ordinal_);
  held_[{part.rank, part.serial}] = {std::move(addresses), stride * part.rank, part.bytes};
  return {start, stride};
}

void PeerMappings::keep(int rank, uint64_t serial, std::shared_ptr<std::byte> foreign) {
  const std::scoped_lock lock(mutex_);
  foreign_[{rank, serial}] = std::move(foreign);
}

void PeerMappings::countPart(uint64_t window) {
  if (window == 0) return;
  const std::scoped_lock lock(mutex_);
  if (++incomplete_[window].parts < ranks_) return;
  incomplete_.erase(window);
  completed_.notify_all();
}

void PeerMappings::awaitParts(uint64_t window, const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  const auto isComplete = [&] { return !incomplete_.contains(window); };
  try {
    while (!completed_.wait_for(lock, Deadline::kCheckInterval, isComplete))
      deadline.check("the other ranks to register the window");
  } catch (const Error& error) {
    // A peer that has all the parts may leave, which ends this wait with ncclRemoteError, while some parts are still on
    // their way here. Those get one more second.
    if (error.code() != ncclRemoteError || !completed_.wait_for(lock, Seconds(1), isComplete)) throw;
  }
}

void PeerMappings::unmap(int rank, uint64_t serial) {
  decltype(foreign_)::node_type dropped;  // Closing legacy memory can take long, and so follows the unlock.
  const std::scoped_lock lock(mutex_);
  held_.erase({rank, serial});
  dropped = foreign_.extract({rank, serial});
}

void PeerMappings::unmapAll() {
  const std::scoped_lock lock(mutex_);
  for (auto& [key, held] : held_) {
    held.addresses->unmapAll();
    held.isMapped = false;
  }
}

std::byte* PeerMappings::remap(int rank, uint64_t serial, const Allocation& memory) {
  const std::scoped_lock lock(mutex_);
  const auto found = held_.find({rank, serial});
  if (found == held_.end()) return nullptr;
  Held& held = found->second;
  if (!held.isMapped) held.addresses->map(held.offset, memory, held.bytes, ordinal_);
  held.isMapped = true;
  return held.addresses->data() + held.offset;
}

void PeerMappings::clear() {
  const std::scoped_lock lock(mutex_);
  incomplete_.clear();
  held_.clear();
  foreign_.clear();
}

}  // namespace braid::gpu
