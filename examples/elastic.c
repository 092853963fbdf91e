/* A job that loses a rank and gains another without a restart. It runs on CPUs, and starts its own ranks.
 *
 * Four ranks sum their work step by step. Rank 0 is killed; the others learn of it from their next call, shrink the
 * communicator, and repeat the step. Later a spare process joins them. A launcher would tell the survivors whom to
 * exclude and hand the spare its id: here they read the error's text, and use a pipe. */
#define _POSIX_C_SOURCE 200809L /* NOLINT(bugprone-reserved-identifier) */

#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { kRanks = 4, kStepOfLoss = 2, kStepOfGain = 4, kSteps = 6 };

static void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s\n", ncclGetLastError(NULL));
  exit(1);
}

static ncclComm_t shrinkAfterDeath(ncclComm_t comm) {
  const char* cause = ncclGetLastError(comm); /* "...: rank 0 (host a, process 77) died or exited while ..." */
  const char* named = strstr(cause, "rank ");
  if (named == NULL || strstr(cause, "died") == NULL) check(ncclRemoteError);
  int dead = (int)strtol(named + strlen("rank "), NULL, 10);
  ncclComm_t smaller = NULL;
  check(ncclCommShrink(comm, &dead, 1, &smaller, NULL, NCCL_SHRINK_ABORT));
  check(ncclCommDestroy(comm));
  return smaller;
}

static ncclComm_t growByOne(ncclComm_t comm, int rank, int toSpare) {
  ncclUniqueId id;
  if (rank == 0) {
    check(ncclCommGetUniqueId(comm, &id));
    if (write(toSpare, &id, sizeof id) != sizeof id) exit(1);
  }
  ncclComm_t larger = NULL;
  check(ncclCommGrow(comm, kRanks, rank == 0 ? &id : NULL, -1, &larger, NULL));
  check(ncclCommDestroy(comm));
  return larger;
}

static void work(ncclComm_t comm, int toSpare) {
  for (int step = 0; step < kSteps;) {
    int rank = 0;
    int ranks = 0;
    check(ncclCommUserRank(comm, &rank));
    check(ncclCommCount(comm, &ranks));
    if (step == kStepOfLoss && ranks == kRanks && rank == 0) raise(SIGKILL);
    if (step == kStepOfGain && ranks < kRanks) {
      comm = growByOne(comm, rank, toSpare);
      continue;
    }

    /* A fault can find ranks in different steps, and a new rank knows none, so they go on from the furthest. */
    int share = 1;
    int sum = 0;
    int agreed = 0;
    ncclResult_t result = ncclAllReduce(&step, &agreed, 1, ncclInt, ncclMax, comm, NULL);
    if (result == ncclSuccess) result = ncclAllReduce(&share, &sum, 1, ncclInt, ncclSum, comm, NULL);
    if (result == ncclRemoteError) {
      if (rank == ranks - 1) printf("%s\n", ncclGetLastError(comm));
      comm = shrinkAfterDeath(comm);
      continue;
    }
    check(result);
    if (sum != ranks) exit(1);
    if (rank == ranks - 1) printf("step %d: %d ranks\n", agreed, sum);
    step = agreed + 1;
  }
  check(ncclCommDestroy(comm));
}

int main(void) {
  setenv("BRAID_DEVICE", "cpu", 1);
  setvbuf(stdout, NULL, _IOLBF, 0);
  int toRanks[2];
  int toSpare[2];
  if (pipe(toRanks) != 0 || pipe(toSpare) != 0) return 1;

  ncclUniqueId id;
  for (int rank = 0; rank <= kRanks; ++rank) {
    const pid_t child = fork();
    if (child < 0) return 1;
    if (child > 0) continue;
    const int isSpare = rank == kRanks;
    close(toRanks[1]);
    if (isSpare) close(toSpare[1]);
    if (read(isSpare ? toSpare[0] : toRanks[0], &id, sizeof id) != sizeof id) return 1;
    ncclComm_t comm = NULL;
    check(isSpare ? ncclCommGrow(NULL, kRanks, &id, kRanks - 1, &comm, NULL)
                  : ncclCommInitRank(&comm, kRanks, id, rank));
    work(comm, toSpare[1]);
    return 0;
  }

  close(toSpare[1]);
  check(ncclGetUniqueId(&id));
  for (int rank = 0; rank < kRanks; ++rank) {
    if (write(toRanks[1], &id, sizeof id) != sizeof id) return 1;
  }
  int finished = 0;
  for (int status = 0; wait(&status) > 0;) finished += status == 0;
  return finished == kRanks ? 0 : 1;
}
