// What `braid topo`, `braid plan` and `braid doctor` do once their options are parsed.
#pragma once

#include <string>

namespace braid::cli {

/// The options of all three commands, each of which takes some. An empty or zero value was not given.
struct TopologyOptions {
  std::string file;
  bool json = false;
  std::string dump;
  int nodes = 1;
  std::string devices;
  std::string graphFile;
  std::string graphDump;
  std::string page;
  int jobGpus = 0;
};

void showTopology(const TopologyOptions& options);
void showPlan(const TopologyOptions& options);
void showFindings(const TopologyOptions& options);

}  // namespace braid::cli
