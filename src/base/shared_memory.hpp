// Anonymous shared memory (memfd). It has no name, does not count against the size of /dev/shm, and is freed when its
// last user has gone.
#pragma once

#include <cstddef>
#include <memory>

#include "base/descriptor.hpp"

namespace braid {

/// Creates a zeroed memfd, sealed so that no process can shrink it while another has it mapped.
Descriptor createMemoryFile(size_t bytes);

/// Owns a mapping of a whole memory file.
class Mapping {
 public:
  /// Throws unless the file holds exactly `bytes`.
  Mapping(const Descriptor& file, size_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  /// Returns the process's one mapping of the file. N ranks that are threads then need N mappings and not N squared,
  /// and ThreadSanitizer sees their accesses at the same addresses.
  static std::shared_ptr<Mapping> shared(const Descriptor& file, size_t bytes);

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] size_t size() const { return bytes_; }

 private:
  std::byte* data_ = nullptr;
  size_t bytes_;
};

}  // namespace braid
