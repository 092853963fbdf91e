// The address space: which GPU memory and which pinned host memory lies where, and which GPUs may reach it.
#include <fcntl.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/portable.hpp"
#include "simulated/driver/backend.hpp"
#include "simulated/driver/queues.hpp"

namespace braid::simulated {
namespace {

using Handle = CUmemGenericAllocationHandle;

struct Physical : Memory {
  int handleTypes = 0;    ///< Those that it can be exported as. Memory that was imported has none.
  bool isRemote = false;  ///< Whether its GPU is another host's.
};

struct Region {
  size_t bytes;
  std::shared_ptr<Physical> memory;  ///< Null for pinned host memory.
  const Context* owner;              ///< Null for a mapping of virtual memory management, which outlives contexts.
  std::set<int> ordinals;            ///< The GPUs that have access.
  uint64_t id = 0;
};

/// Both maps are by descending address, so that lower_bound() finds the entry that starts at or before a pointer.
struct AddressSpace {
  std::map<std::byte*, Region, std::greater<>> regions;
  std::map<std::byte*, size_t, std::greater<>> reserved;
  std::map<Handle, std::shared_ptr<Physical>> handles;
  Handle lastHandle = 0;
  uint64_t lastRegion = 0;
  bool isFull = false;
};

AddressSpace& space() { return lasting<AddressSpace>(); }
std::byte* addressOf(CUdeviceptr address) { return reinterpret_cast<std::byte*>(address); }  // NOLINT(*-int-to-ptr)
std::byte* addressOf(const void* address) { return static_cast<std::byte*>(const_cast<void*>(address)); }

/// The region that holds this address, with its start, or null.
std::pair<std::byte* const, Region>* regionAt(std::byte* address) {
  const auto found = space().regions.lower_bound(address);
  return found != space().regions.end() && address < found->first + found->second.bytes ? &*found : nullptr;
}

std::pair<std::byte* const, Region>& mappingAt(std::byte* address) {
  auto* found = regionAt(address);
  require(found != nullptr && found->second.owner == nullptr, "nothing was mapped there with cuMemMap");
  return *found;
}

Region& wholeMapping(CUdeviceptr address, size_t bytes) {
  auto& [start, region] = mappingAt(addressOf(address));
  require(start == addressOf(address) && bytes == region.bytes, "the range is not one whole mapping");
  return region;
}

void addRegion(std::byte* start, Region region) {
  const auto before = space().regions.lower_bound(start + region.bytes - 1);
  require(before == space().regions.end() || before->first + before->second.bytes <= start, "the range is in use");
  region.id = ++space().lastRegion;
  space().regions.emplace(start, std::move(region));
}

void dropRegion(const void* start, bool isOnGpu) {
  const auto found = space().regions.find(addressOf(start));
  require(found != space().regions.end() && (found->second.memory != nullptr) == isOnGpu, "no such block starts there");
  require(found->second.owner == &currentContext(), "the block is of another context", CUDA_ERROR_INVALID_CONTEXT);
  const auto dropped = space().regions.extract(found);
  isOnGpu ? unmapAndRelease({dropped.key(), dropped.mapped().memory->bytes}) : backend().unpin(dropped.key());
}

Handle addHandle(std::shared_ptr<Physical> memory) {
  space().handles[++space().lastHandle] = std::move(memory);
  return space().lastHandle;
}

const std::shared_ptr<Physical>& memoryOf(Handle handle) {
  require(space().handles.contains(handle), "the handle is not valid", CUDA_ERROR_INVALID_HANDLE);
  return space().handles[handle];
}

Place placeOf(const void* address, size_t bytes) {
  const auto* found = regionAt(addressOf(address));
  const std::shared_ptr<Physical> memory = found != nullptr ? found->second.memory : nullptr;
  const auto range = space().reserved.lower_bound(addressOf(address));
  const bool isReserved = range != space().reserved.end() && addressOf(address) < range->first + range->second;
  if (memory != nullptr || isReserved) requireReachable(address, bytes);
  return {addressOf(address), memory};
}

bool dropsWritesTo(const Place& place) {
  if (place.memory != nullptr && regionAt(place.address)->second.memory->isRemote)
    return hasFault("drops-fabric-writes");
  return hasFault("drops-writes") && place.memory != nullptr && place.memory->gpu != gpuOf(currentContext().ordinal);
}

void copyBytes(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  requireStream(stream);
  if (bytes == 0) return;
  const Place target = placeOf(to, bytes);
  const Place source = placeOf(from, bytes);
  // cudaMemcpyKind has a bit for each end that is on a GPU.
  const int ends = (target.memory != nullptr ? 1 : 0) | (source.memory != nullptr ? 2 : 0);
  require(kind == cudaMemcpyDefault || kind == ends, "the pointers are not of that kind");
  if (!dropsWritesTo(target)) enqueueAction(stream, [=] { backend().copy(target, source, bytes); });
  // CUDA may finish a copy to or from memory that is not pinned before it returns.
  if (regionAt(target.address) == nullptr || regionAt(source.address) == nullptr) awaitStream(stream);
}

void allocateBlock(void** block, size_t bytes) {
  const Context& context = currentContext();
  const MemoryFacts facts{roundUp(bytes, kGranularity), gpuOf(context.ordinal)};
  const auto memory = std::make_shared<Physical>(Physical{backend().create(facts, false)});
  std::byte* start = mapAnywhere(*memory).data();
  addRegion(start, {bytes, memory, &context, {context.ordinal}});
  *block = start;
}

void requireHandleTypes(int types, int gpu) {
  const int known = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | (hasFabric(gpu) ? CU_MEM_HANDLE_TYPE_FABRIC : 0);
  require((types & ~known) == 0, "there is no such handle type");
  if ((types & CU_MEM_HANDLE_TYPE_FABRIC) != 0) requireImexChannel();
}

void createMemory(Handle* handle, size_t bytes, const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  if (space().isFull) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  require(!hasFault("no-vmm"), "the GPU has no virtual memory management", CUDA_ERROR_NOT_SUPPORTED);
  require(bytes > 0 && bytes % kGranularity == 0, "the size is not a multiple of the granularity");
  const int types = properties->requestedHandleTypes;
  requireHandleTypes(types, gpuOf(properties->location.id));
  const bool forNic = properties->allocFlags.gpuDirectRDMACapable != 0;
  const MemoryFacts facts{bytes, gpuOf(properties->location.id), forNic};
  *handle = addHandle(std::make_shared<Physical>(Physical{backend().create(facts, true), types}));
}

void importMemory(Handle* handle, void* descriptor, CUmemAllocationHandleType type) {
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
    const auto [file, isRemote] = importFromFabric(*static_cast<const CUmemFabricHandle*>(descriptor));
    *handle = addHandle(std::make_shared<Physical>(Physical{backend().import(file.get()), 0, isRemote}));
    return;
  }
  Memory memory = backend().import(static_cast<int>(reinterpret_cast<intptr_t>(descriptor)));
  require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && memory.file, "the handle is not of that type");
  const bool isForeign = memory.gpu != gpuOf(currentContext().ordinal);
  if (isForeign && (hasFault("refuses-imports") || hasFault("mig"))) throw Refusal{CUDA_ERROR_NOT_SUPPORTED};
  if (!isVisible(memory.gpu) && hasFault("hidden-peers")) throw Refusal{CUDA_ERROR_INVALID_DEVICE};
  *handle = addHandle(std::make_shared<Physical>(Physical{std::move(memory)}));
}

