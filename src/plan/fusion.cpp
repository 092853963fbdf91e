#include "plan/fusion.hpp"

#include <algorithm>
#include <map>

namespace braid {
namespace {

bool isFusable(const Signature& call, const FusionLimits& limits) {
  // A scaled sum has a factor of its own.
  return call.collective == Collective::allReduce && call.op != Operator::scaledSum && call.bytes() <= limits.callBytes;
}

/// For each call that is the first of a fused all-reduce, the indices of all its calls.
std::vector<std::vector<size_t>> chooseFused(std::span<const Call> calls, const FusionLimits& limits) {
  std::map<std::pair<uint8_t, Operator>, std::vector<size_t>> alike;
  for (size_t i = 0; i < calls.size(); ++i) {
    const Signature& call = calls[i].signature;
    if (isFusable(call, limits)) alike[{call.type, call.op}].push_back(i);
  }
  std::vector<std::vector<size_t>> led(calls.size());
  uint64_t used = 0;
  for (auto& [kind, members] : alike) {
    uint64_t usedThen = used;
    size_t fitting = 0;
    for (; fitting < members.size(); ++fitting) {
      const uint64_t bytes = roundUp<uint64_t>(calls[members[fitting]].signature.bytes(), limits.alignment);
      if (usedThen + bytes > limits.groupBytes) break;
      usedThen += bytes;
    }
    if (fitting < limits.fewestCalls) continue;
    used = usedThen;
    members.resize(fitting);
    led[members.front()] = members;
  }
  return led;
}

}  // namespace

std::vector<FusedAllReduce> fuse(std::vector<Call>& calls, const FusionLimits& limits) {
  if (calls.size() < limits.fewestCalls) return {};
  const auto led = chooseFused(calls, limits);
  std::vector<bool> absorbed(calls.size());
  std::vector<FusedAllReduce> fused;
  std::vector<Call> kept;
  for (size_t i = 0; i < calls.size(); ++i) {
    if (led[i].empty()) {
      if (!absorbed[i]) kept.push_back(calls[i]);
      continue;
    }
    FusedAllReduce& one = fused.emplace_back();
    one.place = kept.size();
    one.alignment = limits.alignment;
    uint64_t counts = 0;
    for (const size_t member : led[i]) {
      const Call& call = calls[member];
      absorbed[member] = true;
      one.calls.push_back({call.input, call.output, call.signature.bytes()});
      one.bytes += roundUp<uint64_t>(call.signature.bytes(), limits.alignment);
      counts = scramble(counts + call.signature.count);
    }
    Signature whole = calls[i].signature;
    whole.count = one.bytes / kTypes[whole.type].bytes;
    // An all-reduce has no root, so that field lets ranks compare the counts. The low bit marks the call as fused.
    whole.root = static_cast<int32_t>(counts | 1);
    kept.push_back({.signature = whole});
  }
  calls = std::move(kept);
  return fused;
}

size_t stagingBytes(const Schedule& schedule) {
  size_t total = 0;
  for (const FusedAllReduce& each : schedule.fused) total += each.bytes;
  return total;
}

void stageFused(Schedule& schedule, std::byte* staging) {
  for (const FusedAllReduce& each : schedule.fused) {
    Task& task =
        *std::ranges::find(schedule.collectives, each.place, [](const Task& other) { return other.signature.place; });
    task.input = task.output = staging;
    for (const LocalCopy& call : each.calls) {
      schedule.copiesBefore.push_back({call.from, staging, call.bytes});
      schedule.copies.push_back({staging, call.to, call.bytes});
      staging += roundUp<uint64_t>(call.bytes, each.alignment);
    }
  }
}

}  // namespace braid
