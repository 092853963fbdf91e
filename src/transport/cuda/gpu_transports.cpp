#include "transport/cuda/gpu_transports.hpp"

#include <list>

#include "memory/gpu_memory.hpp"
#include "memory/pinned_mapping.hpp"

namespace braid::gpu {
namespace {

class PeerMemoryTransport : public Transport {
 public:
  PeerMemoryTransport(const Context& context, std::vector<bool> unreachable)
      : context_(context), unreachable_(std::move(unreachable)) {}

  [[nodiscard]] std::string_view name() const override { return "peer GPU memory"; }
  [[nodiscard]] Fabric fabric() const override { return Fabric::sharedGpu; }

  Descriptor create(size_t bytes) override {
    const SetupScope scope(context_);
    bytes_ = roundUp(bytes, Allocation::granularity(context_.ordinal));
    const Allocation allocation(context_.ordinal, bytes_);
    // One range holds this rank's arena, and then a place for each rank's.
    addresses_ = std::make_unique<AddressRange>(bytes_ * (1 + unreachable_.size()));
    addresses_->map(0, allocation, bytes_, context_.ordinal);
    clearNow(arena(), bytes_);
    return allocation.share();
  }

  [[nodiscard]] std::byte* arena() const override { return addresses_->data(); }

  std::byte* attach(int peer, const Descriptor& arena) override {
    if (unreachable_[peer]) fail(ncclUnhandledCudaError, "CUDA allows no peer access between their GPUs");
    const SetupScope scope(context_);
    return addresses_->map(bytes_ * (1 + peer), Allocation(arena), bytes_, context_.ordinal);
  }

 private:
  Context context_;
  std::vector<bool> unreachable_;
  size_t bytes_ = 0;
  std::unique_ptr<AddressRange> addresses_;
};

class PinnedHostTransport : public Transport {
 public:
  explicit PinnedHostTransport(const Context& context) : context_(context) {}

  [[nodiscard]] std::string_view name() const override { return "shared host memory"; }
  [[nodiscard]] Fabric fabric() const override { return Fabric::pcie; }

  Descriptor create(size_t bytes) override {
    bytes_ = roundUp(bytes, static_cast<size_t>(getpagesize()));
    Descriptor file = createMemoryFile(bytes_);
    arena_ = pin(file);
    return file;
  }

  [[nodiscard]] std::byte* arena() const override { return arena_; }
  std::byte* attach(int /*peer*/, const Descriptor& arena) override { return pin(arena); }

 private:
  std::byte* pin(const Descriptor& file) {
    const SetupScope scope(context_);
    return mappings_.emplace_back(file, bytes_).onGpu();
  }

  Context context_;
  size_t bytes_ = 0;
  std::byte* arena_ = nullptr;
  std::list<PinnedMapping> mappings_;
};

}  // namespace

std::unique_ptr<Transport> makePeerMemoryTransport(const Context& context, std::vector<bool> unreachable) {
  return std::make_unique<PeerMemoryTransport>(context, std::move(unreachable));
}

std::unique_ptr<Transport> makePinnedHostTransport(const Context& context) {
  return std::make_unique<PinnedHostTransport>(context);
}

}  // namespace braid::gpu
