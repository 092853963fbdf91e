// Multicast objects. One is a shared page that lists its GPUs, each with a descriptor of the memory that it has bound.
// Their handles and mappings pass through the same functions as those of memory, so this file wraps those.
#include "simulated/gpu/multicast.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <map>

#include "base/shared_memory.hpp"
#include "simulated/driver/backend.hpp"
#include "simulated/driver/state.hpp"
#include "simulated/gpu/thread.hpp"

namespace braid::simulated {
namespace {

/// As on an H100, it is larger than that of memory.
constexpr size_t kRecommendedBytes = 32 * kGranularity;

struct Team {
  struct Member {
    CUuuid gpu;
    int process;
    int file;
    std::atomic<size_t> boundBytes;  ///< Stored with release, after the others.
  };

  int size;
  size_t bytes;
  std::atomic<int> added;
  std::array<Member, kMostTeamGpus> members;
};

struct MulticastHandle {
  Descriptor file;
  std::shared_ptr<Mapping> page;
  unsigned long long handleTypes = 0;  ///< An imported one has none.

  [[nodiscard]] Team& team() const { return *reinterpret_cast<Team*>(page->data()); }
};

/// A member's memory, mapped in this process.
struct MemberCopy {
  MemberCopy(Memory held, size_t bound) : memory(std::move(held)), range(mapAnywhere(memory)), boundBytes(bound) {}
  MemberCopy(const MemberCopy&) = delete;
  MemberCopy& operator=(const MemberCopy&) = delete;
  ~MemberCopy() { unmapAndRelease(range); }

