// The library's NVLS kernels once more, for a real GPU that has no multicast. They get other names, and the include
// path gives them stand_ins/ in place of the `multimem` instructions. NOLINTBEGIN(readability-identifier-naming,
// bugprone-suspicious-include)
#define ncclDevKernel_Braid_Nvls ncclDevKernel_Braid_NvlsByLoops
#define ncclDevKernel_Braid_NvlsTrial ncclDevKernel_Braid_NvlsTrialByLoops
#define ncclDevKernel_Braid_NvlsHosts ncclDevKernel_Braid_NvlsHostsByLoops
#include "executor/cuda/kernels/nvls_hosts_kernel.cu"
#include "executor/cuda/kernels/nvls_kernel.cu"
// NOLINTEND(readability-identifier-naming, bugprone-suspicious-include)

namespace braid::simulated {

MulticastTable* findMulticastTable() {
  void* table = nullptr;
  cudaGetSymbolAddress(&table, multicastTable);
  return static_cast<MulticastTable*>(table);
}

const void* nvlsStandIn(std::string_view name) {
  if (name == "NvlsHosts") return reinterpret_cast<const void*>(gpu::ncclDevKernel_Braid_NvlsHosts);
  return name == "NvlsTrial" ? reinterpret_cast<const void*>(gpu::ncclDevKernel_Braid_NvlsTrial)
                             : reinterpret_cast<const void*>(gpu::ncclDevKernel_Braid_Nvls);
}

}  // namespace braid::simulated
