// Decides whether the members of a launch offer a call's buffers for zero copy, and launches the ZeroCopy kernel if so.
#pragma once

#include <optional>

#include "executor/cuda/host/launches.hpp"

namespace braid::gpu {

class ZeroCopyLaunch {
 public:
  /// Call it for each of the launch's ranks in turn. If one of them cannot offer, all refuse.
  void add(const Participant& rank, const Task& task);

  [[nodiscard]] ZeroCopyMode mode() const { return mode_; }

  /// It goes before the call's planned kernel, and does nothing unless the ranks offer.
  void launch(std::span<const Participant> ranks, const Task& task, cudaStream_t stream) const {
    if (mode_ == ZeroCopyMode::hasOffered) launchKernel(ranks, task, stream);
  }
  /// Keeps the registrations mapped while the call may use them. It goes after the planned kernel, since an event
  /// between the two kernels would rule out programmatic dependent launch.
  void markUse(cudaStream_t stream) const;

 private:
  struct Member {
    ZeroCopyRank arguments;
    GraphShare* graph;
    std::array<std::shared_ptr<Registration>, 2> registrations;  ///< Null if unused, or if the first serves for both.
  };

  static std::optional<Member> memberOf(const Participant& rank, const Task& task);
  void launchKernel(std::span<const Participant> ranks, const Task& task, cudaStream_t stream) const;

  ZeroCopyMode mode_ = ZeroCopyMode::none;
  std::vector<Member> members_;
};

}  // namespace braid::gpu
