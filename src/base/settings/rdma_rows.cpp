// The settings table's rows for InfiniBand and RoCE. Most become options of UCX, named as in its latest release.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/settings.hpp"

namespace braid {
namespace {

void setUcxOption(Settings& settings, const char* name, std::string value) {
  settings.network.ucxOptions.emplace_back(name, std::move(value));
}

/// For a variable whose default in NCCL is -1, which some clusters spell out.
void passNumberToUcx(Settings& settings, const char* name, std::string_view value, int most) {
  if (value != "-1") setUcxOption(settings, name, text("{}", parseNumber(value, 0, most)));
}

/// NCCL takes the verbs field, an exponent, and UCX a time from which it works the exponent out again. In both, a
/// timeout beyond the field's range is infinite, as the exponent 0 is.
void setRdmaTimeout(Settings& settings, std::string_view value) {
  constexpr int kInfinite = 32;
  const int exponent = parseNumber(value, 0, 255);
  const double microseconds = std::ldexp(4.096, exponent == 0 ? kInfinite : std::min(exponent, kInfinite));
  setUcxOption(settings, "RC_TIMEOUT", text("{:.3f}us", microseconds));
}

/// UCX makes a queue pair for each path, and spreads a large message over only as many as it has rails.
void setQueuePairs(Settings& settings, std::string_view value) {
  constexpr int kUsualRails = 2;
  constexpr int kMostPaths = 16;
  const int paths = std::min(parseNumber(value, 1, 128), kMostPaths);
  setUcxOption(settings, "IB_NUM_PATHS", text("{}", paths));
  if (paths > kUsualRails) setUcxOption(settings, "MAX_RNDV_RAILS", text("{}", paths));
}

constexpr std::array kRdmaRows{
    SettingRow{"NCCL_IB_HCA", "list", "",
               "The RDMA devices to use, as prefix or prefix:port; = matches whole names, ^ excludes.",
               [](Settings& s, std::string_view value) { s.network.rdmaDevices = NameFilter(value, true); }},
    SettingRow{"NCCL_IB_DISABLE", "0 or 1", "0", "Use no RDMA device.",
               [](Settings& s, std::string_view value) { s.network.rdmaDisabled = parseSwitch(value); }},
    SettingRow{"NCCL_IB_TC", "0 to 255", "", "The traffic class of RDMA packets.",
               [](Settings& s, std::string_view value) { passNumberToUcx(s, "IB_TRAFFIC_CLASS", value, 255); }},
    SettingRow{"NCCL_IB_SL", "0 to 15", "", "The InfiniBand service level.",
               [](Settings& s, std::string_view value) { passNumberToUcx(s, "IB_SL", value, 15); }},
    SettingRow{"NCCL_IB_GID_INDEX", "0 to 255", "", "The port's GID to use, which on RoCE sets version and address.",
               [](Settings& s, std::string_view value) { passNumberToUcx(s, "IB_GID_INDEX", value, 255); }},
    SettingRow{"NCCL_IB_ADDR_RANGE", "text", "", "The subnet of the RoCE address to use; needs UCX 1.18.",
               [](Settings& s, std::string_view value) {
                 if (value.find('/') == std::string_view::npos) fail(ncclInvalidArgument, "expected address/bits");
                 setUcxOption(s, "IB_ROCE_SUBNETS", std::string(value));
               }},
    // UCX has no such option: the index is looked up once the port is known. At 0, UCX's own choice holds.
    SettingRow{"NCCL_IB_PKEY", "0 to 65535", "", "The index of the InfiniBand partition key.",
               [](Settings& s, std::string_view value) {
                 if (value != "0") passNumberToUcx(s, "IB_PKEY_INDEX", value, 65535);
               }},
    SettingRow{"NCCL_IB_TIMEOUT", "0 to 31", "", "RDMA retransmits after 4.096 microseconds times 2 to this power.",
               setRdmaTimeout},
    SettingRow{"NCCL_IB_RETRY_CNT", "count", "", "How often RDMA retransmits; the hardware allows up to 7.",
               [](Settings& s, std::string_view value) {
                 setUcxOption(s, "RC_RETRY_COUNT", text("{}", std::min(parseNumber(value, 0, 255), 7)));
               }},
    SettingRow{"NCCL_IB_QPS_PER_CONNECTION", "1 to 128", "",
               "The queue pairs for each peer and port; up to 16 are used.", setQueuePairs},
    // NCCL treats 1 and 2 alike: it relaxes the order where the verbs library can.
    SettingRow{"NCCL_IB_PCI_RELAXED_ORDERING", "0, 1 or 2", "", "Unless 0, let a NIC reorder its PCIe writes.",
               [](Settings& s, std::string_view value) {
                 setUcxOption(s, "IB_PCI_RELAXED_ORDERING", parseNumber(value, 0, 2) == 0 ? "no" : "try");
               }},
};

}  // namespace

void NetworkSettings::preferTrafficClass(int value) {
  for (const auto& [name, most] : {std::pair{"IB_TRAFFIC_CLASS", 255}, {"IB_SL", 15}}) {
    const bool isSet = std::ranges::count(ucxOptions, name, [](const auto& option) { return option.first; }) > 0;
    if (!isSet && value >= 0 && value <= most) ucxOptions.emplace_back(name, text("{}", value));
  }
}

std::span<const SettingRow> rdmaRows() { return kRdmaRows; }

}  // namespace braid
