/* What Braid adds to NCCL's API. */
#ifndef BRAID_H_
#define BRAID_H_

#include <stdint.h>

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef BRAID_ENUM{braidDeviceCpu = 0, braidDeviceGpu = 1} braidDevice_t;

/* Braid's own version. Finding this symbol also proves that Braid, not NCCL, was loaded. */
const char* braidGetVersionString(void);

/* As ncclCommInitRank, but on the given kind of device whatever BRAID_DEVICE says. A CPU communicator made this way
 * never touches CUDA. */
ncclResult_t braidCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, braidDevice_t device);

/* Overrides BRAID_TIMEOUT for one communicator. 0 lets its calls wait for ever. */
ncclResult_t braidCommSetTimeout(ncclComm_t comm, double seconds);

/* Names the communicator in `braid status` and in stall reports, in one line of at most 255 bytes. Communicators of
 * the same processes that have the same name are shown as one. */
ncclResult_t braidCommSetName(ncclComm_t comm, const char* name);

/* Further collectives and operators */

/* Ends on no rank before all have reached it. On a GPU that holds for the stream, and the call itself does not wait. */
ncclResult_t braidBarrier(ncclComm_t comm, cudaStream_t stream);

/* As ncclAllGather and ncclReduceScatter, but rank i's part has counts[i] elements. The parts lie end to end. All ranks
 * pass the same counts. Here and below, the arrays are host memory, and are read before the call returns. */
ncclResult_t braidAllGatherv(const void* sendbuff, void* recvbuff, const size_t* counts, ncclDataType_t datatype,
                             ncclComm_t comm, cudaStream_t stream);
ncclResult_t braidReduceScatterv(const void* sendbuff, void* recvbuff, const size_t* counts, ncclDataType_t datatype,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
/* A group of one send to each rank and one receive from each. Offsets are in elements; with NULL for them, the parts
 * lie end to end. No part that is received may overlap another part. */
ncclResult_t braidAlltoAllv(const void* sendbuff, const size_t* sendcounts, const size_t* sendoffsets, void* recvbuff,
                            const size_t* recvcounts, const size_t* recvoffsets, ncclDataType_t datatype,
                            ncclComm_t comm, cudaStream_t stream);

/* An all-reduce, the addition of a residual and an RMSNorm, as a layer under tensor parallelism ends. A token's bits do
 * not depend on the other tokens, on the device or on any setting. docs/rms-norm.md has the arithmetic. */
typedef struct {
  void* residual;     /* tokens x hidden elements, to which the sum is added. */
  const void* weight; /* hidden elements. */
  float epsilon;
  void* fp8Output;        /* NULL, or tokens x hidden bytes that get recvbuff's values divided by the scale. */
  ncclDataType_t fp8Type; /* ncclFloat8e4m3 or ncclFloat8e5m2, if there is an fp8Output. */
  const float* fp8Scale;  /* In the same kind of memory as the buffers. NULL stands for 1. */
} braidRmsNorm_t;

/* Sums sendbuff over the ranks, adds that to the residual, and writes the new residual's norm to recvbuff, which may be
 * sendbuff. The type is ncclBfloat16 or ncclFloat16, and `hidden` a multiple of 8 up to 16,384. Buffers are aligned to
 * 8 elements. `norm` is host memory, and is read before the call returns. */
ncclResult_t braidAllReduceRmsNorm(const void* sendbuff, void* recvbuff, size_t tokens, size_t hidden,
                                   ncclDataType_t datatype, const braidRmsNorm_t* norm, ncclComm_t comm,
                                   cudaStream_t stream);

/* Bitwise operators, for integer types. */
#define BRAID_OP_AND ((ncclRedOp_t)0x7ffffff0)
#define BRAID_OP_OR ((ncclRedOp_t)0x7ffffff1)
#define BRAID_OP_XOR ((ncclRedOp_t)0x7ffffff2)

/* 1 between the calling thread's ncclGroupStart and its outermost ncclGroupEnd, and 0 otherwise. */
int braidGroupIsOpen(void);

/* Joining a job that braid run, torchrun, mpirun or srun started */

typedef struct {
  int rank;
  int nranks;
  int localRank;
} braidLaunch_t;

/* Reads the launcher's variables. A process that has none is rank 0 of 1. */
ncclResult_t braidGetLaunch(braidLaunch_t* launch);
/* Every rank of the launch calls it, and all get the same id: a new one each time. */
ncclResult_t braidGetLaunchId(ncclUniqueId* id);

/* Asynchronous calls on a CPU communicator. They run in order, on a thread of the communicator's, and a blocking call
 * runs after them. Their buffers must be left alone until the request has ended. With a NULL `request` they wait.
 *
 * Small all-reduces that queue up are fused, so an all-reduce that one rank makes through these functions, all must. */

typedef struct braidRequest* braidRequest_t;

ncclResult_t braidAllReduceAsync(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                                 ncclRedOp_t op, ncclComm_t comm, braidRequest_t* request);
/* In place of the outermost ncclGroupEnd, for any calls on one communicator. */
ncclResult_t braidGroupEndAsync(braidRequest_t* request);

/* What a framework knows of one of its calls. */
typedef struct {
  /* NULL, or the name of a collective of torch.distributed, such as "all_gather", for errors and `braid status`.
   * Ranks may differ in it, but an all-reduce named "barrier" matches only another. */
  const char* name;
  /* In seconds; 0 for none. Of this and the communicator's timeout, the shorter holds. */
  double timeout;
} braidCallOptions_t;

/* As the two above, with options, which may be NULL. */
ncclResult_t braidAllReduceAsyncWith(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                                     ncclRedOp_t op, ncclComm_t comm, const braidCallOptions_t* options,
                                     braidRequest_t* request);
ncclResult_t braidGroupEndAsyncWith(const braidCallOptions_t* options, braidRequest_t* request);

/* Tagged messages on a CPU communicator, which then takes no other calls. They all progress at once. A receive gets the
 * oldest message with its tag from its peer, and fails if that has another size. `request` is as above. */

#define BRAID_ANY_PEER (-1)

ncclResult_t braidSendTagged(const void* buffer, size_t bytes, int peer, int64_t tag, ncclComm_t comm,
                             braidRequest_t* request);
ncclResult_t braidRecvTagged(void* buffer, size_t bytes, int peer, int64_t tag, ncclComm_t comm,
                             braidRequest_t* request);
/* As braidRecvTagged, but it also takes a shorter message, and then leaves the rest of the buffer alone. */
ncclResult_t braidRecvTaggedUpTo(void* buffer, size_t bytes, int peer, int64_t tag, ncclComm_t comm,
                                 braidRequest_t* request);

/* Requests. Any thread may use one, also after its communicator has ended. */

/* The call's result, or ncclInProgress. */
ncclResult_t braidRequestTest(braidRequest_t request);
/* As braidRequestTest, after waiting up to `seconds`, which may be INFINITY. No call is delayed for fusion meanwhile.
 */
ncclResult_t braidRequestWait(braidRequest_t request, double seconds);
/* The other rank of a tagged message that has ended. */
ncclResult_t braidRequestPeer(braidRequest_t request, int* peer);
/* Frees the handle. A call in progress goes on. */
void braidRequestFree(braidRequest_t request);

#ifdef __cplusplus
}
#endif

#endif /* BRAID_H_ */
