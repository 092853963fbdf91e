// A setup is work that may wait for other ranks, such as an init, a split or a finalize. For a non-blocking
// communicator it runs in the background. Otherwise it runs at the end of its group. Either way one communicator's
// setups run in the order of the calls, after the shrink or grow that makes it. Different communicators' run side by
// side, since one thread's ranks may wait for each other.
#pragma once

#include "comm/communicator.hpp"

namespace braid {

struct Setup {
  /// The communicator whose state shows the work's progress and errors.
  std::shared_ptr<Communicator> owner;
  std::function<void()> run;
  /// Takes back a handle that the setup has stored. For a blocking setup, it is called if any blocking setup in its
  /// batch fails. It is also called for a setup that will never run, and must then tell the ranks that would wait for
  /// it.
  std::function<void(const Error& cause, bool hasRun)> undo = [](const Error&, bool) {};
  /// The communicator that the setup makes, if that is not the owner and the caller has its handle already.
  std::shared_ptr<Communicator> child;
  bool alwaysBlocks = false;   ///< Whether it blocks even if its owner is non-blocking.
  bool precedesCalls = false;  ///< Whether it ends before the rest of its group begins. Such a setup must block.
  bool followsCalls = false;   ///< Whether it runs after its group's collectives and transfers.

  [[nodiscard]] bool blocks() const { return alwaysBlocks || owner->config().blocking; }
};

/// Runs some of a group's setups.
class SetupBatch {
 public:
  explicit SetupBatch(std::span<const Setup> setups);
  SetupBatch(const SetupBatch&) = delete;
  SetupBatch& operator=(const SetupBatch&) = delete;

  /// Starts them all on other threads, so that this one can do something else before finish().
  void start() { startChains(false); }
  /// Must be called once. It waits for the blocking setups, and if any has failed undoes them all and throws. Returns
  /// whether other setups go on in the background.
  bool finish();

 private:
  /// One owner's setups that block, or those that do not, in the order of the calls. All that follow a blocking one
  /// block too, since they would otherwise overtake it.
  struct Chain {
    struct Link {
      Setup setup;
      std::shared_ptr<void> childOnHold;
    };

    std::shared_ptr<Communicator> owner;
    bool blocks = true;
    bool isStarted = false;
    std::shared_ptr<std::vector<Link>> links = std::make_shared<std::vector<Link>>();

    /// Goes on after a failure, since the other ranks count on each call, and then throws the first error.
    void run() const;
  };

  void startChains(bool useThisThread);
  void runBlocking(const Chain& chain);

  std::vector<Chain> chains_;
  std::vector<std::thread> threads_;
  bool isStarted_ = false;
  FirstError failure_;
};

/// Stores the handle now, and clears it if a blocking init fails.
Setup initSetup(const std::shared_ptr<Communicator>& communicator, const JobIds& ids, ncclComm_t* handle);

}  // namespace braid
