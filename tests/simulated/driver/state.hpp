// What the parts of the simulated driver share. One lock guards all of it, and each call of the table holds that lock.
#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <mutex>

#include "base/descriptor.hpp"
#include "simulated/real_gpu/multicast_table.hpp"
#include "simulated/simulated.hpp"

namespace braid::simulated {

/// Ends a call with an error. The runtime API gives the errors that are used here the same numbers as the driver API.
struct Refusal {
  int code;
  const char* brokenRule = nullptr;  ///< Null if the caller is not at fault.
};

inline void require(bool holds, const char* rule, CUresult code = CUDA_ERROR_INVALID_VALUE) {
  if (!holds) throw Refusal{code, rule};
}

// machine.cpp. A `gpu` is an index in the topology file, and an `ordinal` is an index among the visible GPUs.

/// Otherwise they are only recorded.
bool runsKernels();
/// How long all of a process's work may wait before that counts as a deadlock.
std::chrono::duration<double> patience();
bool hasFault(std::string_view name);
int gpuOf(int ordinal);
bool isVisible(int gpu);
int multiprocessorsOf(int gpu);
bool hasPeerAccess(int from, int to);
bool hasFabric(int gpu);
/// Only where kernels run, since NVLS must pass a trial.
bool hasMulticast(int gpu);
/// Refuses if the GPU is in exclusive mode and another process has it.
void claim(int gpu);
void addDeviceFunctions(gpu::Driver& table);

// contexts.cpp

struct Context {
  int ordinal;
  int multiprocessors;
  bool isPrimary;
  unsigned long long id;  ///< 0 once it has ended.
};

/// Where a thread has no context, CUDA's runtime would make one on GPU 0. Here that is a misuse.
Context& currentContext();
/// Gives the thread a live context if it has none, as the runtime does for a program's own calls.
void useSomeContext();
void addContextFunctions(gpu::Driver& table);

// memory.cpp

/// Refuses unless the current context's GPU can reach these bytes, in GPU memory or in pinned host memory.
void requireReachable(const void* address, size_t bytes);
/// The block or mapping around an address. It is empty unless kernels on that GPU can reach it.
std::span<const std::byte> allocationAt(int ordinal, const void* address);
/// A function that reads a word which the current context's GPU can reach.
std::function<uint32_t()> readerOf(const uint32_t* word);
/// As cudaFreeAsync.
void freeInOrder(void* block, cudaStream_t stream);
void freeMemoryOf(const Context& context);
void addMemoryFunctions(gpu::Driver& table);

// fabric.cpp

struct FromFabric {
  Descriptor file;
  bool isRemote;  ///< Whether another host exported it.
};

void requireImexChannel();
CUmemFabricHandle exportToFabric(const Descriptor& file);
FromFabric importFromFabric(const CUmemFabricHandle& handle);

// multicast.cpp

/// How many handles, mappings and bindings of multicast objects exist.
size_t multicastObjects();
/// The multicast mappings that have become usable since the last call.
std::vector<MulticastRange> takeNewMulticastRanges();
/// Must follow addMemoryFunctions().
void addMulticastFunctions(gpu::Driver& table);

// streams.cpp

/// Refuses unless the stream is the default one or belongs to the current context.
void requireStream(cudaStream_t stream);
void addStreamFunctions(gpu::Driver& table);

// kernels.cpp

/// The address by which CUDA knows the library's kernel of that name.
const void* symbolOf(std::string_view name);
void addKernelFunctions(gpu::Driver& table);

// graphs.cpp

void beginCapture(cudaStream_t stream);
CUgraph endCapture(cudaStream_t origin);
CUgraphExec instantiate(CUgraph graph);
void launchGraph(CUgraphExec graph, cudaStream_t stream);
void destroy(CUgraph graph);
void destroy(CUgraphExec graph);
void addGraphFunctions(gpu::Driver& table);

// table.cpp

/// An object that is never destroyed, since the library's threads may call CUDA while the process exits.
template <class T>
T& lasting() {
  static T& instance = *new T;
  return instance;
}

inline std::scoped_lock<std::recursive_mutex> lockDriver() { return std::scoped_lock(lasting<std::recursive_mutex>()); }

/// Runs a call's body under the lock, and returns its error code.
int runCall(const char* name, const std::function<void()>& body);

template <class Result, class... Arguments, class Body>
void bind(Result (*&entry)(Arguments...), const char* name, Body /*body*/) {
  static const char* const kName = name;
  entry = [](Arguments... arguments) { return static_cast<Result>(runCall(kName, [&] { Body{}(arguments...); })); };
}

/// Puts a lambda without captures into `table`. It succeeds by returning, and fails by throwing a Refusal.
#define SIMULATE(name, ...) simulated::bind(table.name, #name, __VA_ARGS__)

}  // namespace braid::simulated
