// The objects behind CUDA's handles. Each belongs to the context that was current when it was made.
#pragma once

#include <map>

#include "simulated/driver/queues.hpp"

namespace braid::simulated {

struct Object {
  const Context* context = &currentContext();
  unsigned long long contextId = context->id;
  bool isDestroyed = false;
};

}  // namespace braid::simulated

// CUDA's headers leave these types incomplete.
// NOLINTBEGIN(readability-identifier-naming)

/// A place in a graph that is being captured: what comes next follows these nodes.
struct CapturePoint {
  CUgraph graph = nullptr;
  std::vector<CUgraphNode> nodes;
};

struct CUstream_st : braid::simulated::Object {
  unsigned long long serial = 0;
  braid::simulated::Queue queue;
  CapturePoint capture;
};

struct CUevent_st : braid::simulated::Object {
  /// Whether the stream has reached the latest record.
  std::shared_ptr<bool> isReached = std::make_shared<bool>(true);
  CapturePoint capture;  ///< If the latest record was captured.
};
// NOLINTEND(readability-identifier-naming)

namespace braid::simulated {

/// Objects stay here when destroyed, so that a stale handle never names a new one.
template <class T>
using Objects = std::map<const T*, std::unique_ptr<T>>;

template <class T>
T* make() {
  auto object = std::make_unique<T>();
  const T* handle = object.get();
  return lasting<Objects<T>>().emplace(handle, std::move(object)).first->second.get();
}

template <class T>
T& live(T* handle) {
  require(lasting<Objects<T>>().contains(handle) && !handle->isDestroyed, "the handle is not valid",
          CUDA_ERROR_INVALID_HANDLE);
  require(handle->context->id == handle->contextId, "the handle's context has ended", CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return *handle;
}

template <class T>
T& owned(T* handle) {
  const Context& current = currentContext();
  require(live(handle).context == &current, "the handle is of another context", CUDA_ERROR_INVALID_HANDLE);
  return *handle;
}

// streams.cpp

/// Refuses unless the stream is the default one or belongs to the current context.
CUstream_st& streamAt(cudaStream_t stream);
Work recordOf(cudaEvent_t event);
Work callOnHost(cudaHostFn_t function, void* argument);

// graphs.cpp

/// Adds a node for what a stream that is being captured was given.
void capture(CapturePoint& point, CUgraphNodeType type, MakeWork make);
void addDependencies(CapturePoint& point, std::span<const CUgraphNode> nodes);

}  // namespace braid::simulated
