// What the fuzzer and the property test do with a file's bytes.
#pragma once

#include <string>

namespace braid::test {

/// Reads a topology file, which a graph file may follow after a form feed, and plans over it. Returns false if the
/// input is properly refused, with an error that names it. Throws std::logic_error if one of these properties fails:
/// each channel visits each GPU once, no edge is overloaded, names are escaped in the HTML report, and the dump reads
/// back.
bool exercise(const std::string& input);

}  // namespace braid::test
