/* Calls every function of nccl.h and braid.h on three CPU ranks, and checks the results. Start it with braid run -n 3. */
#include <braid.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) ((condition) ? (void)0 : failAt(__LINE__, #condition))
#define OK(call) EXPECT((call) == ncclSuccess)

enum { kRanks = 3, kCount = 1000 };
static int rank;

static void failAt(int line, const char* condition) {
  fprintf(stderr, "rank %d, line %d: %s is false; last error: %s\n", rank, line, condition, ncclGetLastError(NULL));
  exit(1);
}

static int sumOfOnes(ncclComm_t comm) {
  int value = 1;
  OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL));
  return value;
}

static void collectives(ncclComm_t comm) {
  static int in[kRanks * kCount], out[kRanks * kCount];
  for (int i = 0; i < kRanks * kCount; ++i) in[i] = 10000 * rank + i;
#define EXPECT_OUT(count, value) for (int i = 0; i < (count); ++i) EXPECT(out[i] == (value))
  OK(ncclAllReduce(in, out, kCount, ncclInt32, ncclSum, comm, NULL));
  EXPECT_OUT(kCount, 30000 + 3 * i);
  OK(ncclBroadcast(in, out, kCount, ncclInt32, 1, comm, NULL));
  EXPECT_OUT(kCount, 10000 + i);
  memcpy(out, in, sizeof in);
  OK(ncclBcast(out, kCount, ncclInt32, 2, comm, NULL));
  EXPECT_OUT(kCount, 20000 + i);
  OK(ncclReduce(in, out, kCount, ncclInt32, ncclMin, 2, comm, NULL));
  EXPECT_OUT(rank == 2 ? kCount : 0, i);
  OK(ncclAllGather(in, out, kCount, ncclInt32, comm, NULL));
  EXPECT_OUT(kRanks * kCount, 10000 * (i / kCount) + i % kCount);
  OK(ncclReduceScatter(in, out, kCount, ncclInt32, ncclMax, comm, NULL));
  EXPECT_OUT(kCount, 20000 + rank * kCount + i);
  OK(ncclAlltoAll(in, out, kCount, ncclInt32, comm, NULL));
  EXPECT_OUT(kRanks * kCount, 10000 * (i / kCount) + rank * kCount + i % kCount);
  OK(ncclGather(in, out, kCount, ncclInt32, 1, comm, NULL));
  EXPECT_OUT(rank == 1 ? kRanks * kCount : 0, 10000 * (i / kCount) + i % kCount);
  OK(ncclScatter(in, out, kCount, ncclInt32, 1, comm, NULL));
  EXPECT_OUT(kCount, 10000 + rank * kCount + i);
  OK(ncclGroupStart());
  OK(ncclSend(in, kCount, ncclInt32, (rank + 1) % kRanks, comm, NULL));
  OK(ncclRecv(out, kCount, ncclInt32, (rank + 2) % kRanks, comm, NULL));
  OK(ncclGroupEnd());
  EXPECT_OUT(kCount, 10000 * ((rank + 2) % kRanks) + i);
}

