/* NCCL 2.28's C ABI, as Braid implements it. Names, values and layouts are NCCL's; docs/api.md has the details. */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>

/* Programs written for NCCL expect CUDA's headers to come with this one. */
#if !defined(BRAID_NO_CUDA_HEADERS) && __has_include(<cuda_runtime.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#ifdef __cplusplus
#include <cuda_fp8.h>
#endif
#else
typedef struct CUstream_st* cudaStream_t;
#endif

#define NCCL_MAJOR 2
#define NCCL_MINOR 28
#define NCCL_PATCH 9
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 22809
#define NCCL_VERSION(X, Y, Z) (((X) <= 2 && (Y) <= 8) ? (X) * 1000 + (Y) * 100 + (Z) : (X) * 10000 + (Y) * 100 + (Z))

/* In C++ an enum can hold a value outside its list only if it has a fixed type, and callers may pass any. */
#ifdef __cplusplus
#define BRAID_ENUM enum : int
extern "C" {
#else
#define BRAID_ENUM enum
#endif

typedef struct ncclComm* ncclComm_t;
#define NCCL_COMM_NULL NULL

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef BRAID_ENUM{ncclSuccess = 0,       ncclUnhandledCudaError = 1, ncclSystemError = 2,
                   ncclInternalError = 3, ncclInvalidArgument = 4,    ncclInvalidUsage = 5,
                   ncclRemoteError = 6,   ncclInProgress = 7,         ncclNumResults = 8} ncclResult_t;

typedef BRAID_ENUM{ncclSum = 0,
                   ncclProd = 1,
                   ncclMax = 2,
                   ncclMin = 3,
                   ncclAvg = 4,
                   ncclNumOps = 5,
                   ncclMaxRedOp = 0x7fffffff} ncclRedOp_t;

typedef BRAID_ENUM{ncclInt8 = 0,        ncclChar = 0,        ncclUint8 = 1,    ncclInt32 = 2,   ncclInt = 2,
                   ncclUint32 = 3,      ncclInt64 = 4,       ncclUint64 = 5,   ncclFloat16 = 6, ncclHalf = 6,
                   ncclFloat32 = 7,     ncclFloat = 7,       ncclFloat64 = 8,  ncclDouble = 8,  ncclBfloat16 = 9,
                   ncclFloat8e4m3 = 10, ncclFloat8e5m2 = 11, ncclNumTypes = 12} ncclDataType_t;

/* The library */

ncclResult_t ncclGetVersion(int* version);
const char* ncclGetErrorString(ncclResult_t result);
/* The cause of the process's latest error. `comm` is ignored and may be NULL. */
const char* ncclGetLastError(ncclComm_t comm);

/* Communicators */

/* One process makes an id and hands it to all ranks. It must stay alive until they have called ncclCommInitRank. */
ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId);
/* Joins on the current CUDA device, or on the CPU if there is none. A thread that holds several ranks needs a group. */
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank);
/* Makes `ndev` ranks in this process, on the listed devices or, for NULL, on the first `ndev`. */
ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist);
/* Waits for this rank's enqueued work, then frees the communicator. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);
/* Ends this rank's work at once, from any thread, and frees the communicator. */
ncclResult_t ncclCommAbort(ncclComm_t comm);

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError);
ncclResult_t ncclCommCount(ncclComm_t comm, int* count);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank);
/* Gives -1 for a CPU communicator. */
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device);

/* Operations. On a GPU they are enqueued on `stream`; on a CPU they ignore it and return when done.
 * A call is in place when the smaller buffer is the rank's own part of the larger. */

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream);
ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
/* In these three, `count` is what goes from one rank to one other. */
ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclComm_t comm,
                          cudaStream_t stream);
ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                        ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                         ncclComm_t comm, cudaStream_t stream);
/* Sends and receives that must progress together belong in one group. */
ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream);
ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream);

/* Groups belong to a thread and nest. Their calls run at the outermost end, or not at all if one was refused. */

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

#ifdef __cplusplus
}
#endif

#endif /* NCCL_H_ */
