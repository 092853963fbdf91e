// Fills the table with the real CUDA. The static runtime opens libcuda.so.1 when it is first called, so the library
// does not link the driver and loads on machines that have none.
#include "driver/table.hpp"

namespace braid::gpu {

Driver loadDriver() noexcept {
  Driver table{};
  const auto find = [&](const char* name, unsigned version) {
    void* function = nullptr;
    cudaDriverEntryPointQueryResult found{};
    if (table.lookupResult != cudaSuccess || table.missingFunction != nullptr) return function;
    table.lookupResult = cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableLegacyStream, &found);
    if (found != cudaDriverEntryPointSuccess) table.missingFunction = name;
    return function;
  };
#define BRAID_LINK(name) table.name = ::name;
#define BRAID_FIND(name, version) table.name = reinterpret_cast<decltype(table.name)>(find(#name, version));
  BRAID_RUNTIME_FUNCTIONS(BRAID_LINK)
  BRAID_DRIVER_FUNCTIONS(BRAID_FIND)
  // A failure from here on leaves a null pointer, and is no reason to refuse the driver.
  const Driver required = table;
  BRAID_NEWER_DRIVER_FUNCTIONS(BRAID_FIND)
  table.lookupResult = required.lookupResult;
  table.missingFunction = required.missingFunction;
#ifdef BRAID_DELAYS_LINKS
  table.kernelsDelayLinks = true;
#endif
  return table;
}

}  // namespace braid::gpu
