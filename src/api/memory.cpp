// Allocation and registration of users' buffers.
#include <map>
#include <mutex>

#include "api/guard.hpp"
#include "api/twins.hpp"
#include "comm/communicator.hpp"

namespace braid::api {
namespace {

class Allocations {
 public:
  static Allocations& ofThisProcess() {
    static auto& instance = *new Allocations;  // Never destroyed: CUDA may be gone before static destructors run.
    return instance;
  }

  void* add(std::shared_ptr<std::byte> block) {
    void* address = block.get();
    const std::scoped_lock lock(mutex_);
    blocks_.emplace(address, std::move(block));
    return address;
  }

  /// The caller frees it, outside the lock.
  std::shared_ptr<std::byte> take(void* address) {
    const std::scoped_lock lock(mutex_);
    auto entry = blocks_.extract(address);
    if (entry.empty()) fail(ncclInvalidArgument, "{} did not come from ncclMemAlloc, or was freed already", address);
    return std::move(entry.mapped());
  }

 private:
  std::mutex mutex_;
  std::map<void*, std::shared_ptr<std::byte>> blocks_;
};

/// No call depends on registration, so there is nothing to keep, and NCCL's contract allows a null handle.
template <class Handle>
void acceptRegistration(ncclComm_t comm, const void* buffer, size_t bytes, Handle* handle) {
  Communicator::from(comm);
  required(handle, "the place for the handle") = nullptr;
  if (buffer == nullptr && bytes > 0) fail(ncclInvalidArgument, "buff is NULL");
}

void acceptDeregistration(ncclComm_t comm, const void* handle) {
  Communicator::from(comm);
  if (handle != nullptr) fail(ncclInvalidArgument, "{} is not a registration of this communicator", handle);
}

}  // namespace
}  // namespace braid::api

using braid::api::Allocations;
using braid::api::guarded;

ncclResult_t ncclMemAlloc(void** ptr, size_t size) {
  return guarded(__func__, [&] {
    braid::api::required(ptr, "ptr") = nullptr;
    if (size > braid::kMaxBufferBytes)
      braid::fail(ncclInvalidArgument, "{} bytes are more than any memory holds", size);
    if (size > 0) *ptr = Allocations::ofThisProcess().add(braid::openDevice({}, braid::loadSettings())->allocate(size));
  });
}
BRAID_TWIN(ncclMemAlloc);

ncclResult_t ncclMemFree(void* ptr) {
  return guarded(__func__, [&] {
    if (ptr != nullptr) Allocations::ofThisProcess().take(ptr);
  });
}
BRAID_TWIN(ncclMemFree);

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buff, size_t size, void** handle) {
  return guarded(__func__, [&] { braid::api::acceptRegistration(comm, buff, size, handle); });
}
BRAID_TWIN(ncclCommRegister);

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return guarded(__func__, [&] { braid::api::acceptDeregistration(comm, handle); });
}
BRAID_TWIN(ncclCommDeregister);

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win, int /*winFlags*/) {
  return guarded(__func__, [&] { braid::api::acceptRegistration(comm, buff, size, win); });
}
BRAID_TWIN(ncclCommWindowRegister);

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win) {
  return guarded(__func__, [&] { braid::api::acceptDeregistration(comm, win); });
}
BRAID_TWIN(ncclCommWindowDeregister);
