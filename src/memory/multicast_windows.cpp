// The part of GpuRegistry that binds windows to multicast objects.
#include "memory/gpu_registry.hpp"
#include "memory/multicast_object.hpp"

namespace braid::gpu {
namespace {

/// Users' kernels find a window's multicast address as an offset from one base, so all lie in one range of this size.
constexpr size_t kMulticastBytes = size_t{1} << 40;
/// A window with no multicast address has the offset 0. Nothing is mapped there, so a kernel that uses it faults.
constexpr size_t kMulticastGuardBytes = kMulticastBytes / 4;

}  // namespace

std::shared_ptr<Multicast> GpuRegistry::makeMulticast(void* handle) {
  std::unique_lock lock(mutex_);
  ++multicastWindows_;
  const auto found = byHandle_.find(handle);
  if (found == byHandle_.end()) fail(ncclInvalidUsage, "could not register its part");
  const Block block = found->second->block;
  lock.unlock();
  const std::scoped_lock adding(addMutex_);
  const SetupScope scope(owner_.context);
  if (!multicastAddresses_) multicastAddresses_ = std::make_shared<AddressPool>(kMulticastBytes, kMulticastGuardBytes);
  return std::make_shared<MulticastObject>(owner_.context, block, owner_.team.size, owner_.handles,
                                           multicastAddresses_);
}

void GpuRegistry::adoptMulticast(Window& window, const std::shared_ptr<Multicast>& object) {
  const auto bound = std::static_pointer_cast<MulticastObject>(object);
  const std::scoped_lock adding(addMutex_);
  {
    const std::scoped_lock lock(mutex_);
    const auto found = byHandle_.find(window.handle);
    if (found == byHandle_.end()) return;
    found->second->multicast = bound;
    found->second->multicastKey = scramble(multicastWindows_);
  }
  // One address reaches the same offset in all ranks' allocations.
  const uint64_t offset = window.own.offset;
  const auto liesThere = [&](const WindowPart& part) { return part.offset == offset; };
  if (offset % device_abi::kMulticastUnit != 0 || !std::ranges::all_of(window.parts, liesThere)) return;
  window.multicastBase = multicastAddresses_->data();
  window.multicastOffsetIn4KiB =
      static_cast<uint32_t>((bound->all() + offset - window.multicastBase) / device_abi::kMulticastUnit);
  upload(&owner_.table[window.row].window.multicastOffsetIn4KiB, bytesOf(window.multicastOffsetIn4KiB));
}

}  // namespace braid::gpu
