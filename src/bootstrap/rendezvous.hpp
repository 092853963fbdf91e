// The first meeting of a job's ranks. The process that made the unique id listens; each rank checks in with its own
// listening address, and when all have, is told its successor's.
#pragma once

#include "bootstrap/unique_id.hpp"

namespace braid {

/// Opens a meeting. All open meetings of a process share one socket and one thread, which end with the last of them.
UniqueId openMeeting();

/// Returns the address of rank + 1. If the ranks contradict each other, or one fails or never comes, throws on all.
Address checkIn(const UniqueId& id, int rank, int ranks, const Address& listening, const Patience& patience);

/// Fails the meeting for every rank, as far as it can still be reached, because this one cannot take part.
void callOffMeeting(const UniqueId& id, int rank, int ranks, const Error& cause);

}  // namespace braid
