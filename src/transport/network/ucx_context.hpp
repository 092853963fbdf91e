// The table of UCX functions, which are found with dlsym, and the UCP context. Including this needs UCX's headers.
#pragma once

#include <ucp/api/ucp.h>

#include "transport/network/ucx.hpp"

namespace braid {

// clang-format off
#define BRAID_UCX_FUNCTIONS(X)                                                                                        \
  X(ucp_am_recv_data_nbx) X(ucp_am_send_nbx) X(ucp_cleanup) X(ucp_config_modify) X(ucp_config_read)                   \
  X(ucp_config_release) X(ucp_context_query) X(ucp_ep_close_nbx) X(ucp_ep_create) X(ucp_ep_flush_nbx)                 \
  X(ucp_get_version_string) X(ucp_init_version) X(ucp_mem_map) X(ucp_mem_unmap) X(ucp_request_check_status)           \
  X(ucp_request_free) X(ucp_worker_arm) X(ucp_worker_create) X(ucp_worker_destroy) X(ucp_worker_get_address)          \
  X(ucp_worker_get_efd) X(ucp_worker_progress) X(ucp_worker_release_address) X(ucp_worker_set_am_recv_handler)        \
  X(ucs_status_string)
// clang-format on

struct UcxFunctions {
#define BRAID_UCX_MEMBER(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  BRAID_UCX_FUNCTIONS(BRAID_UCX_MEMBER)
#undef BRAID_UCX_MEMBER

  /// `action` completes "UCX cannot ...".
  void check(ucs_status_t status, std::string_view action) const {
    if (status != UCS_OK) fail(ncclSystemError, "UCX cannot {}: {}", action, ucs_status_string(status));
  }
};

struct Ucx::Context {
  const UcxFunctions& api;
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> handle;
};

}  // namespace braid
