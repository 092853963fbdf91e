// The contents of an ncclUniqueId: where the job's bootstrap root listens, and the secret that lets a rank in.
#pragma once

#include <nccl.h>

#include "bootstrap/limits.hpp"
#include "bootstrap/listener.hpp"

namespace braid {

struct UniqueId {
  /// "Braid" in ASCII, then a version that changes whenever ranks of two builds could misread each other.
  static constexpr uint64_t kMagic = 0x4272616964'000007;

  uint64_t magic = kMagic;
  Secret secret{};
  AddressList root;

  [[nodiscard]] ncclUniqueId pack() const {
    static_assert(sizeof(UniqueId) <= sizeof(ncclUniqueId));
    ncclUniqueId packed{};
    std::memcpy(packed.internal, this, sizeof *this);
    return packed;
  }

  static UniqueId unpack(const ncclUniqueId& packed) {
    UniqueId id;
    std::memcpy(writableBytesOf(id).data(), packed.internal, sizeof id);
    if (id.magic != kMagic || !id.root.isValid()) {
      fail(ncclInvalidArgument, "the unique id was not made by ncclGetUniqueId of this version of Braid");
    }
    return id;
  }

  /// A number that identifies the job in logs and orders communicators, without giving the secret away.
  [[nodiscard]] uint64_t label() const { return labelOf(secret); }
};

/// The id that a rank's init uses, and the relay through which it checks in at that id's root, if any (rendezvous.hpp).
struct JobIds {
  struct Relay {
    UniqueId id;
    int index = 0;  ///< Among the ids of ncclCommInitRankScalable.
  };

  JobIds(const UniqueId& only) : id(only) {}  // NOLINT(google-explicit-constructor): most inits have one id.

  UniqueId id;
  std::optional<Relay> relay;
  std::optional<int> share;  ///< How many ranks check in where this one does, unless all do.
};

}  // namespace braid
