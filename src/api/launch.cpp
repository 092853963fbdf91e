// Joining a job that a launcher started.
#include "api/guard.hpp"
#include "bootstrap/launcher.hpp"

using braid::api::guarded;
using braid::api::required;

ncclResult_t braidGetLaunch(braidLaunch_t* launch) {
  return guarded(__func__, [&] { required(launch, "launch") = braid::findLaunch(); });
}

ncclResult_t braidGetLaunchId(ncclUniqueId* id) {
  return guarded(__func__, [&] {
    ncclUniqueId& result = required(id, "id");
    result = braid::nextLaunchRoot().pack();
  });
}
