#include "comm/window_setup.hpp"

#include "base/log.hpp"
#include "comm/device_comms.hpp"
#include "comm/group.hpp"
#include "comm/nvls_windows.hpp"

namespace braid {
namespace {

/// What each rank contributes to a window's all-gather.
struct WindowOffer {
  WindowPart part;
  uint64_t resourcesHash = 0;
  uint32_t isForDeviceComm = 0;
  uint32_t hasFailed = 0;
  FixedText<160> cause;
};

/// Whether the ranks can no longer all meet, and do not all map each other's memory. Registrations then succeed with a
/// null handle, since programs written for release 0fd8674 count on their success. A device communicator has no
/// null form.
bool mustGoWithoutWindow(Communicator& communicator, bool isForDeviceComm) {
  const Error* cause = communicator.health().failureOrDeparture().get();
  if (cause == nullptr || isForDeviceComm) return false;
  const bool mapsAll = communicator.lifeCycle().isInitialized() && communicator.deviceOrdinal() != Device::kCpu &&
                       communicator.dispatcher().parts.team.size == communicator.ranks();
  if (mapsAll) return false;
  log::warn("rank {} gets a NULL window: {}", communicator.rank(), cause->what());
  return true;
}

/// One rank's side of a registration, from its call to the end of its group.
class WindowSetup {
 public:
  WindowSetup(Communicator& communicator, WindowRequest request)
      : communicator_(communicator), request_(std::move(request)) {}

  /// Adds this rank's part, unless it has been added or cannot be yet. Returns whether the rank has a registry.
  bool add() {
    if (hasAdded_) return true;
    const auto registry = registryOf(communicator_);
    if (!registry) return false;
    hasAdded_ = true;
    try {
      window_ = request_.addPart(*registry);
    } catch (const std::exception&) {
      failure_ = currentError();
    }
    communicator_.windows().add(window_);
    request_.whenAdded(window_.handle);
    return true;
  }

  void run() {
    communicator_.lifeCycle().requireNotSuspended();
    if (mustGoWithoutWindow(communicator_, request_.isForDeviceComm)) return withdraw();
    Health& health = communicator_.health();
    if (!add()) return health.failure().throwIfSet();
    std::optional<Tracer::Span> span;
    if (const auto& tracer = communicator_.dispatcher().tracer)
      span.emplace(*tracer, request_.isForDeviceComm ? "DevCommCreate" : "CommWindowRegister");
    const Health::InMeeting meeting(health, request_.isForDeviceComm ? Meeting::deviceComm : Meeting::window);
    try {
      const Deadline deadline = initDeadline(communicator_.settings(), health.failureOrDeparture());
      std::vector<WindowOffer> offers;
      awaitPeers([&] { offers = gather(deadline); });
      learnParts(offers);
      awaitPeers([&] {
        if (request_.wantsMulticast) bindWindowForNvls(communicator_, window_, deadline);
        if (const auto registry = registryOf(communicator_)) registry->completeWindow(window_.parts, deadline);
        // A fabric handle is good only while its rank holds the memory, so none may return before all have imported.
        if (std::ranges::any_of(window_.parts, [](const WindowPart& part) { return part.fabric.has_value(); }))
          gather(deadline);
      });
      communicator_.windows().complete(window_);
      request_.whenComplete(window_);
      refreshWindowTables(communicator_);
    } catch (const std::exception&) {
      withdraw();
      if (!isDeparture(currentError()) || !mustGoWithoutWindow(communicator_, request_.isForDeviceComm)) throw;
    }
  }

  /// Nobody else could free a device communicator's window, since the user has not seen it.
  void undo(bool hasRun) {
    if (!hasRun && request_.isForDeviceComm) deregister(communicator_, window_.handle);
  }

 private:
  void withdraw() {
    deregister(communicator_, window_.handle);
    request_.whenAdded(nullptr);
  }

  /// Whether the error only says that a rank has departed.
  [[nodiscard]] bool isDeparture(const Error& error) const {
    const Health& health = communicator_.health();
    return error.code() == ncclRemoteError && health.failure().get() == nullptr &&
           health.failureOrDeparture().get() != nullptr;
  }

  /// If this rank gives up a wait, a late peer could still get a window that this rank lacks. So the communicator then
  /// fails. A departure needs no such care: all ranks learn of it, and none registers another window.
  void awaitPeers(const std::function<void()>& wait) {
    try {
      wait();
    } catch (const std::exception&) {
      if (!isDeparture(currentError())) communicator_.health().fail(currentError());
      throw;
    }
  }

