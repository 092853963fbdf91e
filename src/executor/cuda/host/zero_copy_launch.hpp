// Whether the ranks of a launch offer a call's buffers for zero copy, and the kernel that does.
#pragma once

#include <optional>

#include "executor/cuda/host/launches.hpp"

namespace braid::gpu {

class ZeroCopyLaunch {
 public:
  /// For each of the launch's ranks in turn. If one of them cannot offer, all refuse.
  void add(const Participant& rank, const Task& task);

  [[nodiscard]] ZeroCopyMode mode() const { return mode_; }

  /// Goes before the call's planned kernel, and does nothing unless the ranks offer.
  void launch(std::span<const Participant> ranks, const Task& task, cudaStream_t stream) const {
    if (mode_ == ZeroCopyMode::hasOffered) launchKernel(ranks, task, stream);
  }
  /// Goes after that kernel, since an event between the two would keep them from overlapping.
  void markUse(cudaStream_t stream) const;

 private:
  struct Member {
    ZeroCopyRank offer;
    GraphShare* graph;
    std::array<std::shared_ptr<Registration>, 2> registrations;  ///< Null if unused, or if the first serves for both.
  };

  static std::optional<Member> memberOf(const Participant& rank, const Task& task);
  void launchKernel(std::span<const Participant> ranks, const Task& task, cudaStream_t stream) const;

  ZeroCopyMode mode_ = ZeroCopyMode::none;
  std::vector<Member> members_;
};

}  // namespace braid::gpu
