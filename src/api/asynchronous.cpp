// The entry points of asynchronous calls and tagged messages on CPU communicators, and of their requests.
#include <braid.h>

#include <cstring>

#include "api/guard.hpp"
#include "comm/async/call_queue.hpp"
#include "comm/async/tagged_messages.hpp"
#include "comm/group.hpp"
#include "plan/call_names.hpp"

namespace braid::api {
namespace {

/// In seconds. A longer wait gets no deadline, since that could overflow the clock.
constexpr double kLongestWait = 1e9;
constexpr size_t kLongestName = 255;

/// What a braidRequest_t points to. It may outlive its communicator.
struct RequestHandle {
  std::shared_ptr<AsyncQueue> queue;  ///< Null if there was nothing to do.
  std::shared_ptr<Request> request;
  unsigned depth = forkDepth.load(std::memory_order_relaxed);

  static const RequestHandle& from(braidRequest_t handle) {
    const RequestHandle& owner = required(reinterpret_cast<RequestHandle*>(handle), "request");
    // A waiter does the queue's work itself, and so a child would run its parent's calls a second time.
    if (owner.depth != forkDepth.load(std::memory_order_relaxed) && !owner.request->hasEnded())
      fail(ncclInvalidUsage, "the request belongs to the parent process, and never ends in a forked child");
    return owner;
  }

