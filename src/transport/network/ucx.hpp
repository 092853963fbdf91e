// UCX, opened at run time, with a context on the devices that the settings allow.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/settings.hpp"

namespace braid {

/// The active ports of this host's RDMA devices that the settings allow, as in "mlx5_0:1". If some belong to the
/// `nearest` devices, only those.
std::vector<std::string> rdmaPorts(const Settings& settings, const std::vector<std::string>& nearest);

class Ucx {
 public:
  struct Request {
    std::vector<std::string> rdmaPorts;
    std::string interface;  ///< For UCX's TCP lane, which serves if there is no port.
    bool wantsGpuMemory = false;
  };
  /// What only the files that are built with UCX's headers can know.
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
