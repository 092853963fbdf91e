// A UCX context on the devices that the settings allow. The UCX library is loaded at run time, on first use.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/settings.hpp"
#include "transport/network/gpu_direct.hpp"

namespace braid {

/// The active ports of this host's RDMA devices that the settings allow, as in "mlx5_0:1". If any belong to the
/// `nearest` devices, only those are returned.
std::vector<std::string> rdmaPorts(const Settings& settings, const std::vector<std::string>& nearest);
/// Why rdmaPorts() finds none, and the mend. Empty if the host has no RDMA port at all.
std::string whyNoRdmaPort(const Settings& settings);
/// False for a RoCE port.
bool isInfiniBand(const Settings& settings, std::string_view port);
/// The InfiniBand partition key at `index` in a port's table, as in "0x8001". Throws if there is none.
std::string partitionKey(const Settings& settings, std::string_view port, std::string_view index);

/// Names without the prefix UCX_, and values. Of two for the same name, the later counts.
using UcxOptions = std::vector<std::pair<std::string, std::string>>;

class Ucx {
 public:
  struct Request {
    std::vector<std::string> rdmaPorts;
    std::string interface;                 ///< For UCX's TCP transport, which is used if there is no RDMA port.
    UcxOptions overrides;                  ///< The user's, which win over Braid's choices.
    bool mayUseTcp = true;                 ///< False if TCP must be encrypted, which UCX's own is not.
    std::shared_ptr<const GpuDirect> gpu;  ///< Null unless slots are to lie in this GPU's memory.
    bool writesGpuMemory = false;          ///< Whether proveGpuDirect() has allowed one-sided writes of those slots.

    /// Whether there is a port, and the overrides let UCX use it.
    [[nodiscard]] bool asksForRdma() const;
    /// Over TCP, UCX emulates one-sided writes. It then lets whoever connects write to memory, and ends the process if
    /// it cannot acknowledge a write. So they are used only with RDMA, or where a test stands in for a GPU.
    [[nodiscard]] bool wantsWrites() const { return asksForRdma() || gpu != nullptr; }
    /// Equal for requests that one context can serve.
    [[nodiscard]] std::string key() const;
  };
  /// Defined in ucx_context.hpp, so that this header does not need UCX's.
  struct Context;

  /// Shares the context of an equal request if one is open in this process. Throws, with the cause, if UCX is missing
  /// or cannot use the devices.
  explicit Ucx(const Request& request);

  /// Whether UCX has opened an RDMA transport, which the user's overrides can prevent.
  [[nodiscard]] bool usesRdma() const { return usesRdma_; }
  /// As in "UCX 1.16.0 on mlx5_0:1".
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] Context& context() const { return *context_; }

  /// Sends data from the request's GPU to itself, as slots travel. Throws, with the cause, unless the NIC moves it
  /// without a copy by the host within `patience` seconds, and it arrives intact. Returns whether that holds for
  /// one-sided writes too, and not only for reads.
  bool proveGpuDirect(double patience) const;  // NOLINT(modernize-use-nodiscard)
  [[nodiscard]] bool writesGpuMemory() const { return writesGpuMemory_; }

 private:
  std::shared_ptr<Context> context_;
  std::string name_;
  bool usesRdma_ = false;
  bool writesGpuMemory_ = false;
};

/// The options for a context of UCX 1.`minor`, by the names that its ucp_config_modify() takes. Throws if the request
/// leaves no transport.
UcxOptions ucxOptionsFor(const Ucx::Request& request, int minor);
/// Whether a value of UCX_TLS allows any InfiniBand or RoCE transport.
bool allowsRdma(std::string_view transports);
/// The value that counts, or `otherwise`.
std::string valueOf(const UcxOptions& options, std::string_view name, std::string_view otherwise = "");

}  // namespace braid