  /// Returns whether the request is still in progress, as guarded() expects.
  [[nodiscard]] bool wait(AsyncQueue::WaitLimit deadline) const {
    if (queue && !queue->wait(*request, deadline)) return true;
    request->throwIfFailed();
    return false;
  }
};

/// Gives the request to the caller, or waits for it if the caller has passed NULL.
void handOver(RequestHandle owner, braidRequest_t* handle) {
  if (handle == nullptr) {
    std::ignore = owner.wait(std::nullopt);
  } else {
    *handle = reinterpret_cast<braidRequest_t>(new RequestHandle(std::move(owner)));
  }
}

/// The communicator's queue, made on first use. The first use also decides which kind of queue it is.
template <class Kind>
std::shared_ptr<Kind> asyncQueueOf(Communicator& communicator) {
  if (communicator.deviceOrdinal() != Device::kCpu) {
    fail(ncclInvalidUsage, "this needs a CPU communicator; a GPU's calls are asynchronous already, on their stream");
  }
  const auto make = [](Communicator& owner) -> std::shared_ptr<AsyncQueue> { return std::make_shared<Kind>(owner); };
  auto queue = std::dynamic_pointer_cast<Kind>(communicator.asyncQueue(make));
  if (!queue) fail(ncclInvalidUsage, "tagged messages need a communicator that takes no other calls");
  return queue;
}

void checkSeconds(double seconds) {
  if (!(seconds >= 0)) fail(ncclInvalidArgument, "seconds is {}; it must be 0 or more", seconds);
}

void nameCalls(std::span<Call> calls, std::string_view name) {
  const auto index = static_cast<size_t>(std::ranges::find(kCallNames, name) - kCallNames.begin());
  if (index == kCallNames.size()) fail(ncclInvalidArgument, "options.name is \"{}\", which names no collective", name);
  for (Call& call : calls) call.signature.name = static_cast<uint8_t>(index);
  if (name != "barrier") return;
  if (calls.size() != 1 || calls.front().signature.collective != Collective::allReduce)
    fail(ncclInvalidArgument, "only a lone all-reduce can be named \"barrier\"");
  calls.front().signature.root = Signature::kBarrier;
}

void endGroup(const braidCallOptions_t* given, braidRequest_t* handle) {
  const braidCallOptions_t options = given != nullptr ? *given : braidCallOptions_t{};
  if (handle != nullptr) *handle = nullptr;
  RequestHandle owner;
  const auto take = [&](Communicator& communicator, std::vector<Call> calls, bool setupsFollow) {
    checkSeconds(options.timeout);
    if (options.name != nullptr) nameCalls(calls, options.name);
    const auto queue = asyncQueueOf<CallQueue>(communicator);
    owner = {queue, queue->submit(std::move(calls), handle == nullptr, Seconds(options.timeout), setupsFollow)};
  };
  try {
    group::endAndTake(take);
  } catch (const std::exception&) {
    // The caller gets no request, and so could not tell when the calls have let go of its buffers.
    if (owner.request) owner.queue->wait(*owner.request, std::nullopt);
    throw;
  }
  if (!owner.request) {
    owner.request = std::make_shared<Request>();
    owner.request->end(std::nullopt);
  }
  handOver(std::move(owner), handle);
}

void refuseGroup(braidRequest_t* handle) {
  if (handle != nullptr) *handle = nullptr;
  if (group::isOpen()) fail(ncclInvalidUsage, "this call cannot be part of a group");
}

void allReduceAsync(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                    const braidCallOptions_t* options, braidRequest_t* handle) {
  refuseGroup(handle);
  group::start();
  ncclAllReduce(input, output, count, type, op, comm, nullptr);  // A refusal comes from the group's end.
  endGroup(options, handle);
}

void submitMessage(TaggedMessages::Operation operation, ncclComm_t comm, braidRequest_t* handle) {
  refuseGroup(handle);
  Communicator& communicator = Communicator::forUse(comm);
  if (operation.peer < (operation.sends ? 0 : kAnyPeer) || operation.peer >= communicator.ranks()) {
    fail(ncclInvalidArgument, "peer {} is out of range for {} ranks", operation.peer, communicator.ranks());
  }
  if (operation.bytes > kMaxBufferBytes)
    fail(ncclInvalidArgument, "{} bytes are more than any buffer can hold", operation.bytes);
  if (operation.bytes > 0 && operation.input == nullptr && operation.output == nullptr)
    fail(ncclInvalidArgument, "buffer is NULL");
  const auto queue = asyncQueueOf<TaggedMessages>(communicator);
  handOver({queue, queue->submit(std::move(operation), handle == nullptr)}, handle);
}

}  // namespace

extern "C" {

static_assert(BRAID_ANY_PEER == kAnyPeer);

ncclResult_t braidGroupEndAsync(braidRequest_t* request) {
  return guarded(__func__, [&] { endGroup(nullptr, request); });
}

ncclResult_t braidGroupEndAsyncWith(const braidCallOptions_t* options, braidRequest_t* request) {
  return guarded(__func__, [&] { endGroup(options, request); });
}

ncclResult_t braidAllReduceAsync(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                                 ncclRedOp_t op, ncclComm_t comm, braidRequest_t* request) {
  return guarded(__func__, [&] { allReduceAsync(sendbuff, recvbuff, count, datatype, op, comm, nullptr, request); });
}

ncclResult_t braidAllReduceAsyncWith(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                                     ncclRedOp_t op, ncclComm_t comm, const braidCallOptions_t* options,
                                     braidRequest_t* request) {
  return guarded(__func__, [&] { allReduceAsync(sendbuff, recvbuff, count, datatype, op, comm, options, request); });
}

ncclResult_t braidSendTagged(const void* buffer, size_t bytes, int peer, int64_t tag, ncclComm_t comm,
                             braidRequest_t* request) {
  return guarded(__func__, [&] {
    const auto* input = static_cast<const std::byte*>(buffer);
    submitMessage({.sends = true, .peer = peer, .tag = tag, .bytes = bytes, .input = input}, comm, request);
  });
}

ncclResult_t braidRecvTagged(void* buffer, size_t bytes, int peer, int64_t tag, ncclComm_t comm,
                             braidRequest_t* request) {
  return guarded(__func__, [&] {
    auto* output = static_cast<std::byte*>(buffer);
    submitMessage({.peer = peer, .tag = tag, .bytes = bytes, .output = output}, comm, request);
  });
}

ncclResult_t braidRecvTaggedUpTo(void* buffer, size_t bytes, int peer, int64_t tag, ncclComm_t comm,
                                 braidRequest_t* request) {
  return guarded(__func__, [&] {
    auto* output = static_cast<std::byte*>(buffer);
    submitMessage({.peer = peer, .tag = tag, .bytes = bytes, .output = output, .takesShorter = true}, comm, request);
  });
}

ncclResult_t braidRequestTest(braidRequest_t request) {
  return guarded(__func__, [&] {
    const RequestHandle& owner = RequestHandle::from(request);
    return !owner.request->hasEnded() || owner.wait(std::nullopt);
  });
}

ncclResult_t braidRequestWait(braidRequest_t request, double seconds) {
  return guarded(__func__, [&] {
    checkSeconds(seconds);
    const RequestHandle& owner = RequestHandle::from(request);
    if (seconds > kLongestWait) return owner.wait(std::nullopt);
    return owner.wait(Clock::now() + std::chrono::duration_cast<Clock::duration>(Seconds(seconds)));
  });
}

ncclResult_t braidRequestPeer(braidRequest_t request, int* peer) {
  return guarded(__func__, [&] {
    const Request& outcome = *RequestHandle::from(request).request;
    if (!outcome.hasEnded()) fail(ncclInvalidUsage, "the request has not ended");
    required(peer, "peer") = outcome.peer();
  });
}

void braidRequestFree(braidRequest_t request) { delete reinterpret_cast<RequestHandle*>(request); }

ncclResult_t braidCommSetTimeout(ncclComm_t comm, double seconds) {
  return guarded(__func__, [&] {
    checkSeconds(seconds);
    Communicator::forUse(comm).timeout().setForCommunicator(Seconds(seconds));
  });
}

ncclResult_t braidCommSetName(ncclComm_t comm, const char* name) {
  return guarded(__func__, [&] {
    required(name, "name");
    const std::string_view given(name, strnlen(name, kLongestName + 1));
    const auto isControl = [](unsigned char each) { return each < ' ' || each == '\x7f'; };
    if (given.size() > kLongestName) fail(ncclInvalidArgument, "name is longer than {} bytes", kLongestName);
    if (std::ranges::any_of(given, isControl)) fail(ncclInvalidArgument, "name holds a control character");
    Communicator::forUse(comm).setName(given);
  });
}

}  // extern "C"
}  // namespace braid::api
