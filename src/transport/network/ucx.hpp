// A UCX context on the devices that the settings allow. The UCX library is loaded at run time, on first use.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/settings.hpp"

namespace braid {

/// The active ports of this host's RDMA devices that the settings allow, as in "mlx5_0:1". If any belong to the
/// `nearest` devices, only those are returned.
std::vector<std::string> rdmaPorts(const Settings& settings, const std::vector<std::string>& nearest);

class Ucx {
 public:
  struct Request {
    std::vector<std::string> rdmaPorts;
    std::string interface;  ///< For UCX's TCP transport, which is used if there is no RDMA port.
    bool wantsGpuMemory = false;
  };
  /// Defined in ucx_context.hpp, so that this header does not need UCX's.
  struct Context;

  /// Throws, with the cause, if UCX is missing or cannot use the devices.
  explicit Ucx(const Request& request);
  Ucx(const Ucx&) = delete;
  Ucx& operator=(const Ucx&) = delete;
  ~Ucx();

  [[nodiscard]] bool usesRdma() const { return usesRdma_; }
  [[nodiscard]] bool takesGpuMemory() const { return takesGpuMemory_; }
  /// As in "UCX 1.16.0 on mlx5_0:1".
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] Context& context() const { return *context_; }

 private:
  std::unique_ptr<Context> context_;
  std::string name_;
  bool usesRdma_ = false;
  bool takesGpuMemory_ = false;
};

}  // namespace braid
