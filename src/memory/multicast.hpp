// One rank's end of a CUDA multicast object, as the code that connects the ranks sees it
// (comm/init/multicast_team.hpp). A step may begin only once all ranks have ended the one before, and throws if it
// fails.
#pragma once

#include <memory>

#include "memory/window.hpp"

namespace braid {

class Multicast {
 public:
  virtual ~Multicast() = default;

  /// Of the memory that this rank will bind.
  [[nodiscard]] virtual size_t bytes() const = 0;
  /// The first rank makes the object, with room for the most that any rank binds.
  virtual MemoryHandle create(size_t mostBytes) = 0;
  /// Every rank adds its GPU to that object.
  virtual void join(const MemoryHandle& object, size_t mostBytes) = 0;
  /// Binds the rank's memory, and maps the object. CUDA would block here for as long as a rank has not joined.
  virtual void bind() = 0;
};

/// What a GPU's Registry can do for NVLS. All ranks must offer it their windows in the same order.
class MulticastWindows {
 public:
  virtual ~MulticastWindows() = default;

  /// An object that has yet to be connected, over the allocation that holds this rank's part. Throws if there is no
  /// such window.
  virtual std::shared_ptr<Multicast> makeMulticast(void* handle) = 0;
  /// Gives the window the object that was last made, once that is connected, and a multicast address if it can have
  /// one.
  virtual void adoptMulticast(Window& window, const std::shared_ptr<Multicast>& object) = 0;
};

/// The multicast memory that holds a communicator's slots and flags for NVLS.
class NvlsMemory {
 public:
  virtual ~NvlsMemory() = default;

  /// Allocates the rank's copy, and returns the object to connect.
  virtual Multicast& allocate() = 0;
  /// Of the rank's copy.
  [[nodiscard]] virtual size_t bytes() const = 0;
  /// Sums a few words of all ranks through the switch, and stores the sums on all ranks.
  virtual void runTrial() = 0;
  /// Throws unless every rank's sums have arrived here, and are right.
  virtual void checkTrial() const = 0;

  /// For a suspend: frees the rank's copy and its share of the object, unless it has already. The addresses stay.
  virtual void release() = 0;
  /// For a resume: allocates the copy again, with the flags that it had, and returns the object to connect anew.
  virtual Multicast& restore() = 0;
};

}  // namespace braid
