// Opens UCX for a rank as the settings ask, with GPUDirect RDMA if a trial proves it, and says why if it cannot.
#pragma once

#include "bootstrap/address_list.hpp"
#include "comm/init/routing.hpp"
#include "transport/network/ucx.hpp"

namespace braid {

/// What a rank tells the others of its UCX.
struct UcxFacts {
  bool isOpen = false;
  bool hasRdma = false;
  bool hasGpuDirect = false;  ///< Whether its Simple areas for UCX's links lie in GPU memory.
  bool isHindered = false;    ///< Whether it lacks RDMA unasked, though its host has RDMA ports.

  /// Whether the two ranks can use UCX between them.
  [[nodiscard]] bool pairsWith(const UcxFacts& other) const {
    return isOpen && other.isOpen && hasRdma == other.hasRdma;
  }
};

class UcxSetup {
 public:
  explicit UcxSetup(const TransportSetup& setup) : setup_(setup) {}

  /// Opens UCX if the settings and the host call for it. `own` is where the rank's TCP listener is. Throws only if
  /// NCCL_NET asks for UCX.
  UcxFacts open(const Routing& routing, const AddressList& own);
  /// Prints one line for each host whose links fall to TCP, if the host has RDMA ports or other ranks use theirs.
  /// `all` is indexed by rank.
  void reportFallToTcp(std::span<const UcxFacts> all) const;
  [[nodiscard]] bool isOpen() const { return ucx_ != nullptr; }
  /// Null unless UCX is open.
  std::unique_ptr<Ucx> release() { return std::move(ucx_); }

  /// Whether GPUDirect RDMA works on the host's ports. It may be asked before the routing has chosen among them.
  [[nodiscard]] bool hasGpuDirect() const;

 private:
  [[nodiscard]] bool isWanted() const;
  [[nodiscard]] Ucx::Request requestFor(std::vector<std::string> ports) const;
  /// Returns the request with the rank's GPU, if the trial of GPUDirect RDMA passes, and else without.
  [[nodiscard]] Ucx::Request withProvenGpu(Ucx::Request request) const;

  const TransportSetup& setup_;
  std::unique_ptr<Ucx> ucx_;
  std::string hindrance_;  ///< The cause and the mend, if UcxFacts::isHindered.
};

}  // namespace braid
