// The entry points of the collectives, send and receive, and groups. Each checks its arguments, and submits a Call.
#include <braid.h>

#include <cstring>

#include "algorithm/buffers.hpp"
#include "api/arguments.hpp"
#include "api/coll_config.hpp"
#include "api/guard.hpp"
#include "comm/group.hpp"

namespace braid::api {
namespace {

/// The arguments of any call. The enums are kept as integers, because a caller may pass any value.
struct Arguments {
  Collective collective;
  const void* input = nullptr;
  void* output = nullptr;
  size_t count;
  int type;
  int op = ncclSum;
  int root = 0;
};

ScaledSums::Entry describeScaledSum(const void* scalar, ncclDataType_t type, ncclScalarResidence_t residence) {
  checkBuffer(scalar, "scalar", checkType(type));
  if (residence == ncclScalarDevice) return {type, Factor::pointer, reinterpret_cast<uintptr_t>(scalar)};
  if (residence != ncclScalarHostImmediate) fail(ncclInvalidArgument, "{} is not a scalar residence", int{residence});
  uint64_t bits = 0;
  std::memcpy(&bits, scalar, kTypes[type].bytes);
  return {type, Factor::immediate, bits};
}

/// Gives the call an operator that is not one of NCCL's five.
void applyOperator(int op, Communicator& communicator, Call& call) {
  if (op < BRAID_OP_AND || op > BRAID_OP_XOR) return communicator.scaledSums().apply(op, call);
  if (const TypeFacts& type = kTypes[call.signature.type]; type.isFloat) {
    fail(ncclInvalidArgument, "a bitwise operator needs an integer type, not {}", type.name);
  }
  call.signature.op = std::array{Operator::bitAnd, Operator::bitOr, Operator::bitXor}[op - BRAID_OP_AND];
}

/// It is inlined, since a function call shows in the time of a small collective on CPUs.
[[gnu::always_inline]] inline Call check(const Arguments& given, Communicator& communicator) {
  const int ranks = communicator.ranks();
  const TypeFacts& type = checkType(given.type);
  if (given.root < 0 || given.root >= ranks) {
    fail(ncclInvalidArgument, "{} {} is out of range for {} ranks", isTransfer(given.collective) ? "peer" : "root",
         given.root, ranks);
  }

  if (given.count > kMaxBufferBytes || given.count * type.bytes * ranks > kMaxBufferBytes) {
    fail(ncclInvalidArgument, "a count of {} is more than any buffer can hold", given.count);
  }
  Call call{.signature = {.count = given.count,
                          .root = given.root,
                          .collective = given.collective,
                          .type = static_cast<uint8_t>(given.type),
                          .op = static_cast<Operator>(given.op)}};
  if (given.op < 0 || given.op >= ncclNumOps) applyOperator(given.op, communicator, call);
  const Blocks blocks = blocksOf(given.collective, ranks, given.root == communicator.rank());
  if (given.count > 0 && blocks.input > 0) {
    checkBuffer(given.input, "sendbuff", type);
    call.input = static_cast<const std::byte*>(given.input);
  }
  if (given.count > 0 && blocks.output > 0) {
    checkBuffer(given.output, "recvbuff", type);
    call.output = static_cast<std::byte*>(given.output);
  }
  return call;
}

void checkSimInfo(const ncclSimInfo_t* given) {
  constexpr unsigned kSimInfoMagic = 0x74685283;
  if (required(given, "simInfo").magic != kSimInfoMagic ||
      given->size < offsetof(ncclSimInfo_t, estimatedTime) + sizeof(float)) {
    fail(ncclInvalidArgument, "simInfo was not set up with NCCL_SIM_INFO_INITIALIZER");
  }
}

ncclResult_t submit(const char* function, const Arguments& given, ncclComm_t comm, cudaStream_t stream) {
  return guarded(function, [&] {
    Communicator& communicator = Communicator::forUse(comm);
    const Call call = check(given, communicator);
    // As in NCCL, an empty collective is dropped, while an empty send must still be matched by its receive.
    if (given.count > 0 || isTransfer(given.collective)) group::submit(communicator, call, stream);
  });
}

ncclResult_t submit(const char* function, const Arguments& given, ncclComm_t comm, cudaStream_t stream,
                    const ncclCollConfig_t* config) {
  return guarded(function, [&] {
    Communicator& communicator = Communicator::forUse(comm);
    Call call = check(given, communicator);
    cudaEvent_t launchEvent = config != nullptr ? configure(call, *config) : nullptr;
    if (given.count == 0) return;
    call.signature.isConfigured() ? group::submitConfigured(communicator, call, stream, launchEvent)
                                  : group::submit(communicator, call, stream);
  });
}

}  // namespace

extern "C" {

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Collective::allReduce, sendbuff, recvbuff, count, datatype, op}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Collective::broadcast, sendbuff, recvbuff, count, datatype, ncclSum, root}, comm, stream);
}

ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return submit(__func__, {Collective::broadcast, buff, buff, count, datatype, ncclSum, root}, comm, stream);
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Collective::reduce, sendbuff, recvbuff, count, datatype, op, root}, comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Collective::allGather, sendbuff, recvbuff, sendcount, datatype}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Collective::reduceScatter, sendbuff, recvbuff, recvcount, datatype, op}, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclComm_t comm,
                          cudaStream_t stream) {
  return submit(__func__, {Collective::allToAll, sendbuff, recvbuff, count, datatype}, comm, stream);
}

ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Collective::gather, sendbuff, recvbuff, count, datatype, ncclSum, root}, comm, stream);
}

ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Collective::scatter, sendbuff, recvbuff, count, datatype, ncclSum, root}, comm, stream);
}

