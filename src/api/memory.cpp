// The entry points that allocate and register users' buffers.
#include <map>

#include "api/guard.hpp"
#include "base/fork.hpp"
#include "comm/window_setup.hpp"

namespace braid::api {
namespace {

/// The blocks that ncclMemAlloc has returned. A forked child inherits them, and may free its copies.
class Allocations {
 public:
  static Allocations& ofThisProcess() {
    const ForkLock lock;
    static auto& instance = *new Allocations;  // Never destroyed: CUDA may be gone before static destructors run.
    return instance;
  }

  void* add(const Registry::Block& block, size_t bytes) {
    const ForkLock lock;
    return blocks_.try_emplace(block.get(), block, bytes).first->first;
  }

  /// Returns the block, so that the caller frees it outside the lock.
  Registry::Block take(void* address) {
    const ForkLock lock;
    auto entry = blocks_.extract(static_cast<std::byte*>(address));
    if (entry.empty()) fail(ncclInvalidArgument, "{} did not come from ncclMemAlloc, or was freed already", address);
    return std::move(entry.mapped().first);
  }

  /// The block that holds the whole buffer, or null.
  Registry::Block holding(std::span<std::byte> buffer) {
    const ForkLock lock;
    const auto found = blocks_.lower_bound(buffer.data());
    if (found == blocks_.end() || buffer.empty()) return nullptr;
    const auto offset = static_cast<size_t>(buffer.data() - found->first);
    const auto& [block, bytes] = found->second;
    return offset < bytes && buffer.size() <= bytes - offset ? block : nullptr;
  }

 private:
  /// With their sizes, by descending address, so that lower_bound() finds the block that starts at or before a pointer.
  std::map<std::byte*, std::pair<Registry::Block, size_t>, std::greater<>> blocks_;
};

std::span<std::byte> bufferAt(void* start, size_t bytes) {
  if (start == nullptr && bytes > 0) fail(ncclInvalidArgument, "buff is NULL");
  if (bytes > kMaxBufferBytes) fail(ncclInvalidArgument, "{} bytes are more than any memory holds", bytes);
  return {static_cast<std::byte*>(start), bytes};
}

void removeFrom(ncclComm_t comm, void* handle) {
  Communicator& communicator = Communicator::forUse(comm);
  if (handle == nullptr || deregister(communicator, handle)) return;
  fail(ncclInvalidArgument, "{} is not a registration of this communicator", handle);
}

}  // namespace

extern "C" {

ncclResult_t ncclMemAlloc(void** ptr, size_t size) {
  return guarded(__func__, [&] {
    required(ptr, "ptr") = nullptr;
    if (size > kMaxBufferBytes) fail(ncclInvalidArgument, "{} bytes are more than any memory holds", size);
    if (size > 0) *ptr = Allocations::ofThisProcess().add(openDevice({}, loadSettings())->allocate(size), size);
  });
}
BRAID_PNCCL_ALIAS(ncclMemAlloc);

ncclResult_t ncclMemFree(void* ptr) {
  return guarded(__func__, [&] {
    if (ptr != nullptr) Allocations::ofThisProcess().take(ptr);
  });
}
BRAID_PNCCL_ALIAS(ncclMemFree);

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buff, size_t size, void** handle) {
  return guarded(__func__, [&] {
    auto& communicator = Communicator::forUse(comm);
    required(handle, "the place for the handle") = nullptr;
    const auto buffer = bufferAt(buff, size);
    // NCCL's contract allows a null handle where registering gains nothing.
    // PyTorch registers each new segment of its allocator with every communicator, and so must not be refused.
    if (const auto registry = registryOf(communicator); registry && !communicator.lifeCycle().isSuspended())
      *handle = registry->add(Allocations::ofThisProcess().holding(buffer), buffer);
  });
}
BRAID_PNCCL_ALIAS(ncclCommRegister);

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return guarded(__func__, [&] { removeFrom(comm, handle); });
}
BRAID_PNCCL_ALIAS(ncclCommDeregister);

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win, int /*winFlags*/) {
  return guarded(__func__, [&] {
    auto& communicator = Communicator::forUse(comm);
    required(win, "the place for the handle") = nullptr;
    const auto addPart = [buffer = bufferAt(buff, size)](Registry& registry) {
      return registry.addWindow(Allocations::ofThisProcess().holding(buffer), buffer);
    };
    registerWindow(communicator, {addPart, [win](void* handle) { *win = static_cast<ncclWindow_t>(handle); }});
  });
}
BRAID_PNCCL_ALIAS(ncclCommWindowRegister);

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win) {
  return guarded(__func__, [&] { removeFrom(comm, win); });
}
BRAID_PNCCL_ALIAS(ncclCommWindowDeregister);

}  // extern "C"
}  // namespace braid::api
