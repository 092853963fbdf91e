// Contexts, and each thread's stack of them.
#include <algorithm>
#include <utility>

#include "simulated/driver/queues.hpp"

namespace braid::simulated {
namespace {

using Contexts = std::list<Context>;

/// It is never destroyed, since an exit handler may still call CUDA.
std::vector<Context*>& contextStack() {
  thread_local auto* stack = new std::vector<Context*>;
  return *stack;
}

/// The context that this thread last found alive, unless it has ended that context itself.
thread_local const Context* seenAlive = nullptr;
thread_local cudaStreamCaptureMode captureMode = cudaStreamCaptureModeGlobal;

CUcontext handleOf(Context* context) { return reinterpret_cast<CUcontext>(context); }

Context& contextAt(CUcontext handle) {
  auto& all = lasting<Contexts>();
  const auto found = std::ranges::find(all, handle, [](Context& each) { return handleOf(&each); });
  require(found != all.end(), "that is no context", CUDA_ERROR_INVALID_CONTEXT);
  return *found;
}

Context& start(Context& context) {
  claim(gpuOf(context.ordinal));
  std::vector<int>& made = lasting<Record>().contexts;
  made.push_back(context.ordinal);
  context.id = made.size();
  return context;
}

/// A primary context keeps its handle through a reset, and gets a new id.
Context& primaryContext(int ordinal) {
  auto& all = lasting<Contexts>();
  auto found =
      std::ranges::find_if(all, [&](const Context& each) { return each.isPrimary && each.ordinal == ordinal; });
  if (found == all.end()) found = all.insert(found, {ordinal, multiprocessorsOf(gpuOf(ordinal)), true, 0});
  return found->id != 0 ? *found : start(*found);
}

void setCurrent(Context& context) {
  if (!contextStack().empty()) contextStack().pop_back();
  contextStack().push_back(&context);
}

}  // namespace

Context& currentContext() {
  require(!contextStack().empty(), "no context is current", CUDA_ERROR_INVALID_CONTEXT);
  // No check can keep another thread from resetting the GPU just after it, so that is no misuse.
  if (contextStack().back() == seenAlive && seenAlive->id == 0) throw Refusal{CUDA_ERROR_CONTEXT_IS_DESTROYED};
  require(contextStack().back()->id != 0, "the current context has ended", CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return *contextStack().back();
}

void setDevice(int ordinal) {
  const auto lock = lockDriver();
  setCurrent(primaryContext(ordinal));
}

void useSomeContext() {
  if (contextStack().empty() || contextStack().back()->id == 0)
    setDevice(contextStack().empty() ? 0 : contextStack().back()->ordinal);
}

void enterGreenContext(int ordinal, int multiprocessors) {
  const auto lock = lockDriver();
  setCurrent(start(lasting<Contexts>().emplace_back(Context{ordinal, multiprocessors, false, 0})));
}

void resetDevice(int ordinal) {
  const auto lock = lockDriver();
  Context& context = primaryContext(ordinal);
  context.id = 0;
  awaitContext(context);
  freeMemoryOf(context);
  seenAlive = nullptr;
}

void addContextFunctions(gpu::Driver& table) {
  SIMULATE(cudaGetDevice, [](int* ordinal) { *ordinal = contextStack().empty() ? 0 : contextStack().back()->ordinal; });
  SIMULATE(cuDevicePrimaryCtxRetain, [](CUcontext* made, int ordinal) { *made = handleOf(&primaryContext(ordinal)); });
  SIMULATE(cuCtxGetCurrent,
           [](CUcontext* current) { *current = contextStack().empty() ? nullptr : handleOf(contextStack().back()); });
  SIMULATE(cuCtxGetDevice, [](int* ordinal) { *ordinal = currentContext().ordinal; });
  // This is how a caller asks whether a context is alive, so that failure is no misuse.
  SIMULATE(cuCtxGetId, [](CUcontext handle, unsigned long long* id) {
    require(handle != nullptr || !contextStack().empty(), "no context is current", CUDA_ERROR_INVALID_CONTEXT);
    const Context& context = handle == nullptr ? *contextStack().back() : contextAt(handle);
    if (context.id == 0) throw Refusal{CUDA_ERROR_CONTEXT_IS_DESTROYED};
    *id = context.id;
    seenAlive = &context;
  });
  SIMULATE(cuCtxPushCurrent, [](CUcontext handle) { contextStack().push_back(&contextAt(handle)); });
  SIMULATE(cuCtxPopCurrent, [](CUcontext* popped) {
    require(!contextStack().empty(), "no context is current", CUDA_ERROR_INVALID_CONTEXT);
    *popped = handleOf(contextStack().back());
    contextStack().pop_back();
  });
  SIMULATE(cuCtxGetDevResource, [](CUcontext handle, CUdevResource* resource, CUdevResourceType type) {
    require(type == CU_DEV_RESOURCE_TYPE_SM, "that resource is not simulated");
    resource->type = type;
    resource->sm.smCount = contextAt(handle).multiprocessors;
  });
  SIMULATE(cudaThreadExchangeStreamCaptureMode, [](cudaStreamCaptureMode* mode) {
    currentContext();
    std::swap(*mode, captureMode);
  });
}

}  // namespace braid::simulated
