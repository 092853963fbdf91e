// The collectives, send and receive, and groups.
#include "algorithm/buffers.hpp"
#include "api/guard.hpp"
#include "comm/group.hpp"

namespace braid::api {
namespace {

/// Far beyond any memory, and small enough for a slot's header to hold.
constexpr uint64_t kMaxBufferBytes = uint64_t{1} << 48;

/// The enums are kept as integers: a caller may pass any value.
struct Arguments {
  Collective collective;
  const void* input = nullptr;
  void* output = nullptr;
  size_t count;
  int type;
  int op = ncclSum;
  int root = 0;
};

void checkBuffer(const void* buffer, std::string_view name, const TypeFacts& type) {
  if (buffer == nullptr) fail(ncclInvalidArgument, "{} is NULL", name);
  if ((reinterpret_cast<uintptr_t>(buffer) & (type.bytes - 1)) != 0) {
    fail(ncclInvalidArgument, "{} ({}) is not aligned to the {} bytes of a {}", name, buffer, type.bytes, type.name);
  }
}

Call check(const Arguments& given, const Communicator& communicator) {
  const int ranks = communicator.ranks();
  if (given.type < 0 || given.type >= ncclNumTypes) fail(ncclInvalidArgument, "{} is not a data type", given.type);
  if (given.op < 0 || given.op >= ncclNumOps) fail(ncclInvalidArgument, "{} is not a reduction operator", given.op);
  if (given.root < 0 || given.root >= ranks) {
    fail(ncclInvalidArgument, "{} {} is out of range for {} ranks", isTransfer(given.collective) ? "peer" : "root",
         given.root, ranks);
  }
  const TypeFacts& type = kTypes[given.type];
  if (given.count > kMaxBufferBytes || given.count * type.bytes * ranks > kMaxBufferBytes) {
    fail(ncclInvalidArgument, "a count of {} is more than any buffer can hold", given.count);
  }
  Call call{.signature = {.count = given.count,
                          .root = given.root,
                          .collective = given.collective,
                          .type = static_cast<uint8_t>(given.type),
                          .op = static_cast<Operator>(given.op)}};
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

ncclResult_t submit(const char* function, const Arguments& given, ncclComm_t comm, cudaStream_t stream) {
  return guarded(function, [&] {
    Communicator& communicator = Communicator::from(comm);
    const Call call = check(given, communicator);
    // As in NCCL, an empty collective is dropped while an empty send still meets its receive.
    if (given.count > 0 || isTransfer(given.collective)) group::submit(communicator, call, stream);
  });
}

}  // namespace
}  // namespace braid::api

using braid::Collective;
using braid::api::guarded;
using braid::api::submit;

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

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(__func__, {Collective::send, sendbuff, nullptr, count, datatype, ncclSum, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(__func__, {Collective::receive, nullptr, recvbuff, count, datatype, ncclSum, peer}, comm, stream);
}

ncclResult_t ncclGroupStart() { return guarded(__func__, braid::group::start); }

ncclResult_t ncclGroupEnd() { return guarded(__func__, braid::group::end); }