static void typesAndOperators(ncclComm_t comm) {
  /* The bits of 1 and of 3 in each type, on a little-endian machine. */
  const struct { ncclDataType_t type; uint64_t one, three; } types[] = {
      {ncclInt8, 1, 3}, {ncclUint8, 1, 3}, {ncclInt32, 1, 3}, {ncclUint32, 1, 3}, {ncclInt64, 1, 3}, {ncclUint64, 1, 3},
      {ncclFloat16, 0x3c00, 0x4200}, {ncclBfloat16, 0x3f80, 0x4040}, {ncclFloat32, 0x3f800000, 0x40400000},
      {ncclFloat64, 0x3ff0000000000000, 0x4008000000000000}, {ncclFloat8e4m3, 0x38, 0x44}, {ncclFloat8e5m2, 0x3c, 0x42}};
  for (size_t i = 0; i < sizeof types / sizeof types[0]; ++i) {
    uint64_t sum = 0;
    OK(ncclAllReduce(&types[i].one, &sum, 1, types[i].type, ncclSum, comm, NULL));
    EXPECT(sum == types[i].three);
  }
  double in = 3 * (rank + 1), out = 0, scalar = rank;
  OK(ncclAllReduce(&in, &out, 1, ncclDouble, ncclProd, comm, NULL));
  EXPECT(out == 162);
  OK(ncclAllReduce(&in, &out, 1, ncclDouble, ncclAvg, comm, NULL));
  EXPECT(fabs(out - 6) < 1e-9);
  for (int onHost = 0; onHost < 2; ++onHost) {
    ncclRedOp_t scaled;
    OK(ncclRedOpCreatePreMulSum(&scaled, &scalar, ncclDouble, onHost ? ncclScalarHostImmediate : ncclScalarDevice, comm));
    OK(ncclAllReduce(&in, &out, 1, ncclDouble, scaled, comm, NULL));
    EXPECT(out == 24);
    OK(ncclRedOpDestroy(scaled, comm));
  }
  EXPECT(ncclBroadcast(&in, &out, 1, ncclDouble, kRanks, comm, NULL) == ncclInvalidArgument);
  EXPECT(*ncclGetLastError(comm) != 0 && *ncclGetErrorString(ncclInvalidArgument) != 0);
}

static void memory(ncclComm_t comm) {
  void *buffer = NULL, *handle = NULL;
  ncclWindow_t window = NULL;
  OK(ncclMemAlloc(&buffer, NCCL_WIN_REQUIRED_ALIGNMENT));
  OK(ncclCommRegister(comm, buffer, NCCL_WIN_REQUIRED_ALIGNMENT, &handle));
  OK(ncclCommWindowRegister(comm, buffer, NCCL_WIN_REQUIRED_ALIGNMENT, &window, NCCL_WIN_COLL_SYMMETRIC));
  *(int*)buffer = rank;
  OK(ncclAllReduce(buffer, buffer, 1, ncclInt, ncclSum, comm, NULL));
  EXPECT(*(int*)buffer == 3);
  OK(ncclCommWindowDeregister(comm, window));
  OK(ncclCommDeregister(comm, handle));
  OK(ncclMemFree(buffer));
}

static void asynchronous(ncclComm_t comm) {
  int first = rank, second = rank, peer = -1;
  braidRequest_t one = NULL, other = NULL;
  OK(braidAllReduceAsync(&first, &first, 1, ncclInt, ncclSum, comm, &one));
  OK(ncclGroupStart());
  OK(ncclBcast(&second, 1, ncclInt, 2, comm, NULL));
  OK(braidGroupEndAsync(&other));
  OK(braidRequestWait(other, INFINITY));
  OK(braidRequestTest(one));
  EXPECT(first == 3 && second == 2);
  braidRequestFree(one);
  braidRequestFree(other);

  ncclComm_t tagged = NULL;
  OK(ncclCommSplit(comm, 0, 0, &tagged, NULL));
  OK(braidRecvTagged(&first, sizeof first, BRAID_ANY_PEER, 7, tagged, &one));
  OK(braidSendTagged(&rank, sizeof rank, (rank + 1) % kRanks, 7, tagged, NULL));
  OK(braidRequestWait(one, 60));
  OK(braidRequestPeer(one, &peer));
  EXPECT(peer == (rank + 2) % kRanks && first == peer);
  braidRequestFree(one);
  sumOfOnes(comm);
  OK(ncclCommDestroy(tagged));
}

