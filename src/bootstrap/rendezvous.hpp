// The rendezvous: the first step of a communicator's init, in which ranks that know only the unique id find each other.
//
// As in NCCL, the id holds the addresses of the bootstrap root, a server in the process that called ncclGetUniqueId.
// Each rank checks in there with the addresses of a listener of its own. When all have done so, the root tells each
// rank the addresses of the next, which is enough to form the bootstrap ring (control_ring.hpp). The root then ends.
//
//     rank r                          bootstrap root                     rank r + 1
//        |                          1. listens; makes the id                 |
//        |      (the application passes the id to every rank)                |
//   2. opens its listener                   |                       2. opens its listener
//        | --- 3. CheckIn: rank, count, --> | <-------- 3. CheckIn --------- |
//        |        own addresses             |                                |
//        |                          4. waits for all ranks                   |
//        | <-- 5. addresses of r + 1 ------ | --- 5. addresses of r + 2 ---> |
//        |                                                                   |
//        | ------------------ 6. connects: the bootstrap ring -------------> |
//
// If the check-ins contradict each other, or a rank fails or times out, step 5 carries the same error to every rank.
// The root acknowledges step 3, so that a rank can tell a root that has died from one that has yet to start. In a large
// job the root holds only some ranks' connections during step 4, and the other ranks repeat step 3.
//
// ncclCommInitRankScalable has several ids. The first is the root's, and each further one serves as a relay (relay.hpp)
// for an equal share of the ranks. The root then has connections only to the relays and to the first id's share.
//
// A fixed root listens at an address that all ranks know beforehand, from NCCL_COMM_ID or a launcher. Each rank then
// computes the id for itself, rank 0 starts the root just before it checks in, and the others retry until it listens.
#pragma once

#include "bootstrap/unique_id.hpp"

namespace braid {

/// Starts a bootstrap root in this process and returns its id. All such roots of a process share one listener and one
/// thread, which end with the last root.
UniqueId startRoot();
/// As startRoot(), for a split or a shrink. Its ranks learn of a failure through their parent, so the rank that hosts a
/// failed root does not wait for late ranks to ask it.
UniqueId startChildRoot();

/// Computes the id of a fixed root, without starting it. Equal arguments give ids for the same root, and `purpose`
/// tells apart roots that share an address.
UniqueId fixedRoot(const HostAndPort& address, const NetworkSettings& settings, std::string_view purpose);

/// Implements ncclGetUniqueId: the fixed root at NCCL_COMM_ID if that is set, and otherwise a new root.
UniqueId makeUniqueId();

/// Chooses where a rank of ncclCommInitRankScalable checks in. Throws if an id is malformed. Only the first 256 ids are
/// used, and rank i ends the root of any further id i.
JobIds spreadOver(std::span<const ncclUniqueId> ids, int rank, int ranks);

/// The root's process has ended after it recorded this rank. It may have told other ranks of success first.
struct RootLost : Error {
  using Error::Error;
};

/// Steps 3 to 5 for one rank, whose listener is at `addresses`. Returns the addresses of the next rank in the ring.
/// Throws on every rank if the ranks contradict each other, or if one fails or never comes.
AddressList checkIn(const JobIds& ids, int rank, int ranks, const AddressList& addresses, const Deadline& deadline);

/// Called by a rank that has failed before it could check in. Fails the rendezvous on every rank with `cause`, if the
/// root can still be reached.
void cancelRoot(const JobIds& ids, int rank, int ranks, const Error& cause);

/// Ends a root of this process at once, if it has not ended. Ranks that are waiting there are told `cause`, and any
/// others must have another way to learn it.
void stopRoot(const UniqueId& id, const Error& cause);

/// What the other ranks are told of an error that ends `rank`'s set-up. An ncclRemoteError names its culprit already.
std::string blamedOn(int rank, const Error& error);

}  // namespace braid
