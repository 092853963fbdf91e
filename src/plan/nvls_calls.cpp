// The planner's choice between NVLS and the algorithms of its table. NVLS takes the lone calls from some size on.
#include "plan/planner.hpp"

namespace braid {

Shape Planner::cutForNvls(Collective kind, uint64_t bytes, const NvlsModel& model) const {
  if (machine_.network == Network::none) return model.cut(kind, bytes);
  Choice choice =
      model_.withChannels(kind, bytes, {.algorithm = Hierarchical::kId, .usesSwitch = true}, model.mostChannels());
  choice.channels = static_cast<uint8_t>(std::max<int>(choice.channels, model.fewestChannels()));
  return model_.cut(kind, bytes, choice);
}

Prediction Planner::predictNvls(const Shape& shape) const {
  if (machine_.network == Network::none) return nvls_.predict(shape);
  return model_.predict(shape, {.algorithm = shape.algorithm, .channels = shape.channels, .usesSwitch = true});
}

uint64_t Planner::smallestForNvls(Collective kind) const {
  const NvlsUse use = enabled_.nvls[indexOf(kind)];
  if (use == NvlsUse::never) return kNeverNvls;
  if (use == NvlsUse::always) return 0;
  // What is published is that NVLS beats a ring which fills the links. With few ranks or few channels it would win only
  // by the speed of its kernel, which has not been measured.
  constexpr uint64_t kLarge = uint64_t{1} << 30;
  const double ringBlocks = (machine_.ranks - 1.0) * (kind == Collective::allReduce ? 2.0 / machine_.ranks : 1);
  const double fullRing = ringBlocks * kLarge / 1e3 / machine_.interconnect.directBandwidth;
  if (predictNvls(cutForNvls(kind, kLarge, nvls_)).microseconds >= fullRing) return kNeverNvls;

  uint64_t smallest = kNeverNvls;
  for (uint64_t bytes = kLarge; bytes >= kKiB; bytes -= bytes / 8) {
    const Signature call{.count = bytes / sizeof(float), .collective = kind, .type = ncclFloat32};
    if (predictNvls(cutForNvls(kind, bytes, nvls_)).microseconds >= model_.microseconds(kind, bytes, loneChoice(call)))
      break;
    smallest = bytes;
  }
  return smallest;
}

bool Planner::usesNvls() const {
  return std::ranges::any_of(nvlsFrom_, [](uint64_t bytes) { return bytes != kNeverNvls; });
}

bool Planner::choosesNvls(const Signature& call) const {
  if (!suitsNvls(call) || call.bytes() < nvlsFrom_[indexOf(call.collective)]) return false;
  // The switch sums in fp32 and rounds once, but in an order of its own.
  if (call.isNormed()) return false;
  return !enabled_.needsExact(call) || enabled_.nvls[indexOf(call.collective)] >= NvlsUse::named;
}

Task Planner::planForNvls(const Call& call, const NvlsModel& model) const {
  Task task{.shape = cutForNvls(call.signature.collective, call.signature.bytes(), model),
            .input = call.input,
            .output = call.output,
            .reduction = {.type = call.signature.type},
            .signature = call.signature,
            .hash = call.signature.hash(),
            .kernel = Kernel::nvls};
  task.shape.rank = rank_;
  return task;
}

std::string Planner::describeNvls(const Signature& call) const {
  Signature largest = call;
  largest.count = uint64_t{1} << 40;
  if (!choosesNvls(largest)) return "";
  return text("; NVLS on up to {} channels for {} from {}", nvls_.mostChannels(),
              reduces(call.collective) ? "float sums" : "all types", formatBytes(nvlsFrom_[indexOf(call.collective)]));
}

}  // namespace braid