  Memory memory;
  std::span<std::byte> range;
  size_t boundBytes;
};

struct MulticastMapping {
  std::shared_ptr<MulticastHandle> object;
  bool hasAccess = false;
  bool isTaken = false;                             ///< By takeNewMulticastRanges().
  std::vector<std::unique_ptr<MemberCopy>> copies;  ///< From each one's first use on.
};

struct Switch {
  gpu::Driver forMemory{};  ///< The table before this file wrapped it.
  CUmemGenericAllocationHandle lastHandle = uint64_t{1} << 62;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<MulticastHandle>> handles;
  std::map<CUdeviceptr, MulticastMapping, std::greater<>> mappings;
  std::map<const Team::Member*, Descriptor> bound;
};

Switch& nvSwitch() { return lasting<Switch>(); }

/// The wrapped function has recorded any misuse.
void passOn(CUresult result) {
  if (result != CUDA_SUCCESS) throw Refusal{result};
}

CUmemGenericAllocationHandle addObject(Descriptor file, unsigned long long handleTypes) {
  auto page = Mapping::shared(file, sizeof(Team));
  nvSwitch().handles[++nvSwitch().lastHandle] =
      std::make_shared<MulticastHandle>(MulticastHandle{std::move(file), std::move(page), handleTypes});
  return nvSwitch().lastHandle;
}

MulticastHandle& objectOf(CUmemGenericAllocationHandle handle) {
  require(nvSwitch().handles.contains(handle), "that is no multicast object", CUDA_ERROR_INVALID_HANDLE);
  return *nvSwitch().handles[handle];
}

Team& wholeTeam(CUmemGenericAllocationHandle handle) {
  Team& team = objectOf(handle).team();
  require(team.added.load(std::memory_order_acquire) == team.size, "it would block, since a GPU has not been added");
  return team;
}

CUuuid uuidOf(int ordinal) {
  CUuuid uuid{};
  passOn(gpu::driver().cuDeviceGetUuid(&uuid, ordinal));
  return uuid;
}

Team::Member& memberOf(Team& team, int ordinal) {
  const CUuuid uuid = uuidOf(ordinal);
  const auto isIt = [&](const Team::Member& member) { return std::memcmp(&member.gpu, &uuid, sizeof uuid) == 0; };
  require(std::ranges::count_if(team.members, isIt) == 1, "the GPU must be added to the object once");
  return *std::ranges::find_if(team.members, isIt);
}

void createObject(CUmemGenericAllocationHandle* handle, const CUmulticastObjectProp* properties) {
  require(hasMulticast(gpuOf(currentContext().ordinal)), "the GPU has no multicast", CUDA_ERROR_NOT_SUPPORTED);
  require(properties->numDevices > 1 && properties->numDevices <= kMostTeamGpus, "that is no number of GPUs");
  require(properties->size > 0 && properties->size % kGranularity == 0, "the size is not whole pages");
  if (hasFault("no-multicast-objects")) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  Descriptor file(memfd_create("multicast-object", MFD_CLOEXEC), "make a simulated multicast object");
  if (ftruncate(file.get(), sizeof(Team)) != 0) failErrno("size a simulated multicast object");
  *handle = addObject(std::move(file), properties->handleTypes);
  objectOf(*handle).team().size = static_cast<int>(properties->numDevices);
  objectOf(*handle).team().bytes = properties->size;
}

void addGpu(CUmemGenericAllocationHandle handle, int ordinal) {
  if (hasFault("refuses-multicast-gpu")) throw Refusal{CUDA_ERROR_SYSTEM_NOT_READY};
  Team& team = objectOf(handle).team();
  const int place = team.added.fetch_add(1, std::memory_order_acq_rel);
  require(place < team.size, "the object has all its GPUs");
  team.members[place].gpu = uuidOf(ordinal);
}

void bindMemory(CUmemGenericAllocationHandle handle, size_t offset, CUmemGenericAllocationHandle memory,
                size_t offsetInMemory, size_t bytes, unsigned long long /*flags*/) {
  Team& team = wholeTeam(handle);
  require(offset == 0 && offsetInMemory == 0, "only binding from the start is simulated");
  require(bytes <= team.bytes && bytes % kGranularity == 0, "the size does not fit the object");
  if (hasFault("refuses-multicast-memory")) throw Refusal{CUDA_ERROR_SYSTEM_NOT_READY};
  Team::Member& member = memberOf(team, currentContext().ordinal);
  int file = -1;
  passOn(nvSwitch().forMemory.cuMemExportToShareableHandle(&file, memory, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
  member.process = getpid();
  member.file = (nvSwitch().bound[&member] = Descriptor(file)).get();
  require(bytes <= backend().import(member.file).bytes, "the size does not fit the memory");
  member.boundBytes.store(bytes, std::memory_order_release);
}

void unbindMemory(CUmemGenericAllocationHandle handle, int ordinal, size_t offset, size_t bytes) {
  Team::Member& member = memberOf(wholeTeam(handle), ordinal);
  require(offset == 0 && bytes == member.boundBytes.load(std::memory_order_relaxed), "that is not what was bound");
  member.boundBytes.store(0, std::memory_order_relaxed);
  nvSwitch().bound.erase(&member);
}

void exportObject(void* shared, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                  unsigned long long flags) {
  if (!nvSwitch().handles.contains(handle))
    return passOn(nvSwitch().forMemory.cuMemExportToShareableHandle(shared, handle, type, flags));
  const MulticastHandle& object = objectOf(handle);
  require((object.handleTypes & type) != 0, "it has no handle of that type");
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
    *static_cast<CUmemFabricHandle*>(shared) = exportToFabric(object.file);
  } else {
    *static_cast<int*>(shared) = dup(object.file.get());
  }
}

void importObject(CUmemGenericAllocationHandle* handle, void* shared, CUmemAllocationHandleType type) {
  Descriptor file = type == CU_MEM_HANDLE_TYPE_FABRIC
                        ? importFromFabric(*static_cast<const CUmemFabricHandle*>(shared)).file
                        : Descriptor(fcntl(static_cast<int>(reinterpret_cast<intptr_t>(shared)), F_DUPFD_CLOEXEC, 0));
  std::error_code ignored;
  const std::string name = std::filesystem::read_symlink(text("/proc/self/fd/{}", file.get()), ignored);
  if (!name.starts_with("/memfd:multicast-object"))
    return passOn(nvSwitch().forMemory.cuMemImportFromShareableHandle(handle, shared, type));
  *handle = addObject(std::move(file), 0);
}

void mapObject(CUdeviceptr start, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
               unsigned long long flags) {
  if (!nvSwitch().handles.contains(handle))
    return passOn(nvSwitch().forMemory.cuMemMap(start, bytes, offset, handle, flags));
  require(offset == 0 && bytes == wholeTeam(handle).bytes, "map all of it");
  nvSwitch().mappings[start] = {nvSwitch().handles[handle]};
}

/// The part of a mapping at which all GPUs have bound memory. What a real switch does once a GPU has unbound its memory
/// is not documented. Here that copy lives on.
MulticastRange usablePartOf(CUdeviceptr start, MulticastMapping& mapping) {
  const Team& team = mapping.object->team();
  MulticastRange range{reinterpret_cast<std::byte*>(start), team.bytes, team.size};  // NOLINT(*-int-to-ptr)
  if (!mapping.hasAccess) return {};
  mapping.copies.resize(team.size);
  for (int index = 0; index < team.size; ++index) {
    const Team::Member& member = team.members[index];
    const size_t bytes = member.boundBytes.load(std::memory_order_acquire);
    std::unique_ptr<MemberCopy>& copy = mapping.copies[index];
    if (!copy && bytes > 0) {
      Memory memory = backend().import(backend().borrow(member.process, member.file).get());
      if (memory.file) copy = std::make_unique<MemberCopy>(std::move(memory), bytes);
    }
    if (!copy) return {};
    range.bytes = std::min(range.bytes, copy->boundBytes);
    range.copies[index] = copy->range.data();
  }
  if (hasFault("switch-skips-a-gpu")) --range.copyCount;
  return range;
}

}  // namespace

std::vector<std::byte*> device::copiesAt(const void* address, size_t bytes) {
  const auto lock = lockDriver();
  const auto at = reinterpret_cast<CUdeviceptr>(address);
  const auto found = nvSwitch().mappings.lower_bound(at);
  if (found == nvSwitch().mappings.end() || at % bytes != 0) trap("that is no aligned multicast address", address);
  const size_t offset = at - found->first;
  const MulticastRange range = usablePartOf(found->first, found->second);
  if (offset + bytes > range.bytes) trap("that multicast address has no access, or a GPU has no memory there", address);
  std::vector<std::byte*> copies;
  for (std::byte* copy : std::span(range.copies).first(range.copyCount)) copies.push_back(copy + offset);
  return copies;
}

int32_t sumOfCopies(const void* multicast) {
  const auto lock = lockDriver();
  int32_t sum = 0;
  for (std::byte* copy : device::copiesAt(multicast, sizeof sum)) {
    int32_t term = 0;
    backend().copy({reinterpret_cast<std::byte*>(&term)}, {copy, std::make_shared<Memory>()}, sizeof term);
    sum += term;
  }
  return sum;
}

std::vector<MulticastRange> takeNewMulticastRanges() {
  std::vector<MulticastRange> ranges;
  for (auto& [start, mapping] : nvSwitch().mappings) {
    if (mapping.isTaken) continue;
    const MulticastRange range = usablePartOf(start, mapping);
    mapping.isTaken = range.bytes > 0;
    if (mapping.isTaken) ranges.push_back(range);
  }
  return ranges;
}

size_t multicastObjects() {
  const auto lock = lockDriver();
  return nvSwitch().handles.size() + nvSwitch().mappings.size() + nvSwitch().bound.size();
}

void addMulticastFunctions(gpu::Driver& table) {
  nvSwitch().forMemory = table;
  SIMULATE(cuMulticastGetGranularity, [](size_t* bytes, const auto*, CUmulticastGranularity_flags which) {
    *bytes = which == CU_MULTICAST_GRANULARITY_RECOMMENDED ? kRecommendedBytes : kGranularity;
  });
  SIMULATE(cuMulticastCreate, [](auto... arguments) { createObject(arguments...); });
  SIMULATE(cuMulticastAddDevice, [](auto... arguments) { addGpu(arguments...); });
  SIMULATE(cuMulticastBindMem, [](auto... arguments) { bindMemory(arguments...); });
  SIMULATE(cuMulticastUnbind, [](auto... arguments) { unbindMemory(arguments...); });
  SIMULATE(cuMemExportToShareableHandle, [](auto... arguments) { exportObject(arguments...); });
  SIMULATE(cuMemImportFromShareableHandle, [](auto... arguments) { importObject(arguments...); });
  SIMULATE(cuMemMap, [](auto... arguments) { mapObject(arguments...); });
  SIMULATE(cuMemSetAccess, [](CUdeviceptr start, auto... rest) {
    const auto found = nvSwitch().mappings.find(start);
    if (found == nvSwitch().mappings.end()) return passOn(nvSwitch().forMemory.cuMemSetAccess(start, rest...));
    found->second.hasAccess = true;
  });
  SIMULATE(cuMemUnmap, [](CUdeviceptr start, size_t bytes) {
    if (nvSwitch().mappings.erase(start) == 0) passOn(nvSwitch().forMemory.cuMemUnmap(start, bytes));
  });
  SIMULATE(cuMemRelease, [](CUmemGenericAllocationHandle handle) {
    if (nvSwitch().handles.erase(handle) == 0) passOn(nvSwitch().forMemory.cuMemRelease(handle));
  });
}

}  // namespace braid::simulated