ncclResult_t ncclAllReduceConfig(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config) {
  return submit(__func__, {Collective::allReduce, sendbuff, recvbuff, count, datatype, op}, comm, stream, config);
}

ncclResult_t ncclBroadcastConfig(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                                 ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config) {
  return submit(__func__, {Collective::broadcast, sendbuff, recvbuff, count, datatype, ncclSum, root}, comm, stream,
                config);
}

ncclResult_t ncclReduceConfig(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config) {
  return submit(__func__, {Collective::reduce, sendbuff, recvbuff, count, datatype, op, root}, comm, stream, config);
}

ncclResult_t ncclAllGatherConfig(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                                 ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config) {
  return submit(__func__, {Collective::allGather, sendbuff, recvbuff, sendcount, datatype}, comm, stream, config);
}

ncclResult_t ncclReduceScatterConfig(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
                                     ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                     const ncclCollConfig_t* config) {
  return submit(__func__, {Collective::reduceScatter, sendbuff, recvbuff, recvcount, datatype, op}, comm, stream,
                config);
}

ncclResult_t ncclAlltoAllConfig(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                                ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config) {
  return submit(__func__, {Collective::allToAll, sendbuff, recvbuff, count, datatype}, comm, stream, config);
}

ncclResult_t ncclGatherConfig(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                              ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config) {
  return submit(__func__, {Collective::gather, sendbuff, recvbuff, count, datatype, ncclSum, root}, comm, stream,
                config);
}

ncclResult_t ncclScatterConfig(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                               ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config) {
  return submit(__func__, {Collective::scatter, sendbuff, recvbuff, count, datatype, ncclSum, root}, comm, stream,
                config);
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(__func__, {Collective::send, sendbuff, nullptr, count, datatype, ncclSum, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(__func__, {Collective::receive, nullptr, recvbuff, count, datatype, ncclSum, peer}, comm, stream);
}

ncclResult_t braidBarrier(ncclComm_t comm, cudaStream_t stream) {
  return guarded(__func__, [&] {
    Communicator& communicator = Communicator::forUse(comm);
    std::byte* const byte = communicator.barrierByte();
    const Signature signature{.count = 1, .root = Signature::kBarrier, .type = ncclUint8, .op = Operator::max};
    group::submit(communicator, {signature, byte, byte}, stream);
  });
}

int braidGroupIsOpen() { return group::isOpen() ? 1 : 0; }

ncclResult_t ncclGroupStart() { return guarded(__func__, group::start); }

ncclResult_t ncclGroupEnd() { return guarded(__func__, group::end); }

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* simInfo) {
  return guarded(__func__, [&] {
    const double microseconds = group::endAndPredict();
    checkSimInfo(simInfo);
    simInfo->estimatedTime = static_cast<float>(microseconds);
  });
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  return guarded(__func__, [&] {
    ncclRedOp_t& result = required(op, "op");
    result = Communicator::forUse(comm).scaledSums().add(describeScaledSum(scalar, datatype, residence));
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return guarded(__func__, [&] { Communicator::forUse(comm).scaledSums().remove(op); });
}

BRAID_PNCCL_ALIAS(ncclAllReduce);
BRAID_PNCCL_ALIAS(ncclBroadcast);
BRAID_PNCCL_ALIAS(ncclBcast);
BRAID_PNCCL_ALIAS(ncclReduce);
BRAID_PNCCL_ALIAS(ncclAllGather);
BRAID_PNCCL_ALIAS(ncclReduceScatter);
BRAID_PNCCL_ALIAS(ncclAlltoAll);
BRAID_PNCCL_ALIAS(ncclGather);
BRAID_PNCCL_ALIAS(ncclScatter);
BRAID_PNCCL_ALIAS(ncclAllReduceConfig);
BRAID_PNCCL_ALIAS(ncclBroadcastConfig);
BRAID_PNCCL_ALIAS(ncclReduceConfig);
BRAID_PNCCL_ALIAS(ncclAllGatherConfig);
BRAID_PNCCL_ALIAS(ncclReduceScatterConfig);
BRAID_PNCCL_ALIAS(ncclAlltoAllConfig);
BRAID_PNCCL_ALIAS(ncclGatherConfig);
BRAID_PNCCL_ALIAS(ncclScatterConfig);
BRAID_PNCCL_ALIAS(ncclSend);
BRAID_PNCCL_ALIAS(ncclRecv);
BRAID_PNCCL_ALIAS(ncclGroupStart);
BRAID_PNCCL_ALIAS(ncclGroupEnd);
BRAID_PNCCL_ALIAS(ncclGroupSimulateEnd);
BRAID_PNCCL_ALIAS(ncclRedOpCreatePreMulSum);
BRAID_PNCCL_ALIAS(ncclRedOpDestroy);

}  // extern "C"
}  // namespace braid::api
