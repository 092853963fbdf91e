// The first meeting of a job's ranks. The process that made the unique id listens; each rank checks in with its own
// contact, and when all have, is told its successor's.
#pragma once

#include "bootstrap/unique_id.hpp"

namespace braid {

/// Opens a meeting. All open meetings of a process share one gate and one thread, which end with the last of them.
UniqueId startRoot();

/// The id of a meeting that rank 0 opens when it checks in, and that the others wait for. Ranks that give the same
/// arguments get ids for the same meeting. `purpose` tells apart meetings at one place.
UniqueId fixedRoot(const HostAndPort& place, const NetworkSettings& settings, std::string_view purpose);

/// The meeting at NCCL_COMM_ID if that is set, and else a new one.
UniqueId makeUniqueId();

/// Returns the contact of rank + 1. If the ranks contradict each other, or one fails or never comes, throws on all.
AddressList checkIn(const UniqueId& id, int rank, int ranks, const AddressList& listening, const Deadline& deadline);

/// Fails the meeting for every rank, as far as it can still be reached, because this one cannot take part.
void cancelRoot(const UniqueId& id, int rank, int ranks, const Error& cause);

}  // namespace braid
