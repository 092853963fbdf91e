#include "memory/gpu_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <bit>
#include <cstring>

#include "base/log.hpp"
#include "base/portable.hpp"

namespace braid::gpu {
namespace {

constexpr auto kHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemLocation locationOf(int ordinal) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = ordinal;
  return location;
}

CUmemAllocationProp shareableOn(int ordinal, HandleKind handles) {
  const int types = kHandleType | (handles == HandleKind::fabric ? CU_MEM_HANDLE_TYPE_FABRIC : 0);
  return {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
          .requestedHandleTypes = static_cast<CUmemAllocationHandleType>(types),
          .location = locationOf(ordinal)};
}

CUmemGenericAllocationHandle importDescriptor(const Descriptor& shared) {
  CUmemGenericAllocationHandle handle = 0;
  void* number = reinterpret_cast<void*>(static_cast<intptr_t>(shared.get()));  // NOLINT(*-int-to-ptr)
  check(driver().cuMemImportFromShareableHandle(&handle, number, kHandleType), "import a peer's GPU memory");
  return handle;
}

CUmemGenericAllocationHandle importFabricHandle(const FabricHandle& shared) {
  CUmemGenericAllocationHandle handle = 0;
  auto fabric = std::bit_cast<CUmemFabricHandle>(shared);
  check(driver().cuMemImportFromShareableHandle(&handle, &fabric, CU_MEM_HANDLE_TYPE_FABRIC), "import a fabric handle");
  return handle;
}

void grantAccess(const std::byte* start, size_t bytes, int ordinal) {
  const CUmemAccessDesc access{locationOf(ordinal), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(driver().cuMemSetAccess(reinterpret_cast<CUdeviceptr>(start), bytes, &access, 1),
        text("give GPU {} access to memory", ordinal));
}

bool hasMemoryForNic(const Context& context) {
  return Allocation::isSupported(context) &&
         context.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0;
}

/// Owns a block of VMM memory. It is the block's deleter, so that std::get_deleter() finds it from the block.
struct MappedBlock {
  std::shared_ptr<AddressRange> addresses;
  size_t bytes;
  int ordinal;
  HandleKind handles;

  void operator()(std::byte* /*start*/) { addresses.reset(); }
};

std::shared_ptr<std::byte> allocateAndMap(int ordinal, size_t bytes, bool forNic,
                                          HandleKind handles = HandleKind::descriptor) {
  const size_t whole = roundUp(bytes, Allocation::granularity(ordinal, handles));
  const auto addresses = std::make_shared<AddressRange>(whole);
  return {addresses->map(0, Allocation(ordinal, whole, forNic, handles), whole, ordinal),
          MappedBlock{addresses, whole, ordinal, handles}};
}

/// Null unless it works. A GPU says that it has fabric handles also where no IMEX channel lets a process use them.
std::shared_ptr<std::byte> tryWithFabricHandles(const Context& context, size_t bytes) {
  if (!context.hasFeature(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED)) return nullptr;
  try {
    return allocateAndMap(context.ordinal, bytes, hasMemoryForNic(context), HandleKind::fabric);
  } catch (const Error& error) {
    log::info(log::kAlloc, "ncclMemAlloc {}", error.what());
    return nullptr;
  }
}

/// An owner that frees the block in its context. A context that has ended took the block with it.
std::shared_ptr<std::byte> ownedIn(const Context& context, void* block, cudaError_t (*free)(void*)) {
  return {static_cast<std::byte*>(block), [context, free](std::byte* last) { context.ifAlive([&] { free(last); }); }};
}

/// The mapping is shared, so that a fork never moves the pinned pages away from this process.
std::shared_ptr<std::byte> mapAnonymous(size_t bytes) {
  void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) failErrno(text("allocate {} of host memory", formatBytes(bytes)));
  return {static_cast<std::byte*>(block), [bytes](std::byte* last) { munmap(last, bytes); }};
}

}  // namespace

size_t Allocation::granularity(int ordinal, HandleKind handles) {
  const CUmemAllocationProp properties = shareableOn(ordinal, handles);
  size_t bytes = 0;
  check(driver().cuMemGetAllocationGranularity(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "read the GPU's page size");
  return bytes;
}

bool Allocation::isSupported(const Context& context) {
  return context.attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) != 0 &&
         context.attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) != 0;
}

Allocation::Allocation(int ordinal, size_t bytes, bool forNic, HandleKind handles) {
  CUmemAllocationProp properties = shareableOn(ordinal, handles);
  properties.allocFlags.gpuDirectRDMACapable = forNic ? 1 : 0;
  check(driver().cuMemCreate(&handle_, bytes, &properties, 0),
        text("allocate {} on GPU {}{}", formatBytes(bytes), ordinal,
             handles == HandleKind::fabric ? " with a fabric handle" : ""));
}

Allocation::Allocation(const CUmulticastObjectProp& multicast) {
  check(driver().cuMulticastCreate(&handle_, &multicast), "make a multicast object");
}

Allocation::Allocation(const Descriptor& shared) : handle_(importDescriptor(shared)) {}

Allocation::Allocation(const MemoryHandle& shared)
    : handle_(shared.fabric ? importFabricHandle(*shared.fabric) : importDescriptor(shared.file)) {}

Allocation::Allocation(std::byte* mapped) {
  check(driver().cuMemRetainAllocationHandle(&handle_, mapped), "share the memory");
}

Allocation::~Allocation() { driver().cuMemRelease(handle_); }

Descriptor Allocation::share() const {
  int number = -1;
  check(driver().cuMemExportToShareableHandle(&number, handle_, kHandleType, 0), "export GPU memory");
  fcntl(number, F_SETFD, FD_CLOEXEC);
  return Descriptor(number);
}

