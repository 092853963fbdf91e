// A CUDA multicast object, with one block of this rank's memory bound to it.
#pragma once

#include "memory/gpu_memory.hpp"
#include "memory/multicast.hpp"

namespace braid::gpu {

/// It may be destroyed on any thread, once no kernel of this rank uses it.
class MulticastObject : public Multicast {
 public:
  static bool isSupported(const Context& context);

  /// `block` must be the start of memory from allocateShareable() or allocateForUser(), with that kind of handle.
  /// The object is mapped in `pool`, if there is one.
  MulticastObject(const Context& context, std::shared_ptr<std::byte> block, int ranks, HandleKind handles,
                  std::shared_ptr<AddressPool> pool = nullptr);
  MulticastObject(const MulticastObject&) = delete;
  MulticastObject& operator=(const MulticastObject&) = delete;
  ~MulticastObject() override;

  [[nodiscard]] size_t bytes() const override { return bytes_; }
  MemoryHandle create(size_t mostBytes) override;
  void join(const MemoryHandle& object, size_t mostBytes) override;
  void bind() override;

  /// Leaves the object and frees the block's memory. After restoreBlock() the steps above can be made again, and give
  /// the same addresses. Both need a SetupScope.
  void release();
  void restoreBlock() const { restoreMemory(block_); }

  [[nodiscard]] std::byte* own() const { return block_.get(); }
  /// The multicast address of the block's start. Only `multimem` instructions may use it.
  [[nodiscard]] std::byte* all() const { return addresses_->data(); }

 private:
  /// Rounds the object's size up to what CUDA recommends, which may be far more than is bound.
  void sizeFor(size_t mostBytes);

  Context context_;
  std::shared_ptr<std::byte> block_;
  size_t bytes_ = 0;
  HandleKind handles_;
  std::shared_ptr<AddressPool> pool_;
  CUmulticastObjectProp properties_{};
  size_t granularity_ = 0;
  std::optional<Allocation> object_;
  bool isBound_ = false;
  std::unique_ptr<AddressRange> addresses_;
};

}  // namespace braid::gpu
