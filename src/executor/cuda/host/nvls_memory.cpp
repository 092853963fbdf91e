#include "executor/cuda/host/nvls_memory.hpp"

#include <cstring>

#include "base/log.hpp"
#include "executor/cuda/host/runtime.hpp"
#include "transport/arena_layout.hpp"

namespace braid::gpu {
namespace {

/// The sum of the terms of the ranks from `first` up to `end`. A term is 1, 2 or 3, so that every rank changes every
/// element, and bf16 holds the sum of 72 exactly.
NvlsTrialMemory::Vectors trialSum(int first, int end) {
  NvlsTrialMemory::Vectors vectors{};
  for (size_t which = 0; which < vectors.size(); ++which) {
    withElement(NvlsTrialMemory::kTypes[which], [&]<class Element>(Element) {
      using Stored = typename Element::Stored;
      for (size_t i = 0; i < vectors[which].size() / sizeof(Stored); ++i) {
        size_t sum = 0;
        for (int rank = first; rank < end; ++rank) sum += 1 + (rank * i + i) % 3;
        const Stored bits = Element::narrow(static_cast<typename Element::Wide>(sum));
        std::memcpy(vectors[which].data() + i * sizeof bits, &bits, sizeof bits);
      }
    });
  }
  return vectors;
}

// These three need a SetupScope. A rank here counts among those of the multicast object.

void prepareTrial(NvlsTrialMemory* own, int rank) {
  const NvlsTrialMemory::Vectors terms = trialSum(rank, rank + 1);
  copyNow(&own->terms, &terms, sizeof terms);
}

void launchTrial(const Context& context, const NvlsTrialArguments& arguments) {
  const Stream stream = makeStream();
  Runtime::of(context).launch(KernelId::NvlsTrial, {.threads = NvlsTrialMemory::kTypes.size(), .usesPdl = false},
                              &arguments, stream.get());
  check(driver().cudaStreamSynchronize(stream.get()), "run a trial sum through the switch");
}

void checkTrialSums(const NvlsTrialMemory* own, int ranks) {
  NvlsTrialMemory found{};
  copyNow(&found, own, offsetof(NvlsTrialMemory, sums) + ranks * sizeof found.sums[0]);
  const NvlsTrialMemory::Vectors expected = trialSum(0, ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    if (found.sums[rank] != expected) fail(ncclSystemError, "got a wrong trial sum, or none, from rank {}", rank);
  }
}

}  // namespace

GpuNvlsMemory::GpuNvlsMemory(const Context& context, const Machine& machine, int rank, HandleKind handles)
    : context_(context),
      rank_(rank),
      ranks_(machine.ranks),
      channels_(NvlsModel(machine).mostChannels()),
      handles_(handles) {}

Multicast& GpuNvlsMemory::allocate() {
  const SetupScope scope(context_);
  Runtime::of(context_).loadNvlsKernels();
  const size_t bytes = channels_ * sizeof(NvlsChannel) + sizeof(NvlsTrialMemory);
  object_ = std::make_unique<MulticastObject>(context_, allocateShareable(context_, bytes, handles_), ranks_, handles_);
  clearNow(own(), object_->bytes());
  prepareTrial(trialAfter(own()), rank_);
  log::info(log::kAlloc | log::kNvls, "rank {} has {} of multicast memory", rank_, formatBytes(object_->bytes()));
  return *object_;
}

void GpuNvlsMemory::runTrial() {
  const SetupScope scope(context_);
  launchTrial(context_, {trialAfter(all()), rank_});
}

void GpuNvlsMemory::checkTrial() const {
  const SetupScope scope(context_);
  checkTrialSums(trialAfter(own()), ranks_);
}

void GpuNvlsMemory::release() {
  const SetupScope scope(context_);
  for (auto channel = std::ssize(savedFlags_); channel < channels_; ++channel) {
    auto& flags = savedFlags_.emplace_back();
    copyNow(&flags, &own()[channel].flags, sizeof flags);
  }
  object_->release();
}

Multicast& GpuNvlsMemory::restore() {
  const SetupScope scope(context_);
  object_->restoreBlock();
  for (int channel = 0; channel < channels_; ++channel)
    copyNow(&own()[channel].flags, &savedFlags_[channel], sizeof savedFlags_[channel]);
  savedFlags_.clear();
  return *object_;
}

ArenaNvlsMemory::ArenaNvlsMemory(const Context& context, const Machine& machine, int rank, HandleKind handles,
                                 std::byte* arena)
    : context_(context),
      place_(static_cast<int>(std::ranges::count(std::span(machine.hostOfRank).first(rank), machine.hostOfRank[rank]))),
      places_(nvlsRanksOfHost(machine)),
      handles_(handles),
      arena_(arena),
      inward_(ArenaLayout(machine).simpleAreas(Route::inward)),
      outward_(ArenaLayout(machine).simpleAreas(Route::outward)) {}

Multicast& ArenaNvlsMemory::allocate() {
  const SetupScope scope(context_);
  Runtime::of(context_).loadNvlsKernels();
  const std::shared_ptr<std::byte> unowned(std::shared_ptr<void>(), arena_);
  object_ = std::make_unique<MulticastObject>(context_, unowned, places_, handles_);
  prepareTrial(trialIn(own()), place_);
  return *object_;
}

void ArenaNvlsMemory::runTrial() {
  const SetupScope scope(context_);
  launchTrial(context_, {trialIn(all()), place_});
}

void ArenaNvlsMemory::checkTrial() const {
  const SetupScope scope(context_);
  checkTrialSums(trialIn(own()), places_);
}

void ArenaNvlsMemory::release() {
  const SetupScope scope(context_);
  object_->release();
}

}  // namespace braid::gpu
