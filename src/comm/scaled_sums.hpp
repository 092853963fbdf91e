// The operators that ncclRedOpCreatePreMulSum has made on one communicator.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "base/error.hpp"
#include "base/reduction.hpp"

namespace braid {

class ScaledSums {
 public:
  struct Entry {
    ncclDataType_t type;
    Factor factor;
    uint64_t factorBits;
  };

  ncclRedOp_t add(const Entry& entry) {
    auto place = std::ranges::find_if(entries_, [](const auto& each) { return !each; });
    if (place == entries_.end()) place = entries_.emplace(place);
    *place = entry;
    return static_cast<ncclRedOp_t>(ncclNumOps + (place - entries_.begin()));
  }

  /// A copy, since callers destroy an operator before the group that uses it has ended.
  [[nodiscard]] Entry find(int op) const {
    const bool inRange = op >= ncclNumOps && op - ncclNumOps < std::ssize(entries_);
    const std::optional<Entry> entry = inRange ? entries_[op - ncclNumOps] : std::nullopt;
    if (!entry) fail(ncclInvalidArgument, "{} is not a reduction operator made on this communicator", op);
    return *entry;
  }

  void remove(int op) {
    std::ignore = find(op);
    entries_[op - ncclNumOps].reset();
  }

 private:
  std::vector<std::optional<Entry>> entries_;
};

}  // namespace braid
