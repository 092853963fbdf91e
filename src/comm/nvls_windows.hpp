// Gives a window a multicast object of its own, so that NVLS can run calls on it without copies.
#pragma once

#include "comm/communicator.hpp"

namespace braid {

/// All ranks must call it for each of the user's windows, also those whose handle is null. It
/// does nothing unless the communicator's plan uses NVLS. If a rank cannot bind its part, calls on the window go
/// through the communicator's multicast slots, as on any other memory.
void bindWindowForNvls(Communicator& communicator, Window& window, const Deadline& deadline);

}  // namespace braid
