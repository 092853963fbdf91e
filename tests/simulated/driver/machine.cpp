// The GPUs of the topology file, and what CUDA says about them.
#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <sstream>

#include "base/descriptor.hpp"
#include "simulated/driver/backend.hpp"
#include "simulated/driver/state.hpp"
#include "topology/discovery/discovery.hpp"

namespace braid::simulated {
namespace {

using topology::EdgeKind;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

struct SimulatedMachine {
  SimulatedMachine() {
    if (path.empty()) return;
    Settings settings;
    settings.topology.file = path;
    graph = topology::readTopologyFile(settings).graph();
    std::istringstream listed(variable("CUDA_VISIBLE_DEVICES"));
    for (int gpu = 0; listed >> gpu && gpu >= 0 && gpu < std::ssize(graph.gpus); listed.ignore())
      visible.push_back(gpu);
    if (std::getenv("CUDA_VISIBLE_DEVICES") != nullptr) return;
    for (int gpu = 0; gpu < std::ssize(graph.gpus); ++gpu) visible.push_back(gpu);
  }

  std::string path = variable("SIMULATED_CUDA_MACHINE");
  std::string faults = " " + variable("SIMULATED_CUDA_FAULTS") + " ";
  bool isOverRealGpu = variable("SIMULATED_CUDA_KERNELS") == "gpu";
  bool runsKernels = isOverRealGpu || variable("SIMULATED_CUDA_KERNELS") == "run";
  int multiprocessors = std::stoi("0" + variable("SIMULATED_CUDA_MULTIPROCESSORS"));
  double patience = variable("SIMULATED_CUDA_PATIENCE").empty() ? 200 : std::stod(variable("SIMULATED_CUDA_PATIENCE"));
  size_t host = std::hash<std::string>{}(variable("NCCL_HOSTID"));
  topology::Graph graph;
  std::vector<int> visible;
  Descriptor claims;  ///< A lock on byte N of this file holds GPU N.
};

SimulatedMachine& machine() { return lasting<SimulatedMachine>(); }

bool hasNvlink(int from, int to) {
  const topology::Graph& graph = machine().graph;
  const auto reaches = [&](int gpu, int node) { return graph.find(graph.gpus[gpu].node, node, EdgeKind::nvlink) >= 0; };
  for (int node = 0; node < std::ssize(graph.nodes); ++node) {
    if (graph.nodes[node].kind == topology::NodeKind::nvSwitch && reaches(from, node) && reaches(to, node)) return true;
  }
  return reaches(from, graph.gpus[to].node);
}

int attributeOf(int gpu, CUdevice_attribute which) {
  const topology::GpuDevice& device = machine().graph.gpus[gpu];
  const uint64_t busId = machine().graph.gpuNode(gpu).busId.value_or(0);
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return multiprocessorsOf(gpu);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return device.sm / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return device.sm % 10;
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
      return static_cast<int>(busId >> 20);
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
      return static_cast<int>(busId >> 12 & 0xff);
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID:
      return static_cast<int>(busId >> 4 & 0xff);
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      return hasFault("no-vmm") ? 0 : 1;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return device.gpuDirect && !hasFault("no-vmm") ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
      return device.gpuDirect ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
      return CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
      return device.sm >= 80 ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE;
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
      return 1;
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
      return hasMulticast(gpu) ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
      return hasFabric(gpu) ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
      return hasFault("mps") ? 1 : 0;
    default:
      throw Refusal{CUDA_ERROR_NOT_SUPPORTED, "that attribute is not simulated"};
  }
}

}  // namespace

bool runsKernels() { return machine().runsKernels; }

Backend& backend() { return machine().isOverRealGpu ? realGpuBackend() : hostBackend(); }

std::chrono::duration<double> patience() { return std::chrono::duration<double>(machine().patience); }

bool hasFault(std::string_view name) { return machine().faults.find(text(" {} ", name)) != std::string::npos; }

int gpuOf(int ordinal) {
  require(ordinal >= 0 && ordinal < std::ssize(machine().visible), "there is no such GPU", CUDA_ERROR_INVALID_DEVICE);
  return machine().visible[ordinal];
}

bool isVisible(int gpu) { return std::ranges::count(machine().visible, gpu) > 0; }

int multiprocessorsOf(int gpu) {
  // Those of the V100, the A100 and the H100.
  const int sm = machine().graph.gpus[gpu].sm;
  int count = sm < 80 ? 80 : 108;
  if (sm >= 90) count = 132;
  if (machine().multiprocessors > 0) count = machine().multiprocessors;
  return std::min(count, backend().mostMultiprocessors());
}

bool hasPeerAccess(int from, int to) {
  return from == to || (!hasFault("mig") && (hasNvlink(from, to) || !hasFault("no-p2p")));
}

bool hasFabric(int gpu) { return machine().graph.gpus[gpu].sm >= 90 && !hasFault("no-vmm"); }

bool hasMulticast(int gpu) {
  const topology::Graph& graph = machine().graph;
  return runsKernels() && hasFabric(gpu) && graph.reachesNvSwitch(graph.gpus[gpu]) && !hasFault("no-multicast");
}

void claim(int gpu) {
  if (!hasFault("exclusive")) return;
  Descriptor& claims = machine().claims;
  if (!claims) claims = Descriptor(open(machine().path.c_str(), O_RDWR | O_CLOEXEC), "open the simulated machine");
  const flock byte{.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = gpu, .l_len = 1};
  if (fcntl(claims.get(), F_OFD_SETLK, &byte) != 0) throw Refusal{CUDA_ERROR_DEVICE_UNAVAILABLE};
}

void addDeviceFunctions(gpu::Driver& table) {
  SIMULATE(cudaDriverGetVersion, [](int* version) {
    *version = hasFault("old-driver") || hasFault("lacks-function") ? 11040 : CUDART_VERSION;
    if (machine().path.empty()) *version = 0;
  });
  SIMULATE(cudaGetDeviceCount, [](int* count) {
    // The real runtime, too, gives one error for a missing driver and for an old one.
    if (machine().path.empty() || hasFault("old-driver")) throw Refusal{cudaErrorInsufficientDriver};
    if (machine().visible.empty()) throw Refusal{cudaErrorNoDevice};
    if (hasFault("no-fabric-manager")) throw Refusal{cudaErrorSystemNotReady};
    *count = static_cast<int>(machine().visible.size());
  });
  SIMULATE(cuDeviceGetAttribute,
           [](int* value, CUdevice_attribute which, int ordinal) { *value = attributeOf(gpuOf(ordinal), which); });
  SIMULATE(cuDeviceGetUuid, [](CUuuid* uuid, int ordinal) {
    *uuid = std::bit_cast<CUuuid>(std::array<uint64_t, 2>{machine().host, static_cast<uint64_t>(gpuOf(ordinal))});
  });
  SIMULATE(cudaDeviceGetP2PAttribute, [](int* value, cudaDeviceP2PAttr which, int from, int to) {
    require(from != to, "a GPU is not its own peer", CUDA_ERROR_INVALID_DEVICE);
    const bool asksForAtomics = which == cudaDevP2PAttrNativeAtomicSupported;
    require(asksForAtomics || which == cudaDevP2PAttrAccessSupported, "that attribute is not simulated");
    *value = hasPeerAccess(gpuOf(from), gpuOf(to)) && (!asksForAtomics || hasNvlink(gpuOf(from), gpuOf(to))) ? 1 : 0;
  });
}

}  // namespace braid::simulated
