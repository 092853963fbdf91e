#include "topology/formats/topology_file.hpp"

#include <algorithm>

namespace braid::topology {
namespace {

/// The element in which an element of this name usually sits; empty for an unknown name.
std::string_view usualParent(std::string_view name) {
  if (name == "cpu") return "system";
  if (name == "pci") return "cpu";
  if (name == "gpu" || name == "nic" || name == "pcilink") return "pci";
  if (name == "nvlink" || name == "c2c") return "gpu";
  return name == "net" ? "nic" : "";
}

void respellBusId(XmlElement& element, std::string_view key) {
  const std::string_view given = element.get(key);
  if (given.empty()) return;
  const auto busId = parseBusId(given);
  if (!busId) {
    element.reject(
        text("<{}> has {}=\"{}\"; expected a bus id such as 0000:1a:00.0", element.name, key, printable(given)));
  }
  // NCCL recognises an NVSwitch that a virtual machine hides by this exact text, so it must not be normalised.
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

/// Drops the descendants that are unknown or out of place, and normalises the attributes of the rest.
void tidy(XmlElement& parent, std::vector<std::string>& warnings) {
  constexpr size_t kMostWarnings = 20;
  parent.children.remove_if([&](const XmlElement& child) {
    const std::string_view proper = usualParent(child.name);
    const bool isOtherPlace =
        (child.name == "pci" && parent.name == "pci") || (child.name == "nic" && parent.name == "cpu");
    if (proper == parent.name || isOtherPlace) return false;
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
  std::string digits(busId);
  std::erase_if(digits, [](char letter) { return letter == ':' || letter == '.'; });
  return parseNumber<uint64_t>(digits, 16);
}

std::string formatBusId(uint64_t busId) {
  return text("{:04x}:{:02x}:{:02x}.{:x}", busId >> 20, (busId >> 12) & 0xff, (busId >> 4) & 0xff, busId & 0xf);
}

double leadingNumber(std::string_view value) {
  double number = 0;
  std::from_chars(value.begin(), value.end(), number, std::chars_format::fixed);
  return number > 0 && number < 1e9 ? number : 0;
}

double parseLinkSpeed(std::string_view speed) {
  const double rate = leadingNumber(trim(speed));
  return std::ranges::count(kPcieRates, rate) > 0 ? rate : 0;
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
