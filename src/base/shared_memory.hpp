// Anonymous shared memory: it has no name, does not count against /dev/shm, and goes with its last user.
#pragma once

#include <cstddef>
#include <memory>

#include "base/descriptor.hpp"

namespace braid {

/// A zeroed memory file, sealed so that no holder can shrink it under another's mapping.
Descriptor createMemoryFile(size_t bytes);

/// Owns a mapping of a whole memory file.
class Mapping {
 public:
  /// Throws unless the file holds exactly `bytes`.
  Mapping(const Descriptor& file, size_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  /// One mapping for all threads that hold the same file. N thread ranks then need N mappings, not N squared,
  /// and ThreadSanitizer sees their traffic.
  static std::shared_ptr<Mapping> shared(const Descriptor& file, size_t bytes);

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] size_t size() const { return bytes_; }

 private:
  std::byte* data_ = nullptr;
  size_t bytes_;
};

}  // namespace braid
