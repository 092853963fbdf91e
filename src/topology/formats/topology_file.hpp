// The spellings of NCCL's topology file: bus ids, link speeds, and what NCCL needs to read one back.
#pragma once

#include "topology/formats/xml.hpp"

namespace braid::topology {

/// A bus id's hexadecimal digits, read as one number.
std::optional<uint64_t> parseBusId(std::string_view busId);
std::string formatBusId(uint64_t busId);

/// The transfer rate, in GT/s, of a PCIe generation that `speed` names; else 0.
double parseLinkSpeed(std::string_view speed);
std::string formatLinkSpeed(double gigatransfers);

/// Reads a file's text, giving bus ids, classes and speeds one spelling each. Elements that are unknown, or out of
/// place, are dropped as NCCL drops them; `warnings` tells of the latter.
XmlElement parseTopology(std::string content, const std::string& file, std::vector<std::string>& warnings);

/// Whether the file describes its GPUs, and does not just hint at where they are.
bool describesGpus(const XmlElement& system);

/// Drops the GPUs that have no rank, and then every branch with neither a GPU nor a port.
void pruneUnused(XmlElement& system);

/// The text of the file, with defaults for the attributes that NCCL insists on.
std::string formatTopology(XmlElement system);

}  // namespace braid::topology