  std::vector<WindowOffer> gather(const Deadline& deadline) {
    const WindowOffer own{window_.own, request_.resourcesHash, request_.isForDeviceComm ? 1U : 0U, failure_ ? 1U : 0U,
                          FixedText<160>(failure_ ? failure_->what() : "")};
    Health& health = communicator_.health();
    health.failureOrDeparture().throwIfSet();
    std::vector<WindowOffer> offers;
    const bool hasRing = communicator_.asParent().withRing([&](ControlRing& ring) {
      try {
        offers = ring.allGatherForWindow(own, deadline);
      } catch (const Error& error) {
        // A peer that has all the offers may leave while some are still on their way here. Those get one more second.
        if (!isDeparture(error)) throw;
        try {
          offers = ring.allGatherForWindow(own, Deadline(Seconds(1), &health.failure()));
        } catch (const Error&) {
          throw Error(error);
        }
      }
    });
    if (!hasRing) fail(ncclInvalidUsage, "the communicator has ended");
    return offers;
  }

  void learnParts(std::span<const WindowOffer> offers) {
    if (failure_) throw Error(*failure_);
    for (const WindowOffer& offer : offers) {
      const size_t peer = window_.parts.size();
      if (offer.hasFailed != 0) fail(ncclRemoteError, "rank {} failed: {}", peer, offer.cause.view());
      if ((offer.isForDeviceComm != 0) != request_.isForDeviceComm) {
        fail(ncclInvalidUsage,
             "rank {} and rank {} differ: one registers a window, and the other makes a device communicator",
             communicator_.rank(), peer);
      }
      if (offer.resourcesHash != request_.resourcesHash) {
        fail(ncclInvalidUsage, "rank {} and rank {} ask for device communicators with different barriers or resources",
             communicator_.rank(), peer);
      }
      window_.parts.push_back(offer.part);
    }
    requireEqualNumbers();
  }

  /// A GPU's peers map its part as soon as it is added. After a group that was dropped on one rank alone, they would
  /// put to that part in place of the next, and so on for every later window.
  void requireEqualNumbers() const {
    const auto& parts = window_.parts;
    const auto [least, most] = std::ranges::minmax_element(parts, {}, &WindowPart::number);
    if (least->number == most->number) return;
    const Error error(ncclInvalidUsage,
                      text("rank {} began a window that rank {} did not, as in a group that was refused",
                           most - parts.begin(), least - parts.begin()));
    communicator_.health().conclude(error);
    throw Error(error);
  }

  Communicator& communicator_;
  WindowRequest request_;
  bool hasAdded_ = false;
  Window window_;
  std::optional<Error> failure_;
};

}  // namespace

std::shared_ptr<Registry> registryOf(Communicator& communicator) {
  return communicator.lifeCycle().isInitialized() ? communicator.dispatcher().parts.registry.lock() : nullptr;
}

void registerWindow(Communicator& communicator, WindowRequest request) {
  const auto owner = communicator.shared_from_this();
  // An init decides whether there is a registry, and a suspend or a resume whether it can be used. So those that run in
  // the background end first. One that is in the open group has yet to run, and the setup adds the part after it.
  communicator.backgroundJobs().await();
  const LifeCycle& lifeCycle = communicator.lifeCycle();
  if (!group::isOpen()) lifeCycle.requireNotSuspended();
  const bool isForDeviceComm = request.isForDeviceComm;
  const auto setup = std::make_shared<WindowSetup>(communicator, std::move(request));
  const bool canAddNow = lifeCycle.isInitialized() && !lifeCycle.isSuspended();
  if (canAddNow && (mustGoWithoutWindow(communicator, isForDeviceComm) || !setup->add())) return;
  group::submit({.owner = owner,
                 .run = [setup] { setup->run(); },
                 .undo = [setup](const Error&, bool hasRun) { setup->undo(hasRun); },
                 .alwaysBlocks = true});
}

bool deregister(Communicator& communicator, void* handle) {
  if (communicator.windows().remove(handle)) refreshWindowTablesAfterRemoval(communicator);
  const auto registry = registryOf(communicator);
  return registry && registry->remove(handle);
}

}  // namespace braid
