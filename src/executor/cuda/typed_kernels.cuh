// The kernels_*.cu files instantiate this for a few element types each, so that they compile side by side.
#pragma once

#include "executor/cuda/collective_kernel.cuh"
#include "executor/cuda/short_kernel.cuh"

namespace braid::gpu {

template <class Element>
TypedKernels typedKernels() {
  const auto symbol = [](auto* kernel) { return reinterpret_cast<const void*>(kernel); };
  return {{symbol(collectiveKernel<Protocol::ll, Element>), symbol(collectiveKernel<Protocol::ll128, Element>),
           symbol(collectiveKernel<Protocol::simple, Element>)},
          {symbol(shortKernel<Protocol::ll, Element>), symbol(shortKernel<Protocol::ll128, Element>)}};
}

}  // namespace braid::gpu
