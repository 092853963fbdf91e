// The settings for sockets and RDMA.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace braid {

/// A list in the syntax of NCCL_SOCKET_IFNAME and NCCL_IB_HCA: name prefixes, each with an optional ":port" if
/// `takesPorts`. A leading ^ excludes the names listed, and an = after that (or alone) matches whole names.
class NameFilter {
 public:
  NameFilter() = default;
  NameFilter(std::string_view list, bool takesPorts);

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  /// An empty filter allows everything.
  [[nodiscard]] bool allows(std::string_view name, int port = 0) const;
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  struct Entry {
    std::string name;
    int port = 0;  ///< 0 matches every port.
  };

  std::string text_;
  std::vector<Entry> entries_;
  bool excludes_ = false;
  bool isExact_ = false;
};

struct HostAndPort {
  std::string host;
  uint16_t port = 0;

  /// Reads "name:port", "1.2.3.4:port" or "[::1]:port".
  static HostAndPort parse(std::string_view value);
};

/// NCCL_NET. Both `ib` and `ucx` ask for UCX, which is how Braid reaches InfiniBand and RoCE.
enum class NetworkChoice : uint8_t { automatic, tcp, ib, ucx, plugin };

struct NetworkSettings {
  NameFilter interfaces;
  int family = 0;                          ///< AF_INET or AF_INET6; 0 allows both.
  std::optional<HostAndPort> rootAddress;  ///< NCCL_COMM_ID: where the bootstrap root listens.
  std::string secret;
  std::string encryptionKey;
  std::string hostId;
  bool sharedMemoryDisabled = false;
  NetworkChoice choice = NetworkChoice::automatic;
  std::string pluginName;  ///< NCCL_NET, if the choice is a plugin: the name that the plugin gives itself.
  std::optional<std::vector<std::string>> plugins;  ///< NCCL_NET_PLUGIN: the libraries to try.
  NameFilter rdmaDevices;
  /// UCX's options, by their names without the prefix, as NCCL's InfiniBand variables set them.
  std::vector<std::pair<std::string, std::string>> ucxOptions;
  bool rdmaDisabled = false;
  int socketsPerThread = 0;  ///< 0 leaves the choice to Braid, as it does for `socketThreads`.
  int socketThreads = 0;
  bool alwaysProxies = false;
  bool pxnDisabled = false;
  double delayMicroseconds = 0;     ///< How long a frame is held back on arrival.
  uint32_t transferChunkBytes = 0;  ///< The slot of a send to another host; 0 leaves the choice to Braid.

  /// Takes a value of NCCL_NET.
  void choose(std::string_view name);
  /// Takes ncclConfig_t's netName, which NCCL_NET overrides. Unlike that, it ends no job that lacks the network.
  void prefer(std::string_view name);
  /// Takes ncclConfig_t's trafficClass, which as in NCCL is the default of both NCCL_IB_TC and NCCL_IB_SL.
  void preferTrafficClass(int value);
};

}  // namespace braid
