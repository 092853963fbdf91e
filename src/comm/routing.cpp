#include "comm/routing.hpp"

namespace braid {

Routing chooseRouting(const RoutingRequest& /*request*/) { return {}; }

}  // namespace braid
