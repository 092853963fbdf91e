// Fills the table with the real CUDA. The static runtime opens libcuda.so.1 when it is first called, so the library
// does not link the driver and loads on machines that have none.
#include "driver/table.hpp"

namespace braid::gpu {

Driver loadDriver() noexcept {
  Driver table{};
  const auto find = [&](const char* name, unsigned version, bool isRequired) {
    void* function = nullptr;
    cudaDriverEntryPointQueryResult found{};
    if (table.lookupResult != cudaSuccess || table.missingFunction != nullptr) return function;
    const cudaError_t result =
        cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableLegacyStream, &found);
    if (!isRequired) return function;
    table.lookupResult = result;
    if (found != cudaDriverEntryPointSuccess) table.missingFunction = name;
    return function;
  };
#define BRAID_LINK(name) table.name = ::name;
#define BRAID_REQUIRE(name, version) table.name = reinterpret_cast<decltype(table.name)>(find(#name, version, true));
#define BRAID_TRY(name, version) table.name = reinterpret_cast<decltype(table.name)>(find(#name, version, false));
  BRAID_RUNTIME_FUNCTIONS(BRAID_LINK)
  BRAID_DRIVER_FUNCTIONS(BRAID_REQUIRE)
  BRAID_NEWER_DRIVER_FUNCTIONS(BRAID_TRY)
#ifdef BRAID_DELAYS_LINKS
  table.kernelsDelayLinks = true;
#endif
  return table;
}

}  // namespace braid::gpu
