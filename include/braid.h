/* What Braid adds to NCCL's API. */
#ifndef BRAID_H_
#define BRAID_H_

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

#ifdef __cplusplus
}
#endif

#endif /* BRAID_H_ */
