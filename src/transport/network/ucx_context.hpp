// The table of UCX functions, which are found with dlsym, and the UCP context. Including this needs UCX's headers.
#pragma once

#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

#include <mutex>

#include "transport/network/ucx.hpp"

namespace braid {

// clang-format off
#define BRAID_UCX_FUNCTIONS(X)                                                                                        \
  X(ucp_am_recv_data_nbx) X(ucp_am_send_nbx) X(ucp_cleanup) X(ucp_config_modify) X(ucp_config_read)                   \
  X(ucp_config_release) X(ucp_context_print_info) X(ucp_ep_close_nbx) X(ucp_ep_create) X(ucp_ep_flush_nbx)            \
  X(ucp_get_version) X(ucp_get_version_string) X(ucp_init_version) X(ucp_mem_map) X(ucp_mem_unmap)                    \
  X(ucp_request_check_status) X(ucp_request_free) X(ucp_worker_arm) X(ucp_worker_create) X(ucp_worker_destroy)        \
  X(ucp_worker_get_address) X(ucp_worker_get_efd) X(ucp_worker_progress) X(ucp_worker_release_address)                \
  X(ucp_worker_set_am_recv_handler) X(ucs_status_string) X(uct_component_query) X(uct_query_components)               \
  X(uct_release_component_list) X(ucp_put_nbx) X(ucp_rkey_pack) X(ucp_rkey_buffer_release) X(ucp_ep_rkey_unpack)      \
  X(ucp_rkey_destroy)
// clang-format on

struct UcxFunctions {
#define BRAID_UCX_MEMBER(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  BRAID_UCX_FUNCTIONS(BRAID_UCX_MEMBER)
#undef BRAID_UCX_MEMBER

  [[nodiscard]] int minorVersion() const {
    unsigned major = 0;
    unsigned minor = 0;
    unsigned patch = 0;
    ucp_get_version(&major, &minor, &patch);
    return static_cast<int>(minor);
  }

  /// `action` completes "UCX cannot ...".
  void check(ucs_status_t status, std::string_view action) const {
    if (status != UCS_OK) fail(ncclSystemError, "UCX cannot {}: {}", action, ucs_status_string(status));
  }
};

/// Several communicators may use one context at once, each through a worker of its own.
struct Ucx::Context {
  static constexpr unsigned kMessageId = 0;
  /// UCX reads nothing by RDMA that fits into a completion entry, of up to 64 bytes, and copies it through CUDA
  /// instead. So a payload to or from GPU memory is padded to this size, which every slot has room for.
  static constexpr size_t kLeastDirectBytes = 128;
  /// A smaller payload goes with its frame. UCX writes one of this size straight from its memory.
  static constexpr size_t kLeastWrittenBytes = 16 * kKiB;

  using RemoteKey = std::shared_ptr<ucp_rkey>;
  using Worker = std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)>;
  using Registration = std::shared_ptr<ucp_mem>;

  Context(const UcxFunctions& functions, const UcxOptions& options, const Request& request);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  /// UCX's CUDA module works in the calling thread's current context, so making and freeing a worker or a registration
  /// needs the result of this to live.
  [[nodiscard]] std::shared_ptr<void> enterGpu() const { return gpu ? gpu->enter() : nullptr; }
  [[nodiscard]] ucs_memory_type_t memoryType(bool isOnGpu) const {
    return isOnGpu && gpu->kind() == SlotMemory::device ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
  }

  /// The worker hands each active message to `onMessage`, with `owner` as its first argument.
  Worker makeWorker(ucp_am_recv_callback_t onMessage, void* owner);
  [[nodiscard]] std::vector<std::byte> addressOf(const Worker& worker) const;
  /// If the peer fails later, `failure` gets the cause.
  ucs_status_t connect(const Worker& worker, const std::byte* address, ucp_ep_h& endpoint, ucs_status_t& failure) const;
  /// Null if there are no bytes.
  [[nodiscard]] Registration registered(std::byte* start, size_t bytes, bool isOnGpu) const;
  /// What lets a peer write to the memory. It is empty for a null registration.
  [[nodiscard]] std::vector<std::byte> remoteKeyOf(const Registration& memory) const;
  /// Null if the endpoint cannot use the key.
  [[nodiscard]] RemoteKey unpackKey(ucp_ep_h endpoint, std::span<const std::byte> key) const;

  const UcxFunctions& api;
  const bool hasWrites;  ///< See Request::wantsWrites().
  std::shared_ptr<const GpuDirect> gpu;
  ucp_context_h handle = nullptr;
  std::mutex workerMutex;  ///< A context's first worker stores its choice of transports in the context, without a lock.
};

}  // namespace braid
