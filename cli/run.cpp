#include "run.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <optional>

#include "base/descriptor.hpp"
#include "base/system.hpp"
#include "bench/nccl_library.hpp"
#include "mps.hpp"
#include "prefixed_output.hpp"
#include "processes.hpp"
#include "serving_engines.hpp"
#include "virtual_gpus/limits.hpp"

namespace braid::cli {
namespace {

/// The exit statuses that a shell gives.
constexpr int kCannotRun = 126;
constexpr int kNotFound = 127;

void prepend(const char* variable, const std::string& entry) {
  const char* before = std::getenv(variable);
  setenv(variable, (before != nullptr && *before != '\0' ? entry + ":" + before : entry).c_str(), 1);
}

void preload(const std::filesystem::path& library) {
  if (!std::filesystem::exists(library)) fail(ncclSystemError, "{} is missing", library.string());
  if (library.string().find_first_of(" :") != std::string::npos) {
    fail(ncclInvalidUsage, "LD_PRELOAD cannot hold a path with a space or a colon, as '{}' has", library.string());
  }
  prepend("LD_PRELOAD", library);
}

void substituteLibrary() {
  const std::filesystem::path library = bench::ownLibraryPath();
  // Python wheels find their bundled NCCL ahead of LD_LIBRARY_PATH, so only LD_PRELOAD can override it.
  preload(library);
  nameLibraryToEngines(library);
}

void registerSegments() {
  if (!BRAID_HAS_CUDA)
    fail(ncclInvalidUsage, "--zero-copy needs a build of Braid with CUDA, and this one is for CPUs only");
  preload(std::filesystem::path(bench::ownLibraryPath()).replace_filename("libbraid_zero_copy.so"));
  setenv("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "1", 1);
  for (const char* variable : {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}) {
    std::string value(environmentValue(variable));
    std::erase(value, ' ');
    if (value.find("expandable_segments:True") != std::string::npos ||
        value.find("cudaMallocAsync") != std::string::npos)
      std::fprintf(stderr, "braid: PyTorch registers no memory under this %s, so --zero-copy gains nothing\n",
                   variable);
  }
}

/// The index or UUID of the first GPU that CUDA_VISIBLE_DEVICES allows.
std::string firstVisibleGpu() {
  const char* value = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::string list = value != nullptr ? value : "0";
  std::string first(trim(std::string_view(list).substr(0, list.find(','))));
  const bool isIndex = !first.empty() && first.find_first_not_of("0123456789") == std::string::npos;
  const bool isUuid = first.starts_with("GPU-") || first.starts_with("MIG-");
  if ((!isIndex && !isUuid) || first.size() > virtual_gpus::kLongestGpuName)
    fail(ncclInvalidUsage, "--gpus needs a GPU to divide, and CUDA_VISIBLE_DEVICES='{}' names none", list);
  return first;
}

/// Leaves only the GPU that is to be divided visible, and returns its name.
std::string chooseRealGpu() {
  if (!BRAID_HAS_CUDA) fail(ncclInvalidUsage, "--gpus needs a build of Braid with CUDA, and this one is for CPUs only");
  if (std::getenv("BRAID_VIRTUAL_GPUS") != nullptr)
    fail(ncclInvalidUsage, "--gpus cannot divide a GPU of another `braid run --gpus`, which is running this command");
  std::string gpu = firstVisibleGpu();
  setenv("CUDA_VISIBLE_DEVICES", gpu.c_str(), 1);
  return gpu;
}

void presentVirtualGpus(int count, const std::string& realGpu) {
  preload(std::filesystem::path(bench::ownLibraryPath()).replace_filename("libbraid_virtual_gpus.so"));
  // MPS may have given the GPU another number, which holds for CUDA and not for NVML.
  setenv("BRAID_VIRTUAL_GPUS", text("{},{},{}", count, realGpu, firstVisibleGpu()).c_str(), 1);
  unsetenv("CUDA_VISIBLE_DEVICES");  // From here on it lists virtual GPUs.
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 1);
}

void startMpsIfWanted(std::optional<PrivateMps>& mps, const RunOptions& options) {
  const bool isUseful = options.gpus > 0 && std::getenv("CUDA_MPS_PIPE_DIRECTORY") == nullptr && isMpsInstalled();
  if (!options.startsMps.value_or(isUseful)) return;
  try {
    mps.emplace();
    // MPS gives a process 2 hardware queues where CUDA otherwise gives 8. All its clients draw on one pool of them.
    if (const int clients = std::max(options.ranks, options.gpus); clients > 0 && clients <= 8)
      setenv("CUDA_DEVICE_MAX_CONNECTIONS", "8", 0);
  } catch (const std::exception& error) {
    if (options.startsMps) throw;
    std::fprintf(stderr, "braid: %s. The ranks will get the GPU in turn, which is slower\n", error.what());
  }
}

/// Rank 0 may take many seconds to listen. So the port lies below those that Linux hands to other sockets meanwhile
/// (from 32768), and below torchrun's (29400 and 29500).
int freePort() {
  constexpr int kFirst = 20000;
  constexpr int kCount = 9400;
  const Descriptor probe(socket(AF_INET, SOCK_STREAM, 0), "open a socket");
  const int start = randomValue<uint16_t>();
  for (int tried = 0; tried < kCount; ++tried) {
    const int port = kFirst + (start + tried) % kCount;
    const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (bind(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) return port;
  }
  failErrno("find a free port");
}

void setNumber(const char* variable, int value) { setenv(variable, text("{}", value).c_str(), 1); }

int execute(std::vector<std::string>& command) {
  std::vector<char*> words(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
  execvp(words[0], words.data());
  const int number = errno;
  std::fprintf(stderr, "braid: cannot run '%s': %s\n", words[0], explainErrno(number).c_str());
  return number == ENOENT ? kNotFound : kCannotRun;
}

}  // namespace

int runCommand(std::vector<std::string> command, const RunOptions& options) {
  const int ranks = options.ranks;
  const std::string realGpu = options.gpus > 0 ? chooseRealGpu() : "";
  std::optional<PrivateMps> mps;
  startMpsIfWanted(mps, options);  // Before LD_PRELOAD is set, which is not for the daemon.
  if (options.gpus > 0) presentVirtualGpus(options.gpus, realGpu);
  if (!options.keepsNccl) substituteLibrary();
  if (options.registersSegments) registerSegments();
  if (options.replacesGloo) setenv("BRAID_REPLACE_GLOO", "1", 1);
  if (options.disablesCustomAllReduces) disableCustomAllReduces(command);
  if (ranks == 0) return mps ? runProcess([&] { return execute(command); }) : execute(command);
  setenv("MASTER_ADDR", "127.0.0.1", 1);
  if (std::getenv("MASTER_PORT") == nullptr) setNumber("MASTER_PORT", freePort());
  setenv("BRAID_SECRET", text("{:016x}{:016x}", randomValue<uint64_t>(), randomValue<uint64_t>()).c_str(), 0);
  for (const char* variable : {"WORLD_SIZE", "LOCAL_WORLD_SIZE"}) setNumber(variable, ranks);
  std::optional<PrefixedOutput> output;
  if (options.prefixesOutput) {
    setenv("PYTHONUNBUFFERED", "1", 0);  // Python would else hold its lines back, since they go to a pipe.
    output.emplace(ranks);
  }
  return runProcesses(ranks, [&](int rank) {
    if (output) output->redirect(rank);
    for (const char* variable : {"RANK", "LOCAL_RANK"}) setNumber(variable, rank);
    return execute(command);
  });
}

}  // namespace braid::cli
