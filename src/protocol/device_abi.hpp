// The structs of NCCL's device API, as the headers of 2.30 to 2.32 lay them out. That API is compiled into the client's
// kernels, so the library supplies only these structs and the memory that they point to.
//
// LSA (load/store accessible) is NCCL's word for ranks that map each other's memory. The fields that Braid leaves at
// zero are for what it lacks: GIN (networking from kernels) and CFT (compute fabric transport).
// tests/clients/device_layouts.cpp compares every named field with NCCL's own headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace braid::device_abi {

constexpr uint32_t kMagic = 0xcafebeef;
constexpr uint32_t kFirstVersion = 23000;
constexpr uint32_t kVersion231 = 23100;
constexpr uint32_t kFirstUnknownVersion = 23300;

template <size_t kBytes>
using Unused = std::array<uint8_t, kBytes>;

/// A window's multicast ("multimem") address lies so many of these after MultimemHandle::base.
constexpr size_t kMulticastUnit = 4096;

/// What an ncclWindow_t points to, in GPU memory.
struct Window {
  void* onHost = nullptr;
  std::byte* flatBase = nullptr;  ///< The team's parts of the window start here, and lie a stride apart.
  int32_t localRank = 0;
  int32_t rank = 0;
  uint32_t strideIn4GiB = 0;
  uint32_t multicastOffsetIn4KiB = 0;
  Unused<64> unused{};
  /// By place in the team: how far its part lies after `flatBase`, in units of 4 GiB. Kernels read it from NCCL 2.32.6
  /// on.
  const int32_t* distances = nullptr;
  Unused<24> room{};
};

/// A node of the list in which ncclFindWindow looks up an address.
struct WindowTable {
  static constexpr size_t kEntries = 32;

  struct Entry {
    uintptr_t base = 0;
    uintptr_t bytes = 0;
    void* window = nullptr;
  };

  std::array<Entry, kEntries> entries{};
  WindowTable* next = nullptr;
};

/// C functions return it, so it has no default values.
struct Team {
  int32_t ranks;
  int32_t rank;
  int32_t stride;
};

/// A resource's handle is its offset in the resource window, in units of this many bytes.
constexpr size_t kResourceUnit = 128;

/// The handle of some barriers, or of the slots of low-latency all-to-alls.
struct ResourceHandle {
  uint32_t buffer = 0;
  int32_t count = 0;  ///< Of the barriers, or of each block's slots.
};

struct MultimemHandle {
  void* base = nullptr;
};

struct ResourceRequirement {
  ResourceRequirement* next = nullptr;
  size_t bytes = 0;
  size_t alignment = 0;
  uint32_t* handle = nullptr;  ///< Where to store the resource's handle, if anywhere.
  int32_t ginSignals = 0;
  int32_t ginCounters = 0;
  Unused<16> unused{};
};

struct TeamRequirement {
  TeamRequirement* next = nullptr;
  Team team{};
  uint8_t multimem = 0;
  MultimemHandle* handle = nullptr;
};

/// A caller's struct ends after `size` bytes. That of 2.30 has no fields after `worldGinBarriers`.
struct Requirements {
  size_t size = sizeof(Requirements);
  uint32_t magic = kMagic;
  uint32_t version = 0;
  ResourceRequirement* resources = nullptr;
  TeamRequirement* teams = nullptr;
  uint8_t multimem = 0;
  int32_t worldBarriers = 0;  ///< They span hosts through GIN.
  int32_t lsaBarriers = 0;
  int32_t railGinBarriers = 0;
  Unused<8> unused{};
  uint8_t forcesGin = 0;
  int32_t ginContexts = 0;  ///< Only a hint.
  int32_t ginSignals = 0;
  int32_t ginCounters = 0;
  int32_t ginConnection = 0;
  Unused<12> ginOptions{};
  int32_t worldGinBarriers = 0;
  Unused<12> moreGinOptions{};
  uint8_t usesRuntimeVersion = 0;  ///< Whether the caller wants the library's newest DevComm, whatever `version` is.
  int32_t cftCapabilities = 0;
  int32_t cftBarriers = 0;
};

