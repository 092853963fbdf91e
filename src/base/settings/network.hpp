// The settings for sockets and RDMA.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/settings/row.hpp"

namespace braid {

/// NCCL's way of choosing interfaces and devices: prefixes, each with an optional ":port". A leading ^ excludes them,
/// and a leading = after that asks for whole names.
class NameFilter {
 public:
  NameFilter() = default;
  NameFilter(std::string_view list, bool takesPorts);

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  [[nodiscard]] bool excludes() const { return excludes_; }
  /// An empty filter allows everything.
  [[nodiscard]] bool allows(std::string_view name, int port = 0) const;
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  struct Entry {
    std::string name;
    int port = 0;  ///< 0 stands for all.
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

enum class NetworkChoice : uint8_t { automatic, tcp, ucx };

struct NetworkSettings {
  NameFilter interfaces;
  int family = 0;  ///< AF_INET or AF_INET6; 0 allows both.
  std::optional<HostAndPort> rootAddress;
  std::string secret;
  std::string hostId;
  bool sharedMemoryDisabled = false;
  NetworkChoice choice = NetworkChoice::automatic;
  NameFilter rdmaDevices;
  bool rdmaDisabled = false;
  int socketsPerThread = 0;  ///< 0 leaves the choice to Braid, here and below.
  int socketThreads = 0;
  bool alwaysProxies = false;
};

std::span<const SettingRow> networkRows();

}  // namespace braid
