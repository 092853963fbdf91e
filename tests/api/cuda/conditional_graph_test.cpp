// Calls in the body of a graph's conditional node, which may hold no event, host or memory-operation node.
#include "api/cuda/helpers.hpp"
#include "support/hosts.hpp"

namespace braid::test {

cudaError_t launchCountDown(cudaGraphConditionalHandle condition, int* roundsLeft, cudaStream_t stream);

namespace {

class ConditionalGraphsGpu : public OnGpu {};

/// Adds a WHILE node that goes round at least once, and returns its body.
cudaGraph_t addLoop(cudaGraph_t graph, cudaGraphConditionalHandle& condition) {
  EXPECT_EQ(cudaGraphConditionalHandleCreate(&condition, graph, 1, cudaGraphCondAssignDefault), cudaSuccess);
  cudaGraphNodeParams loop{};
  loop.type = cudaGraphNodeTypeConditional;
  loop.conditional.handle = condition;
  loop.conditional.type = cudaGraphCondTypeWhile;
  loop.conditional.size = 1;
  cudaGraphNode_t node = nullptr;
#if CUDART_VERSION >= 13000
  const cudaError_t result = cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &loop);
#else
  const cudaError_t result = cudaGraphAddNode(&node, graph, nullptr, 0, &loop);
#endif
  return result == cudaSuccess ? loop.conditional.phGraph_out[0] : nullptr;
}

void expectThreeRounds(Rank& rank, ncclComm_t comm) {
  const Array<int> small(rank, 8, 1);
  const Array<int> large(rank, 1 << 20, 1);
  const Array<int> roundsLeft(rank, 1, 3);
  cudaGraph_t graph = nullptr;
  ASSERT_CUDA(cudaGraphCreate(&graph, 0));
  cudaGraphConditionalHandle condition = 0;
  cudaGraph_t body = addLoop(graph, condition);
  ASSERT_NE(body, nullptr);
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

TEST_F(ConditionalGraphsGpu, ALoopRunsItsAllReducesInEachRound) {
  runJob({Device::gpu, 2}, [](Rank& rank) {
    for (const char* hosts : {"aa", "ab"})
      runWith(rank, onHost(rank, hosts), [&](ncclComm_t comm) { expectThreeRounds(rank, comm); });
  });
}

/// The events order its replays against calls on other streams.
TEST_F(ConditionalGraphsGpu, TheGraphAroundALoopKeepsItsEvents) {
  runConnected({Device::gpu, 2}, [](Rank& rank, ncclComm_t comm) {
    const Array<int> numbers(rank, 8, 1);
    cudaGraph_t graph = nullptr;
    ASSERT_CUDA(cudaGraphCreate(&graph, 0));
    cudaGraphConditionalHandle condition = 0;
    ASSERT_NE(addLoop(graph, condition), nullptr);
    ASSERT_CUDA(cudaStreamBeginCaptureToGraph(rank.stream, graph, nullptr, nullptr, 0, cudaStreamCaptureModeGlobal));
    EXPECT_OK(ncclAllReduce(numbers.data(), numbers.data(), 8, ncclInt, ncclSum, comm, rank.stream));
    ASSERT_CUDA(cudaStreamEndCapture(rank.stream, &graph));
    std::vector<cudaGraphNode_t> nodes(100);
    size_t count = nodes.size();
    ASSERT_CUDA(cudaGraphGetNodes(graph, nodes.data(), &count));
    std::vector<cudaGraphNodeType> types(count);
    for (size_t i = 0; i < count; ++i) cudaGraphNodeGetType(nodes[i], &types[i]);
    EXPECT_THAT(types, testing::Contains(cudaGraphNodeTypeEventRecord));
    ASSERT_CUDA(cudaGraphDestroy(graph));
  });
}

}  // namespace
}  // namespace braid::test