void mapMemory(CUdeviceptr address, size_t bytes, size_t offset, Handle handle, unsigned long long /*flags*/) {
  std::byte* start = addressOf(address);
  const auto range = space().reserved.lower_bound(start);
  require(range != space().reserved.end() && start + bytes <= range->first + range->second, "it was not reserved");
  require(address % kGranularity == 0 && offset == 0 && bytes == memoryOf(handle)->bytes, "map all of it, aligned");
  addRegion(start, {bytes, memoryOf(handle), nullptr, {}});
  backend().map({start, bytes}, *memoryOf(handle));
}

void setAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* grants, size_t count) {
  Region& region = wholeMapping(address, bytes);
  for (const CUmemAccessDesc& grant : std::span(grants, count)) {
    require(grant.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, "only full access is simulated");
    if (!hasPeerAccess(gpuOf(grant.location.id), region.memory->gpu)) throw Refusal{CUDA_ERROR_INVALID_DEVICE};
    region.ordinals.insert(grant.location.id);
  }
}

void exportDmaBuf(void* file, CUdeviceptr address, size_t bytes, CUmemRangeHandleType type, unsigned long long) {
  requireReachable(addressOf(address), bytes);
  const Physical& memory = *mappingAt(addressOf(address)).second.memory;
  require(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && memory.isRdmaCapable, "the memory is not for RDMA");
  require((address | bytes) % getpagesize() == 0, "the range is not whole pages");
  *static_cast<int*>(file) = fcntl(memory.file.get(), F_DUPFD_CLOEXEC, 0);
}

