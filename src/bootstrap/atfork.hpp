// An atfork handler that keeps Braid's sockets out of forked children. If a child such as a data loader held a copy of
// a socket, the connection would stay open when the parent died, and peers would not notice the death.
#pragma once

namespace braid {

/// In every child forked from now on, `descriptor` refers to /dev/null. Any thread may call this function and the next.
void closeInChildren(int descriptor);
/// Undoes closeInChildren(). Call it before closing the descriptor, whose number may then be reused.
void forgetInChildren(int descriptor);

}  // namespace braid
