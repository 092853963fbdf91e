// Fabric handles. One names a descriptor in the exporting process, so it is valid only while the exporter holds the
// memory.
#include <bit>
#include <cstdlib>

#include "simulated/driver/backend.hpp"
#include "simulated/driver/state.hpp"

namespace braid::simulated {
namespace {

constexpr uint64_t kMark = 0xfab41c;

struct Export {
  uint64_t mark;
  uint64_t host;
  uint64_t domain;
  int32_t process;
  int32_t file;
  std::array<uint64_t, 4> unused;
};

uint64_t hashOfVariable(const char* name) {
  const char* value = std::getenv(name);
  return std::hash<std::string_view>{}(value != nullptr ? value : "");
}

}  // namespace

void requireImexChannel() {
  if (hasFault("no-imex-channel")) throw Refusal{CUDA_ERROR_NOT_PERMITTED};
}

CUmemFabricHandle exportToFabric(const Descriptor& file) {
  return std::bit_cast<CUmemFabricHandle>(
      Export{kMark, hashOfVariable("NCCL_HOSTID"), hashOfVariable("FAKE_NVML_CLIQUE"), getpid(), file.get()});
}

FromFabric importFromFabric(const CUmemFabricHandle& handle) {
  const auto exported = std::bit_cast<Export>(handle);
  require(exported.mark == kMark, "that is no fabric handle");
  require(exported.domain == hashOfVariable("FAKE_NVML_CLIQUE"), "the handle is of another NVLink domain");
  requireImexChannel();
  const bool isRemote = exported.host != hashOfVariable("NCCL_HOSTID");
  if (isRemote && hasFault("no-imex-daemon")) throw Refusal{CUDA_ERROR_INVALID_HANDLE};
  Descriptor file = backend().borrow(exported.process, exported.file);
  require(static_cast<bool>(file), "the exporter has released the memory", CUDA_ERROR_INVALID_HANDLE);
  return {std::move(file), isRemote};
}

}  // namespace braid::simulated
