// What the fuzzer and the property test do with a file's bytes.
#pragma once

#include <string>

namespace braid::test {

/// Reads a topology, which a graph file may follow after a form feed, and plans over it. Returns false if the input is
/// refused as it should be, with its name. Throws std::logic_error if a property fails:
/// each channel visits each GPU once, no link is overbooked, names stay text, and the dump reads back.
bool exercise(const std::string& input);

}  // namespace braid::test
