// Takes the place of src/driver/load_driver.cpp.
#include "base/environment.hpp"
#include "base/text.hpp"
#include "simulated/driver/backend.hpp"
#include "simulated/driver/state.hpp"

namespace braid::simulated {
namespace {

const char* describeError(int code) {
  switch (code) {
    case cudaErrorInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorDevicesUnavailable:
      return "CUDA-capable device(s) is/are busy or unavailable";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorNotPermitted:
      return "operation not permitted";
    case cudaErrorNotSupported:
      return "operation not supported";
    case cudaErrorSystemNotReady:
      return "system not yet initialized";
    default:
      return "refused by the simulated driver";
  }
}

/// Makes a call of a function that no part simulates a misuse, and not a jump to null.
template <class Result, class... Arguments, class Tag>
void bindMissing(Result (*&entry)(Arguments...), const char* name, Tag /*unique*/) {
  if constexpr (std::is_enum_v<Result>) {
    simulated::bind(entry, name, [](Arguments...) { require(false, "it is not simulated", CUDA_ERROR_NOT_SUPPORTED); });
  }
}

}  // namespace

int runCall(const char* name, const std::function<void()>& body) {
  const auto lock = lockDriver();
  try {
    body();
    return 0;
  } catch (const Refusal& refusal) {
    if (refusal.brokenRule != nullptr) lasting<Record>().misuses.push_back(text("{}: {}", name, refusal.brokenRule));
    return refusal.code;
  }
}

Record record() {
  const auto lock = lockDriver();
  return lasting<Record>();
}

std::vector<std::string> takeMisuses() {
  const auto lock = lockDriver();
  return std::exchange(lasting<Record>().misuses, {});
}

}  // namespace braid::simulated

namespace braid::gpu {

Driver loadDriver() noexcept {
  simulated::backend();  // A real GPU is opened through the environment, so this comes before Braid starts threads.
  Driver table{};
#define BRAID_MISSING(name, ...) simulated::bindMissing(table.name, #name, [] {});
  BRAID_RUNTIME_FUNCTIONS(BRAID_MISSING)
  BRAID_DRIVER_FUNCTIONS(BRAID_MISSING)
  table.cudaGetErrorString = [](cudaError_t code) { return simulated::describeError(code); };
  SIMULATE(cuGetErrorString, [](CUresult code, const char** cause) { *cause = simulated::describeError(code); });
  simulated::addDeviceFunctions(table);
  simulated::addContextFunctions(table);
  simulated::addMemoryFunctions(table);
  simulated::addMulticastFunctions(table);
  simulated::addStreamFunctions(table);
  simulated::addKernelFunctions(table);
  simulated::addGraphFunctions(table);
  int count = 0;
  table.lookupResult = table.cudaGetDeviceCount(&count);
  if (simulated::hasFault("lacks-function")) table.missingFunction = "cuStreamGetCaptureInfo";
  // Only the kernels that are compiled for the CPU always have the delay.
  table.kernelsDelayLinks = environmentValue("SIMULATED_CUDA_KERNELS") == "run";
  return table;
}

}  // namespace braid::gpu