/// A caller's struct ends after `size` bytes.
struct Properties {
  size_t size = sizeof(Properties);
  uint32_t magic = kMagic;
  uint32_t version = 0;
  int32_t rank = 0;
  int32_t ranks = 0;
  int32_t cudaDevice = 0;
  int32_t nvmlDevice = 0;
  bool hasDeviceApi = false;
  bool hasMultimem = false;
  int32_t ginType = 0;
  int32_t lsaTeams = 0;
  bool hasOneSided = false;
  int32_t railedGinType = 0;
  uint64_t hash = 0;
  Unused<72> gin{};
  size_t devCommBytes = 0;  ///< Of the newest DevComm.
  Unused<8> cft{};
};

/// How every version of ncclDevComm begins.
struct DevCommHead {
  uint32_t magic = kMagic;
  uint32_t version = 0;
  int32_t rank = 0;
  int32_t ranks = 0;
  uint32_t ranksReciprocal = 0;
  int32_t lsaRank = 0;
  int32_t lsaRanks = 0;
  uint32_t lsaRanksReciprocal = 0;
  WindowTable* windowTable = nullptr;
  void* resourceWindow = nullptr;
};

struct DevComm230 {
  DevCommHead head;
  Unused<8> reserved{};
  std::byte* flatBase = nullptr;  ///< This, the stride and the offset are the resource window's.
  Unused<8> moreReserved{};
  uint32_t strideIn4GiB = 0;
  uint32_t multicastOffsetIn4KiB = 0;
  Unused<40> worldBarriers{};
  MultimemHandle multimem;
  ResourceHandle barriers;
  Unused<72> gin{};
  const uint32_t* abortFlag = nullptr;  ///< NCCL's spin loops end once it is not 0.
  Unused<20> ginBarriers{};
  uint32_t serial = 0;  ///< Braid's own, in the last word of those barriers' handles, which only GIN uses.
};

/// Of 2.31 and 2.32. Without CFT, each rank is a CFT team by itself.
struct DevComm231 {
  DevCommHead head;
  std::byte* flatBase = nullptr;
  uint32_t strideIn4GiB = 0;
  uint32_t multicastOffsetIn4KiB = 0;
  Unused<8> worldBarriers{};
  MultimemHandle multimem;
  ResourceHandle barriers;
  Unused<80> gin{};
  const uint32_t* abortFlag = nullptr;
  Unused<20> ginBarriers{};
  uint32_t serial = 0;  ///< As in DevComm230.
  Unused<4> ginReciprocal{};
  int32_t cftRank = 0;
  int32_t cftRanks = 1;
  int32_t cftMultimemRank = 0;
  int32_t cftMultimemRanks = 1;
  uint32_t cftMultimemRanksReciprocal = 0;
  uint32_t cftEndpoint = UINT32_MAX;
  uint32_t cftMultimemEndpoint = UINT32_MAX;
  Unused<16> cftBarriers{};
};

/// 2^32 divided by `divisor`, in 32 bits. Kernels multiply by it in place of dividing.
constexpr uint32_t reciprocalOf(int32_t divisor) { return static_cast<uint32_t>((uint64_t{1} << 32) / divisor); }

/// Each barrier has three words of its own, and a word for each rank of its team.
constexpr size_t bytesOfBarriers(size_t barriers, size_t ranks) { return barriers * (3 + ranks) * sizeof(uint32_t); }

constexpr size_t kAllToAllSlotBytes = 16;
constexpr size_t kAllToAllSlotPayload = 8;

/// Each block has a slot for its epoch, and two sets of slots that it uses in turn.
constexpr size_t bytesOfAllToAll(size_t blocks, size_t slots) { return blocks * (1 + 2 * slots) * kAllToAllSlotBytes; }

}  // namespace braid::device_abi
