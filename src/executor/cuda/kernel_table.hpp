// Every kernel of the library. A kernel's symbol is ncclDevKernel_Braid_NAME: profilers and trace analysers count a
// kernel as communication if its name starts with "nccl" and holds "Kernel". The symbols have C linkage and are no
// templates, so that neither mangling nor a return type comes before that.
#pragma once

#include "executor/cuda/kernel_arguments.hpp"
#include "executor/cuda/nvls_arguments.hpp"

/// Each row has a name, the type of the one argument, and the most dynamic shared memory. A kernel's rows for its
/// protocols are in the order of Protocol.
#define BRAID_KERNELS(X)                                                \
  X(Collective_LL, CollectiveArguments, 0)                              \
  X(Collective_LL128, CollectiveArguments, 0)                           \
  X(Collective_Simple, CollectiveArguments, 0)                          \
  X(CollectiveAdmitted_Simple, CollectiveArguments, 0)                  \
  X(Direct_LL, DirectArguments, kMostOperandBytes)                      \
  X(Direct_LL128, DirectArguments, kMostOperandBytes)                   \
  X(DirectAdmitted_LL, DirectArguments, kMostOperandBytes)              \
  X(DirectAdmitted_LL128, DirectArguments, kMostOperandBytes)           \
  X(DirectTiny_LL, DirectArguments, 0)                                  \
  X(DirectTinyGeneral_LL, DirectArguments, 0)                           \
  X(DirectGroup_LL, DirectGroupArguments, kMostOperandBytes)            \
  X(DirectGroup_LL128, DirectGroupArguments, kMostOperandBytes)         \
  X(DirectGroupAdmitted_LL, DirectGroupArguments, kMostOperandBytes)    \
  X(DirectGroupAdmitted_LL128, DirectGroupArguments, kMostOperandBytes) \
  X(Ring_LL, RingArguments, 0)                                          \
  X(Ring_LL128, RingArguments, 0)                                       \
  X(Ring_Simple, RingArguments, 0)                                      \
  X(RingAdmitted_LL, RingArguments, 0)                                  \
  X(RingAdmitted_LL128, RingArguments, 0)                               \
  X(RingAdmitted_Simple, RingArguments, 0)                              \
  X(Fused_LL, FusedArguments, 0)                                        \
  X(FusedAdmitted_LL, FusedArguments, 0)                                \
  X(Norm_LL, NormArguments, 0)                                          \
  X(Norm_LL128, NormArguments, 0)                                       \
  X(Sum_LL, SumArguments, 0)                                            \
  X(Sum_LL128, SumArguments, 0)                                         \
  X(NormRows, NormRowsArguments, 0)                                     \
  X(Stage, StagingArguments, 0)                                         \
  X(Unstage, StagingArguments, 0)                                       \
  X(ZeroCopy, ZeroCopyArguments, 0)                                     \
  X(Nvls, NvlsArguments, 0)                                             \
  X(NvlsHosts, NvlsHostsArguments, 0)                                   \
  X(NvlsTrial, NvlsTrialArguments, 0)                                   \
  X(SendRecv, ShortTransferList, 0)                                     \
  X(SendRecvLong, LongTransferList, 0)                                  \
  X(SendRecvPooled, LongTransferList, 0)                                \
  X(SendRecvAdmitted, LongTransferList, 0)                              \
  X(SendRecvUpload, UploadArguments, 0)                                 \
  X(Put, PutArguments, 0)                                               \
  X(WaitSignal, WaitSignalArguments, 0)                                 \
  X(WaitRemote, WaitRemoteArguments, 0)                                 \
  X(BarrierArrive, ArrivalArguments, 0)                                 \
  X(BarrierSpin, DoorbellArguments, 0)                                  \
  X(BarrierCheckSender, SenderCheckArguments, 0)                        \
  X(BarrierCheckRoom, RoomCheckArguments, 0)

/// Opens the definition of a kernel whose blocks have at most `threads` threads. Its argument is called `arguments`.
#define BRAID_KERNEL(name, threads)                                                              \
  extern "C" __attribute__((visibility("hidden"))) __global__ void __launch_bounds__(threads, 1) \
      ncclDevKernel_Braid_##name(const __grid_constant__ ArgumentsOf##name arguments)

namespace braid::gpu {

#define BRAID_ALIAS(name, Arguments, sharedBytes) using ArgumentsOf##name = Arguments;
BRAID_KERNELS(BRAID_ALIAS)
#undef BRAID_ALIAS

#define BRAID_ENUMERATOR(name, Arguments, sharedBytes) name,
enum class KernelId : uint8_t { BRAID_KERNELS(BRAID_ENUMERATOR) count };
#undef BRAID_ENUMERATOR

/// A kernel's version for a protocol, given its version for LL.
constexpr KernelId under(Protocol protocol, KernelId underLl) {
  return static_cast<KernelId>(indexOf(underLl) + indexOf(protocol));
}

}  // namespace braid::gpu
