// Braid with an all-reduce that drops the last element, to show that the benchmark's check can fail.
#include <dlfcn.h>
#include <nccl.h>

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  const auto real = reinterpret_cast<decltype(&ncclAllReduce)>(dlsym(RTLD_NEXT, "ncclAllReduce"));
  return real(sendbuff, recvbuff, count - 1, datatype, op, comm, stream);
}
