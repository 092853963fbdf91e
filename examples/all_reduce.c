/* braid run -n 4 -- build/examples/all_reduce_c */
#include <braid.h>
#include <stdio.h>
#include <stdlib.h>

static void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s\n", ncclGetLastError(NULL));
  exit(1);
}

int main(void) {
  braidLaunch_t launch;
  ncclUniqueId id;
  ncclComm_t comm;
  check(braidGetLaunch(&launch));
  check(braidGetLaunchId(&id));
  check(braidCommInitRank(&comm, launch.nranks, id, launch.rank, braidDeviceCpu));

  int number = launch.rank + 1;
  check(ncclAllReduce(&number, &number, 1, ncclInt32, ncclSum, comm, NULL));
  printf("rank %d of %d: the sum is %d\n", launch.rank, launch.nranks, number);

  check(ncclCommDestroy(comm));
  return 0;
}
