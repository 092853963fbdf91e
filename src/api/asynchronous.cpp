// Asynchronous calls and tagged messages on CPU communicators, and their requests.
#include <braid.h>

#include "api/guard.hpp"
#include "comm/async/call_queue.hpp"
#include "comm/async/tagged_messages.hpp"
#include "comm/group.hpp"

namespace braid::api {
namespace {

/// Longer waits have no deadline, which could overflow the clock.
constexpr double kLongestWait = 1e9;

/// What a braidRequest_t points to. It may outlive its communicator.
struct Ticket {
  std::shared_ptr<AsyncQueue> progress;  ///< Null if there was nothing to do.
  std::shared_ptr<Request> request;

  static const Ticket& from(braidRequest_t handle) { return required(reinterpret_cast<Ticket*>(handle), "request"); }

  /// Returns whether it is still in progress, as guarded() expects.
  [[nodiscard]] bool wait(AsyncQueue::Until deadline) const {
    if (progress && !progress->wait(*request, deadline)) return true;
    request->throwIfFailed();
    return false;
  }
};

void handOver(Ticket ticket, braidRequest_t* handle) {
  if (handle == nullptr) {
    std::ignore = ticket.wait(std::nullopt);
  } else {
    *handle = reinterpret_cast<braidRequest_t>(new Ticket(std::move(ticket)));
  }
}

template <class Kind>
std::shared_ptr<Kind> asyncQueueOf(Communicator& communicator) {
  if (communicator.deviceOrdinal() != Device::kCpu) {
    fail(ncclInvalidUsage, "this needs a CPU communicator; a GPU's calls are asynchronous already, on their stream");
  }
  if (!communicator.asyncQueue()) {
    const auto lock = communicator.use();
    communicator.asyncQueue() = std::make_shared<Kind>(communicator);
  }
  auto progress = std::dynamic_pointer_cast<Kind>(communicator.asyncQueue());
  if (!progress) fail(ncclInvalidUsage, "tagged messages need a communicator that takes no other calls");
  return progress;
}

void endGroup(braidRequest_t* handle) {
  if (handle != nullptr) *handle = nullptr;
  group::Taken taken = group::endAndTake();
  Ticket ticket;
  if (taken.communicator) {
    const auto queue = asyncQueueOf<CallQueue>(*taken.communicator);
    ticket = {queue, queue->submit(std::move(taken.calls), handle == nullptr)};
  } else {
    ticket.request = std::make_shared<Request>();
    ticket.request->end(std::nullopt);
  }
  handOver(std::move(ticket), handle);
}

void refuseGroup(braidRequest_t* handle) {
  if (handle != nullptr) *handle = nullptr;
  if (group::isOpen()) fail(ncclInvalidUsage, "this call cannot be part of a group");
}

void submitMessage(TaggedMessages::Order order, ncclComm_t comm, braidRequest_t* handle) {
  refuseGroup(handle);
  Communicator& communicator = Communicator::from(comm);
  if (order.peer < (order.sends ? 0 : TaggedMessages::kAnyPeer) || order.peer >= communicator.ranks()) {
    fail(ncclInvalidArgument, "peer {} is out of range for {} ranks", order.peer, communicator.ranks());
  }
  if (order.bytes > kMaxBufferBytes)
    fail(ncclInvalidArgument, "{} bytes are more than any buffer can hold", order.bytes);
  if (order.bytes > 0 && order.input == nullptr && order.output == nullptr) fail(ncclInvalidArgument, "buffer is NULL");
  const auto mailbox = asyncQueueOf<TaggedMessages>(communicator);
  handOver({mailbox, mailbox->submit(std::move(order), handle == nullptr)}, handle);
}

void checkSeconds(double seconds) {
  if (!(seconds >= 0)) fail(ncclInvalidArgument, "seconds is {}; it must be 0 or more", seconds);
}

}  // namespace
}  // namespace braid::api

using braid::api::guarded;
using braid::api::Ticket;

static_assert(BRAID_ANY_PEER == braid::TaggedMessages::kAnyPeer);

ncclResult_t braidGroupEndAsync(braidRequest_t* request) {
  return guarded(__func__, [&] { braid::api::endGroup(request); });
}

ncclResult_t braidAllReduceAsync(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                                 ncclRedOp_t op, ncclComm_t comm, braidRequest_t* request) {
  return guarded(__func__, [&] {
    braid::api::refuseGroup(request);
    braid::group::start();
    ncclAllReduce(sendbuff, recvbuff, count, datatype, op, comm, nullptr);  // A refusal comes from the group's end.
    braid::api::endGroup(request);
  });
}

ncclResult_t braidSendTagged(const void* buffer, size_t bytes, int peer, int64_t tag, ncclComm_t comm,
                             braidRequest_t* request) {
  return guarded(__func__, [&] {
    const auto* input = static_cast<const std::byte*>(buffer);
    braid::api::submitMessage({.sends = true, .peer = peer, .tag = tag, .bytes = bytes, .input = input}, comm, request);
  });
}

ncclResult_t braidRecvTagged(void* buffer, size_t bytes, int peer, int64_t tag, ncclComm_t comm,
                             braidRequest_t* request) {
  return guarded(__func__, [&] {
    auto* output = static_cast<std::byte*>(buffer);
    braid::api::submitMessage({.peer = peer, .tag = tag, .bytes = bytes, .output = output}, comm, request);
  });
}

ncclResult_t braidRequestTest(braidRequest_t request) {
  return guarded(__func__, [&] {
    const Ticket& ticket = Ticket::from(request);
    return !ticket.request->hasEnded() || ticket.wait(std::nullopt);
  });
}

ncclResult_t braidRequestWait(braidRequest_t request, double seconds) {
  return guarded(__func__, [&] {
    using braid::Clock;
    braid::api::checkSeconds(seconds);
    const Ticket& ticket = Ticket::from(request);
    if (seconds > braid::api::kLongestWait) return ticket.wait(std::nullopt);
    return ticket.wait(Clock::now() + std::chrono::duration_cast<Clock::duration>(braid::Seconds(seconds)));
  });
}

ncclResult_t braidRequestPeer(braidRequest_t request, int* peer) {
  return guarded(__func__, [&] {
    const braid::Request& outcome = *Ticket::from(request).request;
    if (!outcome.hasEnded()) braid::fail(ncclInvalidUsage, "the request has not ended");
    braid::api::required(peer, "peer") = outcome.peer();
  });
}

void braidRequestFree(braidRequest_t request) { delete reinterpret_cast<Ticket*>(request); }

ncclResult_t braidCommSetTimeout(ncclComm_t comm, double seconds) {
  return guarded(__func__, [&] {
    braid::api::checkSeconds(seconds);
    braid::Communicator::from(comm).setTimeout(braid::Seconds(seconds));
  });
}
