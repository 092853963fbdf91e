// Work that asynchronous calls have left on a communicator.
#pragma once

namespace braid {

/// Any thread may call it, but not while it holds the communicator: the backlog's own thread needs to.
class AsyncQueue {
 public:
  virtual ~AsyncQueue() = default;

  /// Returns once a blocking call may run, or throws if none may.
  virtual void yield() = 0;
  /// Ends the work and its thread. On a communicator that has failed it waits for no peer. It does not throw.
  virtual void close() = 0;
};

}  // namespace braid
