#include "topology/formats/topology_file.hpp"

#include <algorithm>
#include <array>
#include <charconv>

namespace braid::topology {
namespace {

/// Each element, and one that may hold it.
constexpr std::array<std::pair<std::string_view, std::string_view>, 10> kPlaces{{{"cpu", "system"},
                                                                                 {"pci", "cpu"},
                                                                                 {"pci", "pci"},
                                                                                 {"gpu", "pci"},
                                                                                 {"nvlink", "gpu"},
                                                                                 {"c2c", "gpu"},
                                                                                 {"pcilink", "pci"},
                                                                                 {"nic", "pci"},
                                                                                 {"nic", "cpu"},
                                                                                 {"net", "nic"}}};

void respellBusId(XmlElement& element, std::string_view key) {
  const std::string_view given = element.get(key);
  if (given.empty()) return;
  const auto busId = parseBusId(given);
  if (!busId) {
    element.reject(
        text("<{}> has {}=\"{}\"; expected a bus id such as 0000:1a:00.0", element.name, key, printable(given)));
  }
  // NCCL knows an unseen NVSwitch by the exact text, whose digits are all f.
  element.set(key, given.starts_with("fffffff:") ? std::string(given) : formatBusId(*busId));
}

void respell(XmlElement& element) {
  respellBusId(element, element.name == "pci" ? "busid" : "target");
  for (auto& [key, value] : element.attributes) {
    if (key == "class" || key == "tclass") {
      value = std::string(trim(value));
      std::ranges::replace(value, 'X', 'x');
    }
    if (key == "link_speed" && parseLinkSpeed(value) > 0) value = formatLinkSpeed(parseLinkSpeed(value));
    if (key == "link_width" && (value.starts_with('x') || value.starts_with('X'))) value.erase(0, 1);
  }
}

void tidy(XmlElement& parent, std::vector<std::string>& warnings) {
  constexpr size_t kMostWarnings = 20;
  parent.children.remove_if([&](const XmlElement& child) {
    std::string_view proper;
    for (const auto& [name, holder] : kPlaces) {
      if (name != child.name) continue;
      if (holder == parent.name) return false;
      if (proper.empty()) proper = holder;
    }
    if (!proper.empty() && warnings.size() < kMostWarnings) {
      warnings.push_back(child.locate(
          text("<{}> is skipped, since it belongs in <{}> and not in <{}>", child.name, proper, parent.name)));
    }
    return true;
  });
  for (XmlElement& child : parent.children) {
    respell(child);
    tidy(child, warnings);
  }
}

}  // namespace

std::optional<uint64_t> parseBusId(std::string_view busId) {
  std::string digits;
  for (const char letter : busId) {
    if (letter != ':' && letter != '.') digits += letter;
  }
  uint64_t number = 0;
  const auto [end, problem] = std::from_chars(digits.data(), digits.data() + digits.size(), number, 16);
  if (problem != std::errc{} || end != digits.data() + digits.size()) return std::nullopt;
  return number;
}

std::string formatBusId(uint64_t busId) {
  return text("{:04x}:{:02x}:{:02x}.{:x}", busId >> 20, (busId >> 12) & 0xff, (busId >> 4) & 0xff, busId & 0xf);
}

double parseLinkSpeed(std::string_view speed) {
  speed = trim(speed);
  double rate = 0;
  std::from_chars(speed.data(), speed.data() + speed.size(), rate, std::chars_format::fixed);
  constexpr std::array kRates{2.5, 5.0, 8.0, 16.0, 32.0, 64.0};
  return std::ranges::find(kRates, rate) != kRates.end() ? rate : 0;
}

std::string formatLinkSpeed(double gigatransfers) { return text("{:.1f} GT/s PCIe", gigatransfers); }

XmlElement parseTopology(std::string content, const std::string& file, std::vector<std::string>& warnings) {
  XmlElement system = parseXml(std::move(content), file, "system");
  tidy(system, warnings);
  return system;
}

bool describesGpus(const XmlElement& system) {
  bool described = false;
  forEachElement(system, [&](const XmlElement& element) { described |= element.name == "gpu" && element.has("sm"); });
  return described;
}

void pruneUnused(XmlElement& system) {
  for (XmlElement& child : system.children) pruneUnused(child);
  system.children.remove_if([](const XmlElement& child) {
    if (child.name == "gpu") return !child.has("rank");
    if (child.name != "cpu" && child.name != "pci" && child.name != "nic") return false;
    return std::ranges::all_of(child.children, [](const XmlElement& inner) { return inner.name == "pcilink"; });
  });
}

std::string formatTopology(XmlElement system) {
  system.set("version", "1");
  int cpus = 0;
  int unnamed = 0;
  forEachElement(system, [&](XmlElement& element) {
    if (element.name == "cpu") element.setIfMissing("numaid", std::to_string(cpus++));
    if (element.name != "pci") return;
    constexpr uint64_t kMadeUpDomain = 0xfffe00000;
    if (!element.has("busid")) element.set("busid", formatBusId(kMadeUpDomain + (uint64_t(++unnamed) << 4)));
    if (element.hasChild("gpu")) element.setIfMissing("class", "0x030200");
    if (element.hasChild("nic")) element.setIfMissing("class", "0x020000");
    if (element.hasChild("pci")) element.setIfMissing("class", "0x060400");
    element.setIfMissing("link_speed", "");
    element.setIfMissing("link_width", "0");
  });
  return formatXml(system);
}

}  // namespace braid::topology