void addVmmFunctions(gpu::Driver& table) {
  SIMULATE(cuMemGetAllocationGranularity, [](size_t* bytes, auto...) { *bytes = kGranularity; });
  SIMULATE(cuMemCreate, [](auto... arguments) { createMemory(arguments...); });
  SIMULATE(cuMemImportFromShareableHandle, [](auto... arguments) { importMemory(arguments...); });
  SIMULATE(cuMemMap, [](auto... arguments) { mapMemory(arguments...); });
  SIMULATE(cuMemSetAccess, [](auto... arguments) { setAccess(arguments...); });
  SIMULATE(cuMemGetHandleForAddressRange, [](auto... arguments) { exportDmaBuf(arguments...); });
  SIMULATE(cuMemExportToShareableHandle, [](void* file, Handle handle, CUmemAllocationHandleType type, auto) {
    const Physical& memory = *memoryOf(handle);
    require((memory.handleTypes & type) != 0, "it has no handle of that type");
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
      *static_cast<CUmemFabricHandle*>(file) = exportToFabric(memory.file);
    } else {
      *static_cast<int*>(file) = dup(memory.file.get());
    }
  });
  SIMULATE(cuMemRetainAllocationHandle,
           [](Handle* handle, void* address) { *handle = addHandle(mappingAt(addressOf(address)).second.memory); });
  SIMULATE(cuMemRelease, [](Handle handle) {
    require(space().handles.erase(handle) == 1, "the handle is not valid", CUDA_ERROR_INVALID_HANDLE);
  });
  SIMULATE(cuMemAddressReserve, [](CUdeviceptr* start, size_t bytes, auto...) {
    require(bytes > 0 && bytes % kGranularity == 0, "the size is not a multiple of the granularity");
    *start = reinterpret_cast<CUdeviceptr>(space().reserved.emplace(backend().reserve(bytes), bytes).first->first);
  });
  SIMULATE(cuMemUnmap, [](CUdeviceptr start, size_t bytes) {
    wholeMapping(start, bytes);
    backend().unmap({addressOf(start), bytes});
    space().regions.erase(addressOf(start));
  });
  SIMULATE(cuMemAddressFree, [](CUdeviceptr start, size_t bytes) {
    const auto range = space().reserved.find(addressOf(start));
    require(range != space().reserved.end() && range->second == bytes, "that range was not reserved");
    const auto last = space().regions.lower_bound(range->first + bytes - 1);
    require(last == space().regions.end() || last->first < range->first, "part of the range is still mapped");
    backend().release({range->first, bytes});
    space().reserved.erase(range);
  });
  SIMULATE(cuPointerGetAttributes, [](unsigned count, CUpointer_attribute* names, void** values, CUdeviceptr address) {
    const auto* found = regionAt(addressOf(address));
    for (unsigned i = 0; i < count && found != nullptr; ++i) {
      const Region& region = found->second;
      if (names[i] == CU_POINTER_ATTRIBUTE_BUFFER_ID) {
        *static_cast<unsigned long long*>(values[i]) = region.id;
      } else if (names[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        *static_cast<unsigned*>(values[i]) = region.memory ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
      } else {
        require(names[i] == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, "it is not simulated",
                CUDA_ERROR_NOT_SUPPORTED);
        *static_cast<unsigned*>(values[i]) = region.memory && region.owner != nullptr ? 1 : 0;
      }
    }
  });
  SIMULATE(cuMemGetAddressRange, [](CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
    currentContext();
    const auto& [first, region] = mappingAt(addressOf(address));
    *start = reinterpret_cast<CUdeviceptr>(first);
    *bytes = region.bytes;
  });
}

}  // namespace

