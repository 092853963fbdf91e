// The operators that ncclRedOpCreatePreMulSum has made on one communicator.
#pragma once

#include <map>

#include "base/error.hpp"
#include "plan/task.hpp"

namespace braid {

class ScaledSums {
 public:
  struct Entry {
    ncclDataType_t type;
    Factor factor;
    uint64_t factorBits;
  };

  /// Returns the lowest free number after NCCL's built-in operators.
  ncclRedOp_t add(const Entry& entry) {
    int op = ncclNumOps;
    while (!entries_.try_emplace(op, entry).second) ++op;
    return static_cast<ncclRedOp_t>(op);
  }

  /// Makes the call use the operator `op`. The factor is copied, because a caller may destroy the operator before the
  /// group that uses it has ended.
  void apply(int op, Call& call) const {
    const Entry& sum = find(op);
    if (sum.type != call.signature.type) {
      fail(ncclInvalidArgument, "the operator was made for {}, not {}", kTypes[sum.type].name,
           kTypes[call.signature.type].name);
    }
    call.signature.op = Operator::scaledSum;
    call.factor = sum.factor;
    call.factorBits = sum.factorBits;
  }

  void remove(int op) {
    find(op);
    entries_.erase(op);
  }

 private:
  const Entry& find(int op) const {
    const auto found = entries_.find(op);
    if (found == entries_.end())
      fail(ncclInvalidArgument, "{} is not a reduction operator made on this communicator", op);
    return found->second;
  }

  std::map<int, Entry> entries_;
};

}  // namespace braid
