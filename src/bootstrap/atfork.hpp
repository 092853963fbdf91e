// Keeps descriptors out of forked children. A data loader's copy of a socket would hide its parent's death from peers.
#pragma once

namespace braid {

/// In a child forked from now on, the number refers to /dev/null. Any thread may call both.
void closeInChildren(int descriptor);
/// Call it before the descriptor is closed.
void forgetInChildren(int descriptor);

}  // namespace braid
