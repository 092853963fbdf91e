// A simulated CUDA driver. It stands behind gpu::driver() in libnccl_simulated.so, which is otherwise the library
// itself.
//
//   SIMULATED_CUDA_MACHINE  The topology file whose GPUs it presents. Without one there is no driver.
//   SIMULATED_CUDA_KERNELS  With "run", the kernels' own source runs on the CPU (gpu/builtins.hpp). With "gpu", one
//                           real GPU holds the memory and runs the kernels. Otherwise kernels are only recorded, and
//                           every stream is always idle.
//   SIMULATED_CUDA_REAL_GPU That GPU, as CUDA_VISIBLE_DEVICES would name it. The default is the first.
//   SIMULATED_CUDA_SHARES   How many simulated GPUs divide its multiprocessors.
//   SIMULATED_CUDA_MULTIPROCESSORS  How many each GPU has, in place of its real number.
//   SIMULATED_CUDA_PATIENCE The seconds (200) within which some of a process's work must end. Later it is in a
//                           deadlock, and a call that waits for it is refused with a list of the kernels.
//   CUDA_VISIBLE_DEVICES    The GPUs that this process sees, as indices in that file, with commas between them.
//   NCCL_HOSTID             Gives each host's GPUs their own UUIDs.
//   FAKE_NVML_CLIQUE        Fabric handles pass between the processes that have the same value.
//   SIMULATED_CUDA_FAULTS   Any of these, with spaces between them:
//
//     old-driver        The driver is older than the runtime.
//     lacks-function    The driver lacks one of the table's functions.
//     no-fabric-manager CUDA cannot start, as on a machine whose NVSwitches have not been set up.
//     no-vmm            There is no virtual memory management.
//     no-p2p            Only NVLink gives peer access, as on GeForce cards.
//     hidden-peers      Memory of a GPU that the process does not see cannot be imported, as under a device cgroup.
//     refuses-imports   No other GPU's memory can be imported.
//     drops-writes      Writes to another GPU's memory are lost, as behind some IOMMUs.
//     mig               The GPUs are MIG instances, which have no peer access.
//     exclusive         Only one process can have a context on each GPU.
//     no-imex-channel   Memory with a fabric handle can be neither made nor imported.
//     no-imex-daemon    Another host's fabric handles cannot be imported.
//     drops-fabric-writes  Writes to another host's GPUs are lost.
//     no-multicast      The GPUs have no multicast. Nor have they where kernels are only recorded.
//     no-multicast-objects, refuses-multicast-gpu, refuses-multicast-memory
//                       A multicast object cannot be made, joined, or bound to.
//     switch-skips-a-gpu  Multicast loads and stores leave out one GPU.
//     short-queues      A launch blocks while 100 others are on its stream, as CUDA's does at some greater number.
//     mps               CUDA says that MPS is on. Each process still has all the multiprocessors to itself.
//
// A process reads them at its first CUDA call.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "driver/table.hpp"

namespace braid::simulated {

struct Launch {
  int ordinal;
  std::string kernel;  ///< As in kernel_table.hpp.
  unsigned blocks;
  std::vector<std::byte> arguments;
};

/// What this process has done so far.
struct Record {
  std::vector<int> contexts;  ///< The ordinal of each context that was made.
  std::vector<Launch> launches;
  /// The calls that break CUDA's rules. Each also returned an error, but destructors ignore those.
  std::vector<std::string> misuses;
  std::vector<cudaEvent_t> launchEvents;  ///< The launch completion events. Each is recorded just before its kernel.
  /// For each registration of host memory: its size, and how many cores the calling thread might run on.
  std::vector<std::pair<size_t, int>> pinnings;
};

Record record();
/// For a test that has misused CUDA on purpose.
std::vector<std::string> takeMisuses();

/// How many mappings, reserved ranges and handles of virtual memory management exist.
size_t vmmObjects();
/// The same without the reserved ranges, which hold no memory.
size_t vmmObjectsWithMemory();
/// Makes cuMemCreate fail from now on, or work again.
void setMemoryFull(bool isFull);
size_t nodeCount(cudaGraph_t graph);
/// Whether kernels on that GPU could read and write the address.
bool canAccess(int ordinal, const void* address);
/// What a switch would make of the 32-bit integers that all GPUs have at a multicast address.
int32_t sumOfCopies(const void* multicast);
bool isRdmaCapable(const void* address);
bool hasFabricHandles(const void* address);

// What a program does through functions that the table does not have.

/// As cudaSetDevice.
void setDevice(int ordinal);
/// Makes a green context with so many multiprocessors, and makes it current.
void enterGreenContext(int ordinal, int multiprocessors);
/// Makes the graph that the stream has begun to capture a conditional node's body, which runs once in each launch.
void captureAsBody(cudaStream_t stream);
/// As cudaDeviceReset.
void resetDevice(int ordinal);
/// Launches a test's own kernel, which a file kernels/*.cu defines with SIMULATED_KERNEL. Returns CUDA's error code.
int launch(const std::string& kernel, dim3 blocks, dim3 threads, std::span<const std::byte> arguments,
           cudaStream_t stream);

}  // namespace braid::simulated
