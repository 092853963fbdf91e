// Whole files, in and out.
#pragma once

#include <string>
#include <string_view>

namespace braid::topology {

/// The first `limit` bytes at most. Throws if the file cannot be read.
std::string readFile(const std::string& path, size_t limit);

/// A regular file keeps its old content unless all of the new one could be written.
void writeFile(const std::string& path, std::string_view content);

/// Whether both exist and are one file.
bool isSameFile(const std::string& left, const std::string& right);

/// With every link followed. Empty if there is no such file.
std::string realPath(const std::string& path);

}  // namespace braid::topology
