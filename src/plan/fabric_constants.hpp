// The cost model's constants. Times are in microseconds and bandwidths in GB/s; arrays go LL, LL128, Simple.
#pragma once

#include <variant>

#include "plan/machine.hpp"

namespace braid {

struct FabricConstants {
  double start;       ///< Of any call.
  double shortStart;  ///< Of the classes in call_class.hpp.
  double tinyStart;
  PerProtocol<double> hop;               ///< From a rank's store to its peer's next one.
  PerProtocol<double> step;              ///< What each step adds beside its bytes, unless the call is short.
  PerProtocol<double> inflation;         ///< Bytes in a slot for each byte of payload.
  PerProtocol<double> channelBandwidth;  ///< Of one channel, counting reads and writes.
  double memoryBandwidth;                ///< Of all ranks together, counting reads and writes; 0 if not shared.
  double linkBandwidth;                  ///< Of one rank in one direction; 0 if there are no wires.
  double directPenalty;                  ///< What all-to-all traffic costs beside a ring's.
  PerProtocol<double> bytesPerChannel;   ///< Traffic that justifies another channel.
};

struct ConstantRange {
  double least;
  double most;
  bool zeroMeansNone = false;
};

struct ConstantRow {
  static constexpr ConstantRange kTime{0, 1e6};
  static constexpr ConstantRange kBandwidth{1e-3, 1e6};
  static constexpr ConstantRange kBandwidthIfAny{1e-3, 1e6, true};
  static constexpr ConstantRange kFactor{1, 100};
  static constexpr ConstantRange kBytes{1, 1e18};

  std::string_view name;  ///< An array's three constants add _ll, _ll128 and _simple.
  std::variant<double FabricConstants::*, PerProtocol<double> FabricConstants::*> member;
  ConstantRange range;
  bool isFitted = true;
};

/// What BRAID_COST_MODEL can set, and `braid tune` fit.
inline constexpr std::array kConstantRows{
    ConstantRow{"start", &FabricConstants::start, ConstantRow::kTime},
    ConstantRow{"short_start", &FabricConstants::shortStart, ConstantRow::kTime},
    ConstantRow{"tiny_start", &FabricConstants::tinyStart, ConstantRow::kTime},
    ConstantRow{"hop", &FabricConstants::hop, ConstantRow::kTime},
    ConstantRow{"step", &FabricConstants::step, ConstantRow::kTime},
    ConstantRow{"channel_bandwidth", &FabricConstants::channelBandwidth, ConstantRow::kBandwidth},
    ConstantRow{"memory_bandwidth", &FabricConstants::memoryBandwidth, ConstantRow::kBandwidthIfAny},
    ConstantRow{"link_bandwidth", &FabricConstants::linkBandwidth, ConstantRow::kBandwidthIfAny},
    ConstantRow{"direct_penalty", &FabricConstants::directPenalty, ConstantRow::kFactor},
    // These two decide how many channels a call gets, so a change would void the measurements.
    ConstantRow{"inflation", &FabricConstants::inflation, ConstantRow::kFactor, false},
    ConstantRow{"bytes_per_channel", &FabricConstants::bytesPerChannel, ConstantRow::kBytes, false},
};

/// One number of a FabricConstants.
struct NamedConstant {
  std::string name;
  const ConstantRow* row;
  size_t protocol = 0;

  [[nodiscard]] double& in(FabricConstants& constants) const;
  [[nodiscard]] double of(FabricConstants constants) const { return in(constants); }
};

std::vector<NamedConstant> namedConstants();

/// Applies a value of BRAID_COST_MODEL. Throws if it is malformed.
FabricConstants withOverrides(FabricConstants constants, std::string_view setting);

/// Fitted to `braid bench` on Sapphire Rapids, with each algorithm and protocol forced in turn.
constexpr FabricConstants kCpuConstants{.start = 0,
                                        .shortStart = 0.3,
                                        .tinyStart = 0.3,
                                        .hop = {0.82, 0.9, 0.96},
                                        .step = {0.3, 0.3, 0.3},
                                        .inflation = {2, 64.0 / 56, 1},
                                        .channelBandwidth = {3.5, 8, 13},
                                        .memoryBandwidth = 0,
                                        .linkBandwidth = 0,
                                        .directPenalty = 1,
                                        .bytesPerChannel = {1e18, 1e18, 1e18}};

/// Fitted in the same way on one Hopper GPU under MPS, at 4 ranks.
constexpr FabricConstants kSharedGpuConstants{.start = 5.5,
                                              .shortStart = 5.4,
                                              .tinyStart = 3,
                                              .hop = {1.05, 1.1, 2.7},
                                              .step = {4, 3.5, 2.5},
                                              .inflation = {2, 8.0 / 7, 1},
                                              .channelBandwidth = {40, 50, 70},
                                              .memoryBandwidth = 5000,
                                              .linkBandwidth = 0,
                                              .directPenalty = 1,
                                              .bytesPerChannel = {8 * kKiB, 16 * kKiB, 32 * kKiB}};

/// Never measured: the shared GPU's constants, with a wire's latency and bandwidth.
constexpr FabricConstants overWires(double latency, double bandwidth, double directPenalty) {
  FabricConstants constants = kSharedGpuConstants;
  for (double& hop : constants.hop) hop += latency;
  constants.memoryBandwidth = 0;
  constants.linkBandwidth = bandwidth;
  constants.directPenalty = directPenalty;
  return constants;
}

/// In the order of Fabric.
inline constexpr std::array kFabricConstants{kCpuConstants, kSharedGpuConstants, overWires(0.7, 240, 1),
                                             overWires(1.5, 12, 2)};

struct NetworkConstants {
  double latency;        ///< Of a hop between hosts, beside the time of its message.
  double message;        ///< What a slot costs its two ends' processors.
  double rankBandwidth;  ///< Of one rank, counting both directions.
  double hostBandwidth;  ///< Of one host in one direction, unless its topology says otherwise; 0 if there is no wire.
  bool takesProcessor;   ///< Whether the rank's thread copies the bytes.
};

/// In the order of Network. Loopback is fitted to `braid bench`; the others are typical of 25 Gb Ethernet and of a
/// 100 Gb NIC for each rank, and have never been measured.
inline constexpr std::array kNetworkConstants{NetworkConstants{}, NetworkConstants{0.5, 7, 6, 0, true},
                                              NetworkConstants{25, 7, 6, 3, true},
                                              NetworkConstants{3, 0.5, 24, 0, false}};

/// What relayed slots in pinned host memory cost a GPU rank. Fitted to `braid bench --hosts` on one Hopper GPU.
struct RelayConstants {
  double latency = 7;  ///< Of a hop: PCIe at both ends, and two proxies.
  double step = 5;     ///< What each step adds, unless the call is short.
  double channel = 3;  ///< What each further channel adds, as a call ends with its slowest.
  PerProtocol<double> channelBandwidth{1.5, 1.5, 8};  ///< Of payload, counting both directions.
  double threadShare = 0.65;  ///< Of a socket's bandwidth that is left when the bytes are in no cache.
  int threads = 2;            ///< Each serves every other channel.
};
constexpr RelayConstants kRelayConstants;

}  // namespace braid
