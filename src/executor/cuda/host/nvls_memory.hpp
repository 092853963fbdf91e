// A GPU rank's multicast memory for NVLS, and the trial that proves it at init.
#pragma once

#include "executor/cuda/nvls_arguments.hpp"
#include "memory/multicast_object.hpp"

namespace braid::gpu {

class GpuNvlsMemory : public NvlsMemory {
 public:
  /// Makes no CUDA call.
  GpuNvlsMemory(const Context& context, const Machine& machine, int rank, HandleKind handles);

  Multicast& allocate() override;
  [[nodiscard]] size_t bytes() const override { return object_->bytes(); }
  void runTrial() override;
  void checkTrial() const override;
  void release() override;
  Multicast& restore() override;

  [[nodiscard]] NvlsChannel* own() const { return reinterpret_cast<NvlsChannel*>(object_->own()); }
  [[nodiscard]] NvlsChannel* all() const { return reinterpret_cast<NvlsChannel*>(object_->all()); }

 private:
  [[nodiscard]] NvlsTrialMemory* trialAfter(NvlsChannel* channels) const {
    return reinterpret_cast<NvlsTrialMemory*>(channels + channels_);
  }

  Context context_;
  int rank_;
  int ranks_;
  int channels_;
  HandleKind handles_;
  std::unique_ptr<MulticastObject> object_;
  std::vector<decltype(NvlsChannel::flags)> savedFlags_;  ///< By channel, while the memory is released.
};

/// In a job on several hosts, the multicast memory is the rank's arena (algorithm/multicast_hosts.hpp). Its transport
/// frees it for a suspend, and must have brought it back before the object is connected again.
class ArenaNvlsMemory : public NvlsMemory {
 public:
  /// Makes no CUDA call. The arena must outlive this object.
  ArenaNvlsMemory(const Context& context, const Machine& machine, int rank, HandleKind handles, std::byte* arena);

  Multicast& allocate() override;
  [[nodiscard]] size_t bytes() const override { return 0; }
  void runTrial() override;
  void checkTrial() const override;
  void release() override;
  Multicast& restore() override { return *object_; }

  [[nodiscard]] std::byte* own() const { return arena_; }
  [[nodiscard]] std::byte* all() const { return object_->all(); }
  [[nodiscard]] const MulticastAreas& inward() const { return inward_; }
  [[nodiscard]] const MulticastAreas& outward() const { return outward_; }

 private:
  [[nodiscard]] NvlsTrialMemory* trialIn(std::byte* arena) const {
    return reinterpret_cast<NvlsTrialMemory*>(arena + outward_.start);
  }

  Context context_;
  int place_;
  int places_;
  HandleKind handles_;
  std::byte* arena_;
  MulticastAreas inward_;
  MulticastAreas outward_;
  std::unique_ptr<MulticastObject> object_;
};

}  // namespace braid::gpu
