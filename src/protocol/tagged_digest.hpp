// A send's slots carry its size as their digest. Those of a tagged message also carry a mark, so that its envelope and
// payload never pass for the data of ncclSend, nor that data for them.
#pragma once

#include <cstdint>

namespace braid {

/// It lies above every size, since a buffer has at most 2^48 bytes.
constexpr uint64_t kTaggedMark = uint64_t{1} << 49;

/// The upper half of a word of PeerStatus::waits, for a tagged message's wait for data. See Status::kOneSidedWait.
constexpr uint64_t kTaggedWait = uint64_t{0xaaaaaaab} << 32;

constexpr bool isTaggedDigest(uint64_t digest) { return digest / kTaggedMark == 1; }

}  // namespace braid
