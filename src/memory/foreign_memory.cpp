#include "memory/foreign_memory.hpp"

#include <algorithm>

#include "base/portable.hpp"

namespace braid::gpu {
namespace {

/// 80 GiB in the 20 MiB mappings of an expandable segment.
constexpr size_t kMostParts = 4096;

/// What sendTo() begins with. For virtual memory, each part's size and descriptor follow.
struct Description {
  uint64_t bytes = 0;
  uint64_t parts = 0;  ///< 0 for legacy memory.
  CUipcMemHandle legacy{};
};

struct PointerFacts {
  unsigned long long id = 0;
  unsigned type = 0;
  unsigned isLegacy = 0;
};

/// All zero for an address that CUDA does not know.
PointerFacts factsOf(const std::byte* address) {
  PointerFacts facts;
  std::array names{CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                   CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
  std::array<void*, names.size()> values{&facts.id, &facts.type, &facts.isLegacy};
  const auto pointer = reinterpret_cast<CUdeviceptr>(address);
  return driver().cuPointerGetAttributes(names.size(), names.data(), values.data(), pointer) == CUDA_SUCCESS
             ? facts
             : PointerFacts{};
}

}  // namespace

ForeignMemory::ForeignMemory(std::span<std::byte> buffer, bool allowsLegacy) {
  if (buffer.empty()) fail(ncclInvalidArgument, "the buffer is empty");
  const bool isLegacy = factsOf(buffer.data()).isLegacy != 0;
  if (isLegacy && !allowsLegacy)
    fail(ncclInvalidArgument, "it is from cudaMalloc, which needs NCCL_LEGACY_CUDA_REGISTER=1");
  for (std::byte* next = buffer.data(); next < buffer.data() + buffer.size();) {
    const PointerFacts facts = factsOf(next);
    if (facts.type != CU_MEMORYTYPE_DEVICE) fail(ncclInvalidArgument, "{} is no GPU memory", static_cast<void*>(next));
    if (!parts_.empty() && (isLegacy || facts.isLegacy != 0)) fail(ncclInvalidArgument, "it spans several allocations");
    if (parts_.size() == kMostParts) fail(ncclInvalidArgument, "it spans over {} mappings", kMostParts);
    CUdeviceptr start = 0;
    size_t bytes = 0;
    check(driver().cuMemGetAddressRange(&start, &bytes, reinterpret_cast<CUdeviceptr>(next)), "measure the memory");
    next -= reinterpret_cast<CUdeviceptr>(next) - start;
    // An export that fails does so here, and not with a peer that is waiting for it.
    if (isLegacy) {
      check(driver().cuIpcGetMemHandle(&legacy_.emplace(), start), "export memory by CUDA IPC");
    } else {
      std::ignore = Allocation(next).share();
    }
    parts_.push_back({{next, bytes}, facts.id});
    next += bytes;
  }
}

bool ForeignMemory::isUnchanged(const std::byte* first, size_t bytes) const {
  return std::ranges::all_of(parts_, [&](const Part& part) {
    const bool isUsed = part.range.data() < first + bytes && first < part.range.data() + part.range.size();
    return !isUsed || factsOf(part.range.data()).id == part.id;
  });
}

void ForeignMemory::sendTo(const Socket& peer, const Deadline& deadline) const {
  const std::span<std::byte> last = parts_.back().range;
  const Description whole{static_cast<uint64_t>(last.data() + last.size() - start()), legacy_ ? 0 : parts_.size(),
                          legacy_.value_or(CUipcMemHandle{})};
  peer.send(bytesOf(whole), deadline, "its service");
  for (const Part& part : std::span(parts_).first(whole.parts)) {
    peer.send(bytesOf(uint64_t{part.range.size()}), deadline, "its service");
    peer.sendDescriptor(Allocation(part.range.data()).share(), deadline, "its service");
  }
}

std::shared_ptr<std::byte> ForeignMemory::receiveFrom(const Socket& peer, const Context& context,
                                                      const Deadline& deadline) {
  Description whole;
  peer.receive(writableBytesOf(whole), deadline, "a peer");
  if (whole.parts == 0) {
    CUdeviceptr opened = 0;
    check(driver().cuIpcOpenMemHandle(&opened, whole.legacy, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
          "open memory by CUDA IPC");
    return {reinterpret_cast<std::byte*>(opened),  // NOLINT(*-int-to-ptr)
            [context, opened](std::byte*) { context.ifAlive([&] { driver().cuIpcCloseMemHandle(opened); }); }};
  }
  const auto addresses = std::make_shared<AddressRange>(whole.bytes);
  for (uint64_t part = 0, offset = 0, bytes = 0; part < whole.parts; ++part, offset += bytes) {
    peer.receive(writableBytesOf(bytes), deadline, "a peer");
    if (bytes > whole.bytes - offset) fail(ncclRemoteError, "a peer's mappings are larger than its buffer");
    addresses->map(offset, Allocation(peer.receiveDescriptor(deadline, "a peer")), bytes, context.ordinal);
  }
  return {addresses, addresses->data()};
}

}  // namespace braid::gpu
