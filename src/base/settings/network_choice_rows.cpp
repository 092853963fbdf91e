// The settings table's rows that choose the transport and the paths between hosts.
#include <array>

#include "base/settings.hpp"
#include "base/settings/row.hpp"

namespace braid {
namespace {

NetworkChoice parseNetwork(std::string_view value) {
  if (equalsIgnoringCase(value, "Socket")) return NetworkChoice::tcp;
  if (equalsIgnoringCase(value, "IB")) return NetworkChoice::ib;
  if (equalsIgnoringCase(value, "UCX")) return NetworkChoice::ucx;
  return NetworkChoice::plugin;
}

void applyPlugins(Settings& settings, std::string_view list) {
  std::vector<std::string> plugins;
  for (const std::string_view part : split(list, ',')) {
    // As in NCCL, "none" anywhere in the list turns plugins off.
    if (equalsIgnoringCase(trim(part), "none")) {
      plugins.clear();
      break;
    }
    if (!trim(part).empty()) plugins.emplace_back(trim(part));
  }
  settings.network.plugins = std::move(plugins);
}

constexpr std::array kNetworkChoiceRows{
    SettingRow{"NCCL_NET", "text", "",
               "The transport between hosts: Socket, IB, UCX or a plugin's name. If unset, the best that works.",
               [](Settings& s, std::string_view value) { s.network.choose(value); }},
    SettingRow{"NCCL_NET_PLUGIN", "list", "",
               "The network plugins to try, as files or as the NAME of libnccl-net-NAME.so, or none.", applyPlugins},
    SettingRow{"NCCL_PXN_DISABLE", "0 or 1", "0", "Send an all-to-all's blocks straight to their ranks, across rails.",
               [](Settings& s, std::string_view value) { s.network.pxnDisabled |= parseSwitch(value); }},
    SettingRow{"NCCL_P2P_PXN_LEVEL", "0, 1 or 2", "2", "0 does what NCCL_PXN_DISABLE=1 does.",
               [](Settings& s, std::string_view value) { s.network.pxnDisabled |= parseNumber(value, 0, 2) == 0; }},
};

}  // namespace

void NetworkSettings::choose(std::string_view name) {
  choice = parseNetwork(name);
  if (choice == NetworkChoice::plugin) pluginName = name;
}

void NetworkSettings::prefer(std::string_view name) {
  if (name.empty() || choice != NetworkChoice::automatic) return;
  choose(name);
  if (choice == NetworkChoice::tcp) return;
  if (choice != NetworkChoice::plugin) plugins.emplace();
  choice = NetworkChoice::automatic;
}

std::span<const SettingRow> networkChoiceRows() { return kNetworkChoiceRows; }

}  // namespace braid