static void otherInits(void) {
  ncclUniqueId id;
  ncclComm_t comm = NULL, pair[2];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclResult_t state = ncclInProgress;
  OK(braidGetLaunchId(&id));
  OK(ncclCommInitRankScalable(&comm, kRanks, rank, 1, &id, &config));
  EXPECT(sumOfOnes(comm) == kRanks);
  OK(ncclCommDestroy(comm));

  config.blocking = 0;
  config.minCTAs = config.maxCTAs = 1;
  OK(braidGetLaunchId(&id));
  EXPECT(ncclCommInitRankConfig(&comm, kRanks, id, rank, &config) == ncclInProgress);
  while (state == ncclInProgress) OK(ncclCommGetAsyncError(comm, &state));
  EXPECT(state == ncclSuccess && sumOfOnes(comm) == kRanks);
  OK(ncclCommDestroy(comm));

  OK(ncclGetUniqueId(&id));
  OK(braidCommInitRank(&comm, 1, id, 0, braidDeviceCpu));
  OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
  OK(ncclCommAbort(comm));

  int values[2] = {1, 2};
  OK(ncclCommInitAll(pair, 2, NULL));
  OK(ncclGroupStart());
  for (int i = 0; i < 2; ++i) OK(ncclAllReduce(&values[i], &values[i], 1, ncclInt, ncclSum, pair[i], NULL));
  OK(ncclGroupEnd());
  EXPECT(values[0] == 3 && values[1] == 3);
  for (int i = 0; i < 2; ++i) OK(ncclCommDestroy(pair[i]));
}

/* Rank 2 leaves, and comes back as a new rank. */
static void shrinkAndGrow(ncclComm_t comm) {
  ncclComm_t smaller = NULL, larger = NULL;
  ncclUniqueId id;
  int excluded = 2;
  if (rank != excluded) {
    OK(ncclCommShrink(comm, &excluded, 1, &smaller, NULL, NCCL_SHRINK_DEFAULT));
    EXPECT(sumOfOnes(smaller) == 2);
  }
  if (rank == 0) OK(ncclCommGetUniqueId(smaller, &id));
  OK(ncclBcast(&id, NCCL_UNIQUE_ID_BYTES, ncclChar, 0, comm, NULL));
  OK(ncclCommGrow(smaller, kRanks, rank == 1 ? NULL : &id, rank == excluded ? rank : -1, &larger, NULL));
  EXPECT(sumOfOnes(larger) == kRanks);
  OK(ncclCommDestroy(larger));
  if (smaller != NULL) OK(ncclCommDestroy(smaller));
}

int main(void) {
  braidLaunch_t launch;
  ncclUniqueId id;
  ncclComm_t comm = NULL, half = NULL;
  ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
  int value = 0;
  OK(braidGetLaunch(&launch));
  rank = launch.rank;
  EXPECT(launch.nranks == kRanks && launch.localRank == rank && *braidGetVersionString() != 0);
  EXPECT(ncclGetVersion(&value) == ncclSuccess && value >= NCCL_VERSION_CODE);
  ncclResetDebugInit();
  OK(braidGetLaunchId(&id));
  OK(ncclCommInitRank(&comm, kRanks, id, rank));
  OK(braidCommSetTimeout(comm, 60));
  EXPECT(ncclCommCount(comm, &value) == ncclSuccess && value == kRanks);
  EXPECT(ncclCommUserRank(comm, &value) == ncclSuccess && value == rank);
  EXPECT(ncclCommCuDevice(comm, &value) == ncclSuccess && value == -1);
  OK(ncclCommSplit(comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : 0, -rank, &half, NULL));
  EXPECT(rank == 1 ? half == NCCL_COMM_NULL : ncclCommUserRank(half, &value) == ncclSuccess && value == (rank == 0));
  if (half != NULL) OK(ncclCommDestroy(half));
  OK(ncclGroupStart());
  OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL));
  OK(ncclGroupSimulateEnd(&estimate));
  EXPECT(estimate.estimatedTime > 0);

  collectives(comm);
  typesAndOperators(comm);
  memory(comm);
  asynchronous(comm);
  otherInits();
  shrinkAndGrow(comm);
  OK(ncclCommFinalize(comm));
  OK(ncclCommDestroy(comm));
  printf("rank %d passed\n", rank);
  return 0;
}
