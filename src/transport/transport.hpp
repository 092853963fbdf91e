// A transport gives a rank an arena that peers can map, and maps theirs.
#pragma once

#include <memory>
#include <string_view>

#include "base/descriptor.hpp"
#include "plan/machine.hpp"

namespace braid {

class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  /// The best that this transport can be; the devices at its ends may make it worse.
  [[nodiscard]] virtual Fabric fabric() const = 0;
  /// Creates this rank's arena, zeroed, and returns the descriptor by which peers attach it.
  virtual Descriptor create(size_t bytes) = 0;
  /// The address of this rank's arena, as its executor sees it.
  [[nodiscard]] virtual std::byte* arena() const = 0;
  /// Maps a peer's arena for this rank's executor. Throws, with the cause, if this transport cannot reach that peer.
  virtual std::byte* attach(int peer, const Descriptor& arena) = 0;
};

/// Shared host memory between CPU ranks.
std::unique_ptr<Transport> makeSharedMemoryTransport();

}  // namespace braid
