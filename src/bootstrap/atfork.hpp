// An atfork handler that keeps Braid's sockets out of forked children. If a child such as a data loader held a copy of
// a socket, the connection would stay open when the parent died, and peers would not notice the death.
#pragma once

#include <atomic>

namespace braid {

/// Rises in each forked child, once closeInChildren() has been called. It tells a child from its parent without a
/// system call. Accesses are relaxed: it changes only while the child has a single thread.
inline std::atomic<unsigned> forkDepth{0};

/// In every child forked from now on, `descriptor` refers to /dev/null. Any thread may call this function and the next.
void closeInChildren(int descriptor);
/// Undoes closeInChildren(). Call it before closing the descriptor, whose number may then be reused.
void forgetInChildren(int descriptor);

}  // namespace braid