void requireReachable(const void* address, size_t bytes) {
  require(canAccess(currentContext().ordinal, address), "the GPU has no access there", CUDA_ERROR_ILLEGAL_ADDRESS);
  const auto& [start, region] = *regionAt(addressOf(address));
  const std::byte* end = start + region.bytes;
  if (addressOf(address) + bytes <= end) return;
  // Adjacent mappings of one reserved range are one stretch of memory.
  const auto range = space().reserved.lower_bound(start);
  require(range != space().reserved.end() && end < range->first + range->second,
          "the range passes the end of its block");
  requireReachable(end, addressOf(address) + bytes - end);
}

std::span<const std::byte> allocationAt(int ordinal, const void* address) {
  const auto lock = lockDriver();
  if (!canAccess(ordinal, address)) return {};
  const auto& [start, region] = *regionAt(addressOf(address));
  return {start, region.bytes};
}

std::function<uint32_t()> readerOf(const uint32_t* word) {
  requireReachable(word, sizeof *word);
  return [from = placeOf(word, sizeof *word)] {
    uint32_t value = 0;
    backend().copy({addressOf(&value)}, from, sizeof value);
    return value;
  };
}

void freeInOrder(void* block, cudaStream_t stream) {
  const auto found = space().regions.find(addressOf(block));
  require(found != space().regions.end() && found->second.memory && found->second.owner == &currentContext(),
          "no such block starts there");
  enqueueAction(stream, [found] {
    unmapAndRelease({found->first, found->second.memory->bytes});
    space().regions.erase(found);
  });
}

void freeMemoryOf(const Context& context) {
  std::erase_if(space().regions, [&](const auto& entry) {
    const auto& [start, region] = entry;
    if (region.owner == &context && region.memory) unmapAndRelease({start, region.memory->bytes});
    return region.owner == &context;
  });
}

size_t vmmObjectsWithMemory() {
  const auto lock = lockDriver();
  const auto isMapping = [](const auto& entry) { return entry.second.owner == nullptr; };
  return space().handles.size() + std::ranges::count_if(space().regions, isMapping);
}

size_t vmmObjects() {
  const auto lock = lockDriver();
  return space().reserved.size() + vmmObjectsWithMemory() + multicastObjects();
}

void setMemoryFull(bool isFull) {
  const auto lock = lockDriver();
  space().isFull = isFull;
}

bool canAccess(int ordinal, const void* address) {
  const auto lock = lockDriver();
  const auto* found = regionAt(addressOf(address));
  // With unified addressing, every GPU reaches pinned host memory.
  return found != nullptr && (!found->second.memory || found->second.ordinals.contains(ordinal));
}

bool isRdmaCapable(const void* address) {
  const auto lock = lockDriver();
  return mappingAt(addressOf(address)).second.memory->isRdmaCapable;
}

bool hasFabricHandles(const void* address) {
  const auto lock = lockDriver();
  return (mappingAt(addressOf(address)).second.memory->handleTypes & CU_MEM_HANDLE_TYPE_FABRIC) != 0;
}

void addMemoryFunctions(gpu::Driver& table) {
  addVmmFunctions(table);
  SIMULATE(cudaMalloc, [](void** block, size_t bytes) { allocateBlock(block, bytes); });
  SIMULATE(cudaFree, [](void* block) {
    awaitContext(currentContext());
    dropRegion(block, true);
  });
  SIMULATE(cudaHostRegister, [](void* block, size_t bytes, unsigned) {
    require(bytes > 0, "the range is empty");
    addRegion(addressOf(block), {bytes, nullptr, &currentContext(), {}});
    backend().pin({addressOf(block), bytes});
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0)
      lasting<Record>().pinnings.emplace_back(bytes, CPU_COUNT(&cores));
  });
  SIMULATE(cudaHostUnregister, [](void* block) { dropRegion(block, false); });
  SIMULATE(cudaHostGetDevicePointer, [](void** onGpu, void* onHost, unsigned) {
    requireReachable(onHost, 1);
    *onGpu = onHost;
  });
  SIMULATE(cudaMemcpyAsync, [](auto... arguments) { copyBytes(arguments...); });
  SIMULATE(cudaMemsetAsync, [](void* start, int value, size_t bytes, cudaStream_t stream) {
    requireStream(stream);
    requireReachable(start, bytes);
    if (const Place place = placeOf(start, bytes); !dropsWritesTo(place))
      enqueueAction(stream, [=] { backend().fill(place, value, bytes); });
  });
  SIMULATE(cuFlushGPUDirectRDMAWrites, [](auto...) { currentContext(); });
}

}  // namespace braid::simulated
