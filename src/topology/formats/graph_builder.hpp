// From the elements of a topology file to devices and links.
#pragma once

#include "topology/formats/xml.hpp"
#include "topology/search/graph.hpp"

namespace braid::topology {

/// Missing facts get defaults. Throws, with the file and line, for a value that makes no sense.
Graph buildGraph(const XmlElement& system);

}  // namespace braid::topology