MemoryHandle Allocation::share(HandleKind kind) const {
  if (kind == HandleKind::descriptor) return {.file = share()};
  CUmemFabricHandle fabric{};
  check(driver().cuMemExportToShareableHandle(&fabric, handle_, CU_MEM_HANDLE_TYPE_FABRIC, 0),
        "export a fabric handle");
  return {.fabric = std::bit_cast<FabricHandle>(fabric)};
}

AddressRange::AddressRange(size_t bytes, size_t alignment) : bytes_(bytes) {
  check(driver().cuMemAddressReserve(&start_, bytes, alignment, 0, 0), "reserve GPU addresses");
}

AddressRange::~AddressRange() {
  for (const auto part : mapped_) driver().cuMemUnmap(reinterpret_cast<CUdeviceptr>(part.data()), part.size());
  if (!lease_) driver().cuMemAddressFree(start_, bytes_);
}

std::unique_ptr<AddressRange> AddressPool::take(size_t bytes, size_t alignment) {
  std::erase_if(parts_, [](const auto& entry) { return entry.second.lease.expired(); });
  const auto first = reinterpret_cast<uintptr_t>(usable_.data());
  uintptr_t start = roundUp(first, alignment);
  for (const auto& [taken, part] : parts_) {
    if (start + bytes > taken) start = roundUp(taken + part.bytes, alignment);
  }
  if (start + bytes > first + usable_.size()) fail(ncclSystemError, "has no GPU addresses left for multicast");
  const auto lease = std::make_shared<std::shared_ptr<AddressRange>>(whole_);
  parts_[start] = {bytes, lease};
  return std::make_unique<AddressRange>(usable_.subspan(start - first, bytes), lease);
}

void AddressRange::unmapAll() {
  for (; !mapped_.empty(); mapped_.pop_back()) {
    check(driver().cuMemUnmap(reinterpret_cast<CUdeviceptr>(mapped_.back().data()), mapped_.back().size()),
          "unmap GPU memory");
  }
}

std::byte* AddressRange::map(size_t offset, const Allocation& allocation, size_t bytes, int ordinal) {
  check(driver().cuMemMap(start_ + offset, bytes, 0, allocation.handle(), 0), "map GPU memory");
  mapped_.emplace_back(data() + offset, bytes);
  grantAccess(data() + offset, bytes, ordinal);
  return data() + offset;
}

std::shared_ptr<std::byte> allocateShareable(const Context& context, size_t bytes, HandleKind handles) {
  const SetupScope scope(context);
  if (Allocation::isSupported(context)) return allocateAndMap(context.ordinal, bytes, false, handles);
  void* block = nullptr;
  check(driver().cudaMalloc(&block, bytes), text("allocate {}", formatBytes(bytes)));
  return ownedIn(context, block, driver().cudaFree);
}

std::shared_ptr<std::byte> allocateForUser(const Context& context, size_t bytes, std::span<const int> peers) {
  if (!Allocation::isSupported(context)) return allocateShareable(context, bytes);
  const SetupScope scope(context);
  auto block = tryWithFabricHandles(context, bytes);
  const size_t whole =
      roundUp(bytes, Allocation::granularity(context.ordinal, block ? HandleKind::fabric : HandleKind::descriptor));
  if (!block) block = allocateAndMap(context.ordinal, bytes, hasMemoryForNic(context));
  for (const int peer : peers) {
    try {
      grantAccess(block.get(), whole, peer);
    } catch (const Error& error) {
      // Over PCIe a GPU can have only eight peers, and most programs need none.
      log::info(log::kAlloc, "ncclMemAlloc {}", error.what());
    }
  }
  return block;
}

std::shared_ptr<std::byte> allocateForNic(const Context& context, size_t bytes) {
  const SetupScope scope(context);
  if (!hasMemoryForNic(context)) return nullptr;
  auto block = allocateAndMap(context.ordinal, bytes, true);
  clearNow(block.get(), bytes);
  return block;
}

std::shared_ptr<std::byte> allocatePinned(const Context& context, size_t bytes) {
  const SetupScope scope(context);
  const std::string action = text("pin {} of host memory", formatBytes(bytes));
  // A reset of the GPU unmaps what cudaHostAlloc gave, while Braid's threads are still reading it.
  if (context.attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) != 0) {
    const auto memory = mapAnonymous(bytes);
    check(driver().cudaHostRegister(memory.get(), bytes, cudaHostRegisterMapped | cudaHostRegisterPortable), action);
    return {memory.get(),
            [memory, context](std::byte* last) { context.ifAlive([&] { driver().cudaHostUnregister(last); }); }};
  }
  void* block = nullptr;
  check(driver().cudaHostAlloc(&block, bytes, cudaHostAllocMapped | cudaHostAllocPortable), action);
  std::memset(block, 0, bytes);
  return ownedIn(context, block, driver().cudaFreeHost);
}

size_t releasableBytes(const std::shared_ptr<std::byte>& block) {
  const auto* owner = std::get_deleter<MappedBlock>(block);
  return owner != nullptr ? owner->bytes : 0;
}

void releaseMemory(const std::shared_ptr<std::byte>& block) {
  if (const auto* owner = std::get_deleter<MappedBlock>(block)) owner->addresses->unmapAll();
}

void restoreMemory(const std::shared_ptr<std::byte>& block) {
  const auto* owner = std::get_deleter<MappedBlock>(block);
  if (owner != nullptr && owner->addresses->isEmpty())
    owner->addresses->map(0, Allocation(owner->ordinal, owner->bytes, false, owner->handles), owner->bytes,
                          owner->ordinal);
}

}  // namespace braid::gpu
