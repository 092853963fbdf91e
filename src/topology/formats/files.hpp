// Reads and writes whole files. Failures are thrown as ncclInvalidArgument, since the user named the file.
#pragma once

#include <string>

namespace braid::topology {

/// Returns the file's content, cut off after `limit` bytes.
std::string readFile(const std::string& path, size_t limit);

/// Replaces a regular file atomically, so it keeps its old content unless all of the new content could be written.
void writeFile(const std::string& path, const std::string& content);

/// Whether both paths exist and lead to the same file.
bool isSameFile(const std::string& left, const std::string& right);

}  // namespace braid::topology
