// The entry points of one-sided calls. Each checks its arguments, and submits OneSidedCalls.
#include "api/arguments.hpp"
#include "api/guard.hpp"
#include "comm/group.hpp"

namespace braid::api {
namespace {

Communicator& forOneSided(ncclComm_t comm) {
  Communicator& communicator = initialized(Communicator::forUse(comm));
  if (communicator.dispatcher().parts.oneSided == nullptr)
    fail(ncclInvalidUsage,
         "one-sided calls need CUDA's virtual memory management, which a GPU of the communicator lacks");
  return communicator;
}

/// A call of that kind on one signal.
OneSidedCall onSignal(Collective kind, const Communicator& communicator, int peer, int index, int context,
                      cudaStream_t stream) {
  checkPeer(peer, communicator.ranks());
  if (index < 0 || index >= kSignalsPerContext)
    fail(ncclInvalidArgument, "sigIdx is {}; it must be from 0 to {}", index, kSignalsPerContext - 1);
  if (context < 0 || context >= kSignalContexts)
    fail(ncclInvalidArgument, "ctx is {}; it must be from 0 to {}", context, kSignalContexts - 1);
  const auto signal = static_cast<uint32_t>(context * kSignalsPerContext + index);
  return {.signature = {.root = peer, .place = signal, .collective = kind}, .stream = stream};
}

void checkNoFlags(unsigned flags) {
  if (flags != 0) fail(ncclInvalidArgument, "flags is {}; it must be 0", flags);
}

/// Points the put at the peer's part of the window, if it fits there.
void aimPut(OneSidedCall& put, const Window& window, size_t offset, bool isOnGpu) {
  const WindowPart& part = window.parts[put.peer()];
  const uint64_t bytes = put.signature.bytes();
  if (offset > part.bytes || bytes > part.bytes - offset) {
    fail(ncclInvalidArgument, "{} bytes at offset {} do not fit rank {}'s part of the window, which has {} bytes",
         bytes, offset, put.peer(), part.bytes);
  }
  put.window = window.handle;
  put.ownSerial = window.own.serial;
  put.peerSerial = part.serial;
  put.offset = offset;
  if (!isOnGpu || !window.team.contains(put.peer())) return;
  std::byte* start = put.peer() == window.rank ? window.buffer.data() : window.addressOn(put.peer());
  if (start == nullptr)
    fail(ncclInvalidUsage, "rank {}'s part of the window is not mapped; NCCL_DEBUG_SUBSYS=REG logs why", put.peer());
  put.target = start + offset;
}

}  // namespace

extern "C" {

ncclResult_t ncclPutSignal(const void* localbuff, size_t count, ncclDataType_t datatype, int peer, ncclWindow_t peerWin,
                           size_t peerWinOffset, int sigIdx, int ctx, unsigned int flags, ncclComm_t comm,
                           cudaStream_t stream) {
  return guarded(__func__, [&] {
    Communicator& communicator = forOneSided(comm);
    OneSidedCall put = onSignal(Collective::putSignal, communicator, peer, sigIdx, ctx, stream);
    checkNoFlags(flags);
    const TypeFacts& type = checkType(datatype);
    if (count > kMaxBufferBytes) fail(ncclInvalidArgument, "a count of {} is more than any buffer can hold", count);
    if (count > 0) checkBuffer(localbuff, "localbuff", type);
    put.signature.count = count;
    put.signature.type = static_cast<uint8_t>(datatype);
    put.source = static_cast<const std::byte*>(localbuff);
    // A failure or a departure is the likely reason why the registration gave no window.
    if (peerWin == nullptr) communicator.health().failureOrDeparture().throwIfSet();
    aimPut(put, *communicator.windows().findComplete(peerWin), peerWinOffset,
           communicator.deviceOrdinal() != Device::kCpu);
    group::submit(communicator, {&put, 1});
  });
}
BRAID_PNCCL_ALIAS(ncclPutSignal);

ncclResult_t ncclSignal(int peer, int sigIdx, int ctx, unsigned int flags, ncclComm_t comm, cudaStream_t stream) {
  return guarded(__func__, [&] {
    Communicator& communicator = forOneSided(comm);
    const OneSidedCall signal = onSignal(Collective::signal, communicator, peer, sigIdx, ctx, stream);
    checkNoFlags(flags);
    group::submit(communicator, {&signal, 1});
  });
}
BRAID_PNCCL_ALIAS(ncclSignal);

ncclResult_t ncclWaitSignal(int nDesc, ncclWaitSignalDesc_t* signalDescs, ncclComm_t comm, cudaStream_t stream) {
  return guarded(__func__, [&] {
    Communicator& communicator = forOneSided(comm);
    if (nDesc < 1) fail(ncclInvalidArgument, "nDesc is {}; it must be at least 1", nDesc);
    std::vector<OneSidedCall> waits;
    for (const ncclWaitSignalDesc_t& given : std::span(&required(signalDescs, "signalDescs"), nDesc)) {
      if (given.opCnt < 1)
        fail(ncclInvalidArgument, "signalDescs[{}].opCnt is {}; it must be at least 1", waits.size(), given.opCnt);
      waits.push_back(onSignal(Collective::waitSignal, communicator, given.peer, given.sigIdx, given.ctx, stream));
      waits.back().signature.count = given.opCnt;
    }
    group::submit(communicator, waits);
  });
}
BRAID_PNCCL_ALIAS(ncclWaitSignal);

}  // extern "C"
}  // namespace braid::api
