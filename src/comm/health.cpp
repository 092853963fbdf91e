#include "comm/health.hpp"

#include "base/log.hpp"

namespace braid {

void Health::watch(Executor* executor) {
  const std::scoped_lock lock(mutex_);
  executor_ = executor;
  status_.store(executor != nullptr ? &executor->status() : nullptr, std::memory_order_release);
  publish();
}

void Health::announceOn(ControlRing* ring) {
  const std::scoped_lock lock(ringMutex_);
  ring_ = ring;
}

void Health::learnRanks(std::vector<RankFacts> ranks) {
  const std::scoped_lock lock(mutex_);
  ranks_ = std::move(ranks);
}

void Health::fail(const Error& error) {
  if (record(error)) announce({ncclRemoteError, text("rank {} failed: {}", rank_, error.what())});
}

void Health::stop(const Error& error) { record(error); }

void Health::peerLeft(int rank, bool saidGoodbye) {
  const std::scoped_lock lock(mutex_);
  departed_[rank] = true;
  saidGoodbye_[rank] = saidGoodbye;
  firstOrDeparture_.set({ncclRemoteError, describeDeparture(rank) + " during init"});
  publish();
}

void Health::tick() {
  std::unique_lock lock(mutex_);
  if (executor_ == nullptr || first_.get() != nullptr || loadAcquire(executor_->status().hasFault) == 0) return;
  const Error error = explain(executor_->status());
  lock.unlock();
  if (!record(error)) return;
  log::warn("{}", error.what());
  announce(error);
}

bool Health::record(const Error& error) {
  firstOrDeparture_.set(error);
  if (!first_.set(error)) return false;
  const std::scoped_lock lock(mutex_);
  publish();
  return true;
}

void Health::announce(const Error& error) {
  const std::scoped_lock lock(ringMutex_);
  try {
    if (ring_ != nullptr) ring_->announceFailure(error);
  } catch (const Error& unsent) {
    log::warn("cannot tell the other ranks of an error: {}", unsent.what());
  }
}

void Health::publish() {
  if (executor_ == nullptr) return;
  Status& status = executor_->status();
  for (size_t word = 0; word * 32 < ranks_.size(); ++word) {
    const auto bits = (departed_ >> (32 * word)) & decltype(departed_)(UINT32_MAX);
    storeRelease(status.departed[word], static_cast<uint32_t>(bits.to_ulong()));
  }
  if (first_.get() != nullptr) storeRelease(status.abort, 1U);
  executor_->wake();
}

std::string Health::describe(int rank) const {
  return rank < std::ssize(ranks_) ? ranks_[rank].describe(rank) : text("rank {}", rank);
}

std::string Health::describeDeparture(int rank) const {
  return describe(rank) + (saidGoodbye_[rank] ? " left the communicator" : " died or exited");
}

Error Health::explain(const Status& status) const {
  const Fault& fault = status.fault;
  const LoggedCall& logged = status.log[fault.call % Status::kLogSize];
  const std::string version = logged.number == fault.call ? logged.signature.toString() : "a call no longer in the log";
  if (fault.kind == FaultKind::peerLeft) {
    return {ncclRemoteError, text("{} while rank {} needed it for {}", describeDeparture(fault.peer), rank_,
                                  fault.call == 0 ? "a send or receive" : text("call {}, {}", fault.call, version))};
  }
  if (fault.call == 0) {
    return {ncclInvalidUsage,
            text("a send and its receive differ: rank {} sent {} bytes; rank {} expected {}", fault.peer,
                 fault.header >> kHeaderFlagBits, rank_, fault.expectedHeader >> kHeaderFlagBits)};
  }
  return {ncclInvalidUsage, text("call {} differs: rank {} {}; {} sent data for another call", fault.call, rank_,
                                 version, describe(fault.peer))};
}

}  // namespace braid
