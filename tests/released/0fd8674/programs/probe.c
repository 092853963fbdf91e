/* Shows what the variables did to a job, for commands.txt.
 *
 *   probe launch          prints the launcher's rank, size and local rank
 *   probe sum             prints the result of the init, the predicted time of a small all-reduce, and its sum
 *   probe stall COMMAND   rank 0 runs the shell command while the other ranks wait for it in an all-reduce
 */
#include <braid.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char** argv) {
  braidLaunch_t launch;
  if (argc < 2 || braidGetLaunch(&launch) != ncclSuccess) return 2;
  if (strcmp(argv[1], "launch") == 0) return printf("%d of %d, local %d\n", launch.rank, launch.nranks, launch.localRank) < 0;

  ncclUniqueId id;
  ncclComm_t comm = NULL;
  if (braidGetLaunchId(&id) != ncclSuccess) return 2;
  const ncclResult_t init = ncclCommInitRank(&comm, launch.nranks, id, launch.rank);
  ncclResult_t state = init;
  while (state == ncclInProgress) ncclCommGetAsyncError(comm, &state);
  if (state != ncclSuccess) return printf("init failed with %d: %s\n", state, ncclGetLastError(NULL)) < 0;

  int sum = 1;
  ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
  ncclGroupStart();
  ncclAllReduce(&sum, &sum, 1, ncclInt, ncclSum, comm, NULL);
  ncclGroupSimulateEnd(&estimate);
  if (ncclAllReduce(&sum, &sum, 1, ncclInt, ncclSum, comm, NULL) != ncclSuccess) return 2;
  if (argc > 2) {
    if (launch.rank == 0) ncclSend(&sum, 1, ncclInt, 1, comm, NULL);
    if (launch.rank == 1) ncclRecv(&sum, 1, ncclInt, 0, comm, NULL);
    if (launch.rank == 0 && system(argv[2]) != 0) return 2;
    ncclAllReduce(&sum, &sum, 1, ncclInt, ncclSum, comm, NULL); /* BRAID_TIMEOUT may end it. */
  } else {
    printf("init gave %d, predicted %.0f us, sum %d\n", init, estimate.estimatedTime, sum);
  }
  ncclCommDestroy(comm);
  return 0;
}
