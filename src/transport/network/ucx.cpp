// Loads UCX and creates its context.
#include <dlfcn.h>

#include <array>
#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>

#include "base/environment.hpp"
#include "base/fork.hpp"
#include "base/log.hpp"
#include "base/system.hpp"
#include "transport/network/ucx_context.hpp"

namespace braid {
namespace {

constexpr const char* kLibrary = "libucp.so.0";

/// By default UCX installs signal handlers and patches mmap as it loads. Only environment variables can prevent that,
/// so they are set for the duration of dlopen.
void* openWithoutHooks() {
  if (void* loaded = dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  constexpr std::array<std::pair<const char*, const char*>, 3> kNoHooks{
      {{"UCX_HANDLE_ERRORS", "none"}, {"UCX_DEBUG_SIGNO", "0"}, {"UCX_MEM_EVENTS", "no"}}};
  std::vector<const char*> added;
  for (const auto& [name, value] : kNoHooks) {
    if (addToEnvironment(name, value)) added.push_back(name);
  }
  void* library = dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  for (const char* name : added) removeFromEnvironment(name);
  return library;
}

UcxFunctions load() {
  void* library = openWithoutHooks();
  if (library == nullptr) fail(ncclSystemError, "cannot open UCX ({}); install UCX 1.13 or later", dlerror());
  const auto find = [&](const char* name) {
    void* symbol = dlsym(library, name);
    if (symbol == nullptr) fail(ncclSystemError, "{} has no {}; UCX 1.13 or later is needed", kLibrary, name);
    return symbol;
  };
  UcxFunctions api;
#define BRAID_UCX_FIND(name) api.name = reinterpret_cast<decltype(api.name)>(find(#name));
  BRAID_UCX_FUNCTIONS(BRAID_UCX_FIND)
#undef BRAID_UCX_FIND
  return api;
}

/// Only one thread may load UCX, since that changes the environment.
const UcxFunctions& loadOnce() {
  struct Loaded {
    std::mutex mutex;
    std::optional<UcxFunctions> api;
  };
  auto& [mutex, api] = processLocal<Loaded>();
  const std::scoped_lock lock(mutex);
  return api ? *api : api.emplace(load());
}

/// The number of devices that one of UCX's modules sees. Empty if UCX has no such module.
std::optional<unsigned> devicesOfModule(const UcxFunctions& api, std::string_view name) {
  uct_component_h* listed = nullptr;
  unsigned count = 0;
  api.check(api.uct_query_components(&listed, &count), "list its modules");
  const std::unique_ptr<uct_component_h, void (*)(uct_component_h*)> owner(listed, api.uct_release_component_list);
  for (uct_component_h component : std::span(listed, count)) {
    uct_component_attr_t facts{.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
    if (api.uct_component_query(component, &facts) != UCS_OK || facts.name != name) continue;
    facts.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT;
    return api.uct_component_query(component, &facts) == UCS_OK ? facts.md_resource_count : 0;
  }
  return std::nullopt;
}

/// Names the usual reasons for which UCX would fail to open, of which its own error says nothing.
void requireModules(const UcxFunctions& api, const Ucx::Request& request) {
  const std::string version = api.ucp_get_version_string();
  if (request.gpu && request.gpu->kind() == SlotMemory::device && !devicesOfModule(api, "cuda_cpy")) {
    fail(ncclSystemError, "UCX {} has no CUDA module; install a UCX that was built with CUDA", version);
  }
  if (request.rdmaPorts.empty() || !valueOf(request.overrides, "TLS").empty()) return;
  const std::optional<unsigned> devices = devicesOfModule(api, "ib");
  if (!devices)
    fail(ncclSystemError, "UCX {} has no InfiniBand module; install a UCX that was built with verbs", version);
  if (*devices == 0) {
    fail(ncclSystemError, "libibverbs shows UCX no device; {}",
         "install the NIC's provider (ibverbs-providers), and give a container /dev/infiniband");
  }
}

/// What a context has opened, as in "rc_verbs/mlx5_0:1". UCX tells that only in print.
std::vector<std::string> resourcesOf(const Ucx::Context& context) {
  char* printed = nullptr;
  size_t length = 0;
  FILE* stream = open_memstream(&printed, &length);
  if (stream == nullptr) failErrno("ask UCX for its transports");
  context.api.ucp_context_print_info(context.handle, stream);
  std::fclose(stream);
  const std::unique_ptr<char, void (*)(void*)> owner(printed, std::free);
  std::vector<std::string> resources;
  for (const std::string_view line : split({printed, length}, '\n')) {
    const std::vector<std::string_view> words = split(line, ' ');
    if (words.size() > 2 && words[1] == "resource") resources.emplace_back(words.back());
  }
  return resources;
}

/// From 1.18, opening UCX's CUDA module sets a flag on the CUDA context, under a lock that can deadlock with a launch.
/// So a job's later communicators, which may be made while kernels run, take the context of its first.
std::shared_ptr<Ucx::Context> openOrShare(const Ucx::Request& request) {
  struct OpenContexts {
    std::mutex mutex;
    std::map<std::string, std::weak_ptr<Ucx::Context>> byRequest;
  };
  const UcxFunctions& api = loadOnce();
  auto& [mutex, byRequest] = processLocal<OpenContexts>();
  const std::scoped_lock lock(mutex);
  std::weak_ptr<Ucx::Context>& known = byRequest[request.key()];
  if (auto open = known.lock()) return open;
  const UcxOptions options = ucxOptionsFor(request, api.minorVersion());
  requireModules(api, request);
  auto made = std::make_shared<Ucx::Context>(api, options, request);
  known = made;
  return made;
}

}  // namespace

Ucx::Ucx(const Request& request) : context_(openOrShare(request)), writesGpuMemory_(request.writesGpuMemory) {
  std::vector<std::string> devices;
  for (const std::string& resource : resourcesOf(*context_)) {
    const size_t slash = resource.find('/');
    const bool isRdma = allowsRdma(resource.substr(0, slash));
    const std::string device = resource.substr(slash + 1);
    usesRdma_ |= isRdma;
    if ((isRdma || resource.starts_with("tcp/")) && std::ranges::count(devices, device) == 0) devices.push_back(device);
  }
  if (devices.empty()) fail(ncclSystemError, "the transports and devices that are set for UCX lead to no other host");
  name_ = text("UCX {} on {}", context_->api.ucp_get_version_string(), join(devices, ","));
}

Ucx::Context::Context(const UcxFunctions& functions, const UcxOptions& options, const Request& request)
    : api(functions), hasWrites(request.wantsWrites()), gpu(request.gpu) {
  ucp_config_t* read = nullptr;
  api.check(api.ucp_config_read(nullptr, nullptr, &read), "read its settings");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> config(read, api.ucp_config_release);
  std::vector<std::string> listed;
  for (const auto& [name, value] : options) {
    listed.push_back(text("{}={}", name, value));
    api.check(api.ucp_config_modify(read, name.c_str(), value.c_str()), "set " + listed.back());
  }
  log::info(log::kInit | log::kNet, "opening UCX with {}", join(listed, " "));
  const ucp_params_t wanted{
      .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
      .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP | (hasWrites ? uint64_t{UCP_FEATURE_RMA} : 0),
      .mt_workers_shared = 1};
  const auto scope = enterGpu();
  callThreadStarter([&] {
    api.check(api.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &wanted, read, &handle),
              text("open {} on {}", valueOf(options, "TLS"), valueOf(options, "NET_DEVICES")));
  });
}

Ucx::Context::~Context() {
  const auto scope = enterGpu();
  api.ucp_cleanup(handle);
}

Ucx::Context::Worker Ucx::Context::makeWorker(ucp_am_recv_callback_t onMessage, void* owner) {
  const ucp_worker_params_t wanted{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h made = nullptr;
  const std::scoped_lock lock(workerMutex);
  callThreadStarter([&] { api.check(api.ucp_worker_create(handle, &wanted, &made), "make a worker"); });
  Worker worker(made, api.ucp_worker_destroy);
  const ucp_am_handler_param_t handler{.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                     UCP_AM_HANDLER_PARAM_FIELD_FLAGS | UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                       .id = kMessageId,
                                       .flags = UCP_AM_FLAG_WHOLE_MSG,
                                       .cb = onMessage,
                                       .arg = owner};
  api.check(api.ucp_worker_set_am_recv_handler(made, &handler), "take messages");
  return worker;
}

std::vector<std::byte> Ucx::Context::addressOf(const Worker& worker) const {
  ucp_address_t* address = nullptr;
  size_t length = 0;
  api.check(api.ucp_worker_get_address(worker.get(), &address, &length), "give its address");
  const auto* start = reinterpret_cast<const std::byte*>(address);
  std::vector<std::byte> copy(start, start + length);
  api.ucp_worker_release_address(worker.get(), address);
  return copy;
}

ucs_status_t Ucx::Context::connect(const Worker& worker, const std::byte* address, ucp_ep_h& endpoint,
                                   ucs_status_t& failure) const {
  const auto onError = [](void* place, ucp_ep_h, ucs_status_t error) { *static_cast<ucs_status_t*>(place) = error; };
  const ucp_ep_params_t wanted{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                             UCP_EP_PARAM_FIELD_ERR_HANDLER,
                               .address = reinterpret_cast<const ucp_address_t*>(address),
                               .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                               .err_handler = {onError, &failure}};
  const ucs_status_t status = api.ucp_ep_create(worker.get(), &wanted, &endpoint);
  if (status != UCS_OK) endpoint = nullptr;
  return status;
}

Ucx::Context::Registration Ucx::Context::registered(std::byte* start, size_t bytes, bool isOnGpu) const {
  if (bytes == 0) return nullptr;
  const ucp_mem_map_params_t wanted{.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                  UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                    .address = start,
                                    .length = bytes,
                                    .memory_type = memoryType(isOnGpu)};
  ucp_mem_h made = nullptr;
  api.check(api.ucp_mem_map(handle, &wanted, &made),
            text("register {} {}", formatBytes(bytes), isOnGpu ? "of GPU memory" : "(see ulimit -l)"));
  return {made, [this](ucp_mem_h mapped) { api.ucp_mem_unmap(handle, mapped); }};
}

std::vector<std::byte> Ucx::Context::remoteKeyOf(const Registration& memory) const {
  if (!memory) return {};
  void* packed = nullptr;
  size_t length = 0;
  api.check(api.ucp_rkey_pack(handle, memory.get(), &packed, &length), "make a remote key");
  const std::unique_ptr<void, void (*)(void*)> owner(packed, api.ucp_rkey_buffer_release);
  return {static_cast<std::byte*>(packed), static_cast<std::byte*>(packed) + length};
}

Ucx::Context::RemoteKey Ucx::Context::unpackKey(ucp_ep_h endpoint, std::span<const std::byte> key) const {
  ucp_rkey_h unpacked = nullptr;
  if (api.ucp_ep_rkey_unpack(endpoint, key.data(), &unpacked) != UCS_OK) return nullptr;
  return {unpacked, api.ucp_rkey_destroy};
}

}  // namespace braid
