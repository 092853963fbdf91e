// Calls in the body of a graph's conditional node, which may hold no event, host or memory-operation node.
#include "api/cuda/helpers.hpp"
#include "support/hosts.hpp"

namespace braid::test {

cudaError_t launchCountDown(cudaGraphConditionalHandle condition, int* roundsLeft, cudaStream_t stream);

namespace {

class ConditionalGraphsGpu : public OnGpu {};

/// Returns the node's body.
cudaGraph_t addConditional(cudaGraph_t graph, cudaGraphConditionalHandle condition, cudaGraphConditionalNodeType type) {
  cudaGraphNodeParams wanted{};
  wanted.type = cudaGraphNodeTypeConditional;
  wanted.conditional.handle = condition;
  wanted.conditional.type = type;
  wanted.conditional.size = 1;
  cudaGraphNode_t node = nullptr;
#if CUDART_VERSION >= 13000
  const cudaError_t result = cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &wanted);
#else
  const cudaError_t result = cudaGraphAddNode(&node, graph, nullptr, 0, &wanted);
#endif
  return result == cudaSuccess ? wanted.conditional.phGraph_out[0] : nullptr;
}

/// Adds a WHILE node that goes round at least once, and returns its body.
cudaGraph_t addLoop(cudaGraph_t graph, cudaGraphConditionalHandle& condition) {
  EXPECT_EQ(cudaGraphConditionalHandleCreate(&condition, graph, 1, cudaGraphCondAssignDefault), cudaSuccess);
  return addConditional(graph, condition, cudaGraphCondTypeWhile);
}

/// Adds an IF node that is never taken.
void addBranch(cudaGraph_t graph) {
  cudaGraphConditionalHandle condition = 0;
  ASSERT_CUDA(cudaGraphConditionalHandleCreate(&condition, graph, 0, cudaGraphCondAssignDefault));
  ASSERT_NE(addConditional(graph, condition, cudaGraphCondTypeIf), nullptr);
}

void addChildGraph(cudaGraph_t graph) {
  cudaGraph_t child = nullptr;
  cudaGraphNode_t node = nullptr;
  ASSERT_CUDA(cudaGraphCreate(&child, 0));
  ASSERT_CUDA(cudaGraphAddEmptyNode(&node, child, nullptr, 0));
  ASSERT_CUDA(cudaGraphAddChildGraphNode(&node, graph, nullptr, 0, child));
  ASSERT_CUDA(cudaGraphDestroy(child));
}

/// `prepare`, unless null, gets the loop's body before the calls are captured into it.
void expectThreeRounds(Rank& rank, ncclComm_t comm, void (*prepare)(cudaGraph_t) = nullptr) {
  const Array<int> small(rank, 8, 1);
  const Array<int> large(rank, 1 << 20, 1);
  const Array<int> roundsLeft(rank, 1, 3);
  cudaGraph_t graph = nullptr;
  ASSERT_CUDA(cudaGraphCreate(&graph, 0));
  cudaGraphConditionalHandle condition = 0;
  cudaGraph_t body = addLoop(graph, condition);
  ASSERT_NE(body, nullptr);
  if (prepare != nullptr) prepare(body);
  ASSERT_CUDA(cudaStreamBeginCaptureToGraph(rank.stream, body, nullptr, nullptr, 0, cudaStreamCaptureModeGlobal));
  EXPECT_OK(ncclAllReduce(small.data(), small.data(), 8, ncclInt, ncclSum, comm, rank.stream));
  EXPECT_OK(ncclAllReduce(large.data(), large.data(), 1 << 20, ncclInt, ncclSum, comm, rank.stream));
  ASSERT_CUDA(launchCountDown(condition, roundsLeft.at(0), rank.stream));
  ASSERT_CUDA(cudaStreamEndCapture(rank.stream, &body));

  cudaGraphExec_t replay = nullptr;
  ASSERT_CUDA(cudaGraphInstantiate(&replay, graph));
  ASSERT_CUDA(cudaGraphLaunch(replay, rank.stream));
  EXPECT_THAT(small.values(), testing::Each(8));
  EXPECT_THAT(large.values(), testing::Each(8));
  expectWorking(rank, comm);
  ASSERT_CUDA(cudaGraphExecDestroy(replay));
  ASSERT_CUDA(cudaGraphDestroy(graph));
}

/// The events order the graph's replays against calls on other streams.
void expectCaptureHasEvents(Rank& rank, ncclComm_t comm, cudaGraph_t graph) {
  const Array<int> numbers(rank, 8, 1);
  ASSERT_CUDA(cudaStreamBeginCaptureToGraph(rank.stream, graph, nullptr, nullptr, 0, cudaStreamCaptureModeGlobal));
  EXPECT_OK(ncclAllReduce(numbers.data(), numbers.data(), 8, ncclInt, ncclSum, comm, rank.stream));
  ASSERT_CUDA(cudaStreamEndCapture(rank.stream, &graph));
  std::vector<cudaGraphNode_t> nodes(100);
  size_t count = nodes.size();
  ASSERT_CUDA(cudaGraphGetNodes(graph, nodes.data(), &count));
  std::vector<cudaGraphNodeType> types(count);
  for (size_t i = 0; i < count; ++i) cudaGraphNodeGetType(nodes[i], &types[i]);
  EXPECT_THAT(types, testing::Contains(cudaGraphNodeTypeEventRecord));
}

TEST_F(ConditionalGraphsGpu, ALoopRunsItsAllReducesInEachRound) {
  runJob({Device::gpu, 2}, [](Rank& rank) {
    for (const char* hosts : {"aa", "ab"})
      runWith(rank, onHost(rank, hosts), [&](ncclComm_t comm) { expectThreeRounds(rank, comm); });
  });
}

TEST_F(ConditionalGraphsGpu, ABodyMayHoldAChildGraphBeforeItsFirstCall) {
  runConnected({Device::gpu, 2}, [](Rank& rank, ncclComm_t comm) { expectThreeRounds(rank, comm, addChildGraph); });
}

TEST_F(ConditionalGraphsGpu, AGraphWithABranchAndAnInstanceKeepsItsEvents) {
  runConnected({Device::gpu, 2}, [](Rank& rank, ncclComm_t comm) {
    cudaGraph_t graph = nullptr;
    ASSERT_CUDA(cudaGraphCreate(&graph, 0));
    addBranch(graph);
    cudaGraphExec_t instance = nullptr;
    ASSERT_CUDA(cudaGraphInstantiate(&instance, graph));
    expectCaptureHasEvents(rank, comm, graph);
    ASSERT_CUDA(cudaGraphExecDestroy(instance));
    ASSERT_CUDA(cudaGraphDestroy(graph));
  });
}

TEST_F(ConditionalGraphsGpu, TheGraphAroundALoopKeepsItsEvents) {
  runConnected({Device::gpu, 2}, [](Rank& rank, ncclComm_t comm) {
    for (const bool hasLoop : {false, true}) {
      cudaGraph_t graph = nullptr;
      ASSERT_CUDA(cudaGraphCreate(&graph, 0));
      cudaGraphConditionalHandle condition = 0;
      ASSERT_TRUE(hasLoop ? addLoop(graph, condition) != nullptr
                          : cudaGraphConditionalHandleCreate(&condition, graph) == cudaSuccess);
      SCOPED_TRACE(hasLoop ? "after a loop" : "before a loop");
      expectCaptureHasEvents(rank, comm, graph);
      ASSERT_CUDA(cudaGraphDestroy(graph));
    }
  });
}

}  // namespace
}  // namespace braid::test
