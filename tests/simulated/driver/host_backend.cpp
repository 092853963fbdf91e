// GPU memory as memfds, and kernels as fibers. The memory is mapped without access, so that host code which touches it
// crashes as it would on a real machine. That cannot hold while a kernel runs. Nor does it for memory for RDMA, which a
// test's network plugin reads and writes in a NIC's place.
#include <fcntl.h>
#include <sys/mman.h>

#include <climits>
#include <cstring>
#include <filesystem>
#include <map>
#include <utility>

#include "simulated/driver/backend.hpp"
#include "simulated/driver/state.hpp"

namespace braid::simulated {
namespace {

constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

std::byte* mapped(void* result) {
  if (result == MAP_FAILED) failErrno("map simulated GPU memory");
  return static_cast<std::byte*>(result);
}

size_t pageOffset(const std::byte* address) { return reinterpret_cast<uintptr_t>(address) % getpagesize(); }

/// Lets the host reach some bytes of GPU memory for as long as it lives.
class Exposure {
 public:
  Exposure(const Place& place, size_t bytes, bool isAllExposed) {
    if (place.memory == nullptr || place.memory->isRdmaCapable || isAllExposed) return;
    pages_ = {place.address - pageOffset(place.address), place.address + bytes};
    mprotect(pages_.data(), pages_.size(), PROT_READ | PROT_WRITE);
  }
  Exposure(const Exposure&) = delete;
  Exposure& operator=(const Exposure&) = delete;
  ~Exposure() {
    if (!pages_.empty()) mprotect(pages_.data(), pages_.size(), PROT_NONE);
  }

 private:
  std::span<std::byte> pages_;
};

class HostBackend final : public Backend {
 public:
  Memory create(const MemoryFacts& facts, bool /*isShared*/) override {
    const std::string name = text("simulated-{}-{}", facts.isRdmaCapable ? "rdma" : "gpu", facts.gpu);
    Descriptor file(memfd_create(name.c_str(), MFD_CLOEXEC), "make simulated GPU memory");
    if (ftruncate(file.get(), static_cast<off_t>(facts.bytes)) != 0) failErrno("size simulated GPU memory");
    return {facts, std::move(file)};
  }

  Memory import(int descriptor) override {
    const std::string path = text("/proc/self/fd/{}", descriptor);
    std::error_code ignored;
    const std::string name = std::filesystem::read_symlink(path, ignored);
    if (!name.starts_with("/memfd:simulated-")) return {};
    return {{std::filesystem::file_size(path), std::stoi(name.substr(name.rfind('-') + 1)),
             name.starts_with("/memfd:simulated-rdma")},
            Descriptor(fcntl(descriptor, F_DUPFD_CLOEXEC, 0))};
  }

  Descriptor borrow(int process, int descriptor) override {
    return openFile(text("/proc/{}/fd/{}", process, descriptor), O_RDWR);
  }

  std::byte* reserve(size_t bytes) override {
    std::byte* first = mapped(mmap(nullptr, bytes + kGranularity, PROT_NONE, kReserved, -1, 0));
    const size_t before = kGranularity - reinterpret_cast<uintptr_t>(first) % kGranularity;
    munmap(first, before);
    munmap(first + before + bytes, kGranularity - before);
    return first + before;
  }

  void release(std::span<std::byte> range) override { munmap(range.data(), range.size()); }

  void map(std::span<std::byte> range, const Memory& memory) override {
    const int access = memory.isRdmaCapable ? PROT_READ | PROT_WRITE : guardedAccess();
    if (!memory.isRdmaCapable) guarded_[range.data()] = range.size();
    mapped(mmap(range.data(), range.size(), access, MAP_SHARED | MAP_FIXED, memory.file.get(), 0));
  }

  void unmap(std::span<std::byte> range) override {
    guarded_.erase(range.data());
    mapped(mmap(range.data(), range.size(), PROT_NONE, kReserved | MAP_FIXED, -1, 0));
  }

  // Fibers reach all of the host's memory.
  void pin(std::span<std::byte> /*range*/) override {}
  void unpin(std::byte* /*start*/) override {}

  void copy(const Place& to, const Place& from, size_t bytes) override {
    const Exposure target(to, bytes, isExposed_);
    const Exposure source(from, bytes, isExposed_);
    std::memcpy(to.address, from.address, bytes);
  }

  void fill(const Place& to, int value, size_t bytes) override {
    const Exposure target(to, bytes, isExposed_);
    // A hole in the file reads as zeros, and spares the tests the cost of pages that nothing else would touch.
    const bool isWholePages = pageOffset(to.address) == 0 && pageOffset(to.address + bytes) == 0;
    if (value == 0 && to.memory != nullptr && isWholePages && madvise(to.address, bytes, MADV_REMOVE) == 0) return;
    std::memset(to.address, value, bytes);
  }

  std::shared_ptr<device::Execution> start(const device::Launch& launch,
                                           const device::Execution* /*previous*/) override {
    return std::make_shared<device::Grid>(launch);
  }

  void noteKernelsRun(bool doRun) override {
    if (std::exchange(isExposed_, doRun) == doRun) return;
    for (const auto& [start, bytes] : guarded_) mprotect(start, bytes, guardedAccess());
  }

  [[nodiscard]] int mostMultiprocessors() const override { return INT_MAX; }
  [[nodiscard]] int ptxVersion() const override { return BRAID_SIMULATED_ARCH / 10; }

 private:
  [[nodiscard]] int guardedAccess() const { return isExposed_ ? PROT_READ | PROT_WRITE : PROT_NONE; }

  std::map<std::byte*, size_t> guarded_;
  bool isExposed_ = false;  ///< Whether all threads reach all GPU memory, for the sake of the one that runs kernels.
};

}  // namespace

Backend& hostBackend() { return lasting<HostBackend>(); }

}  // namespace braid::simulated
