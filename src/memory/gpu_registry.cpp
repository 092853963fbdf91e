#include "memory/gpu_registry.hpp"

#include <thread>

#include "base/log.hpp"

namespace braid::gpu {

GpuRegistry::GpuRegistry(Owner owner)
    : owner_(std::move(owner)),
      place_(owner_.team.placeOf(owner_.rank)),
      mappings_(owner_.context.ordinal, owner_.team.size) {
  for (uint16_t entry = kRegisteredBufferRows - 1; entry > 0; --entry) freeEntries_.push_back(entry);
}

void* GpuRegistry::add(const Block& block, std::span<std::byte> buffer) {
  return owner_.handles == HandleKind::descriptor ? add(block, buffer, false).handle : nullptr;
}

Window GpuRegistry::add(const Block& block, std::span<std::byte> buffer, bool isWindow) {
  const std::scoped_lock adding(addMutex_);
  if (isClosed_) return {};
  const SetupScope scope(owner_.context);
  const PeerService::Request request{.rank = place_, .serial = ++serials_, .window = isWindow ? ++windows_ : 0};
  Window added{.rank = owner_.rank, .team = owner_.team};
  bool hasAsked = false;
  try {
    const std::shared_ptr<Registration> registration = create(block, buffer, isWindow);
    if (const std::optional<ForeignMemory>& foreign = registration->foreign) {
      mapOnPeers(*registration,
                 {.kind = PeerService::Request::Kind::mapForeign, .rank = place_, .serial = request.serial},
                 foreign->start(), SendMemory(std::bind_front(&ForeignMemory::sendTo, &*foreign)), {});
      added.handle = &owner_.table[registration->entry].window;
    } else {
      added = publish(*registration, request, hasAsked);
    }
    const std::scoped_lock lock(mutex_);
    byHandle_[added.handle] = registration;
    if (registration->isMappedByAll) byStart_.emplace(buffer.data(), registration);
  } catch (const Error& error) {
    log::info(log::kReg, "rank {} cannot use zero copy on {}: {}", owner_.rank, static_cast<void*>(buffer.data()),
              error.what());
  }
  // The peers wait for this rank's part of a window, so they must hear of it even if there is nothing to map.
  if (isWindow && !hasAsked) askPeers(request);
  mappings_.countPart(request.window);
  added.own.number = request.window;
  return added;
}

std::shared_ptr<Registration> GpuRegistry::create(const Block& block, std::span<std::byte> buffer, bool isWindow) {
  if (!block && isWindow) fail(ncclInvalidArgument, "the buffer is not within memory from ncclMemAlloc");
  auto registration = std::make_unique<Registration>(
      Registration{.block = block, .buffer = buffer, .serial = serials_, .lastCall = makeEvent()});
  if (!block) registration->foreign.emplace(buffer, owner_.allowsLegacy);
  {
    const std::scoped_lock lock(mutex_);
    if (freeEntries_.empty()) fail(ncclInvalidUsage, "the communicator has as many registrations as it can hold");
    registration->entry = freeEntries_.back();
    alive_.insert(registration.get());
    freeEntries_.pop_back();
  }
  // The deleter may use `this`, since whatever holds a registration also holds the registry. It only queues the
  // registration, because the last holder may be a graph's user object, whose destructor must make no CUDA call.
  return {registration.release(), [this](Registration* last) { release(last); }};
}

Window GpuRegistry::publish(Registration& registration, PeerService::Request request, bool& hasAsked) {
  std::byte* start = registration.block.get();
  const Allocation memory(start);
  CUdeviceptr base = 0;
  check(driver().cuMemGetAddressRange(&base, &request.bytes, reinterpret_cast<CUdeviceptr>(start)),
        "measure the memory");
  RegisteredBuffer* onGpu = &owner_.table[registration.entry];
  Window window{.handle = &onGpu->window,
                .buffer = registration.buffer,
                .rank = owner_.rank,
                .team = owner_.team,
                .own = {.bytes = registration.buffer.size(),
                        .serial = registration.serial,
                        .offset = static_cast<uint64_t>(registration.buffer.data() - start)},
                .row = registration.entry};
  RegisteredBuffer row;
  if (owner_.handles == HandleKind::fabric) window.own.fabric = memory.share(HandleKind::fabric).fabric;
  if (request.window != 0) {
    const auto [own, stride] = mappings_.map(request, memory);
    window.stride = stride;
    window.flatStart = stride == 0 ? nullptr : own - stride * place_;
    const size_t units = stride / PeerMappings::kStrideUnit;
    if (units >= std::tuple_size_v<WindowDistances>) fail(ncclInvalidArgument, "its allocation is too large");
    WindowDistances::value_type distances{};
    for (size_t place = 0; place < distances.size(); ++place) distances[place] = static_cast<int32_t>(place * units);
    uploadNow(&(*owner_.distances)[units], bytesOf(distances));
    row.window = {.flatBase = stride == 0 ? nullptr : window.flatStart + window.own.offset,
                  .localRank = place_,
                  .rank = owner_.rank,
                  .strideIn4GiB = static_cast<uint32_t>(units),
                  .distances = (*owner_.distances)[units].data()};
  }
  const Descriptor shared = memory.share();
  hasAsked = true;
  mapOnPeers(registration, request, start, shared, row);
  if (registration.isMappedByAll || window.own.fabric) window.own.allocationBytes = request.bytes;
  return window;
}

template <class Memory>
void GpuRegistry::mapOnPeers(Registration& registration, const PeerService::Request& request, const std::byte* start,
                             const Memory& memory, RegisteredBuffer row) {
  const auto addresses = askPeers(request, memory);
  for (const auto& [peer, address] : addresses) row.shifts[peer] = address - reinterpret_cast<uintptr_t>(start);
  registration.isMappedByAll = addresses.size() + 1 == owner_.peers.size();
  uploadNow(&owner_.table[registration.entry], bytesOf(row));
  if (registration.isMappedByAll && !addresses.empty()) {
    log::info(log::kReg, "rank {} registered {} at {}, and every peer has mapped it", owner_.rank,
              formatBytes(registration.buffer.size()), static_cast<void*>(registration.buffer.data()));
  }
}

std::map<int, uintptr_t> GpuRegistry::askPeers(const PeerService::Request& request, const Descriptor& memory) {
  return askPeers(request, [&](const Socket& peer, const Deadline& deadline) {
    peer.sendDescriptor(memory, deadline, "its service");
  });
}

std::map<int, uintptr_t> GpuRegistry::askPeers(const PeerService::Request& request, const SendMemory& sendMemory) {
  const Deadline deadline(PeerService::kTimeout);
  std::map<int, Socket> asked;
  std::map<int, uintptr_t> addresses;
  const auto attempt = [&](int peer, const auto& part) {
    try {
      part();
    } catch (const Error& error) {
      log::info(log::kReg, "rank {} has not mapped a buffer of rank {}: {}", owner_.team.first + peer, owner_.rank,
                error.what());
    }
  };
  // All requests go out before any reply is awaited, so that the peers map the memory in parallel.
  for (int peer = 0; peer < std::ssize(owner_.peers); ++peer) {
    if (peer == place_) continue;
    attempt(peer, [&] {
      Socket socket = PeerService::ask(owner_.peers[peer], request, deadline);
      if (!sendMemory) return;
      sendMemory(socket, deadline);
      asked[peer] = std::move(socket);
    });
  }
  for (const auto& each : asked) {
    attempt(each.first, [&] {
      uintptr_t there = 0;
      each.second.receive(writableBytesOf(there), deadline, "its service");
      addresses[each.first] = there;
    });
  }
  return addresses;
}

void GpuRegistry::answer(const PeerService::Request& request, const Socket& peer) {
  if (request.rank < 0 || request.rank >= std::ssize(owner_.peers)) fail(ncclInternalError, "no rank {}", request.rank);
  const SetupScope scope(owner_.context);
  if (request.kind == PeerService::Request::Kind::unmap) return mappings_.unmap(request.rank, request.serial);
  if (request.kind == PeerService::Request::Kind::closeLegacy) {
    mappings_.unmap(request.rank, request.serial);
    std::ignore = peer.sendSome(bytesOf(uint8_t{1}));
    return;
  }
  try {
    if (request.kind == PeerService::Request::Kind::mapForeign) {
      const Deadline deadline(PeerService::kTimeout);
      const std::shared_ptr<std::byte> mapped = ForeignMemory::receiveFrom(peer, owner_.context, deadline);
      mappings_.keep(request.rank, request.serial, mapped);
      peer.send(bytesOf(mapped.get()), deadline, "a peer");
    } else if (request.bytes > 0) {
      const Deadline deadline(PeerService::kTimeout);
      const auto map = [&](const Allocation& memory) {
        return request.kind == PeerService::Request::Kind::remap ? mappings_.remap(request.rank, request.serial, memory)
                                                                 : mappings_.map(request, memory).start;
      };
      const std::byte* start = map(Allocation(peer.receiveDescriptor(deadline, "a peer")));
      peer.send(bytesOf(start), deadline, "a peer");
    }
  } catch (const Error& error) {
    log::info(log::kReg, "rank {} cannot map a buffer of rank {}: {}", owner_.rank, owner_.team.first + request.rank,
              error.what());
  }
  mappings_.countPart(request.window);
}

std::optional<Allocation> GpuRegistry::importPart(std::span<const WindowPart> parts, int place) const {
  if (place == place_ || !parts[place].fabric) return std::nullopt;
  return std::make_optional<Allocation>(MemoryHandle{.fabric = parts[place].fabric});
}

void GpuRegistry::completeWindow(std::span<const WindowPart> parts, const Deadline& deadline) {
  parts = parts.subspan(owner_.team.first, owner_.team.size);
  const WindowPart& own = parts[place_];
  if (owner_.handles == HandleKind::descriptor) return mappings_.awaitParts(own.number, deadline);

  const std::scoped_lock adding(addMutex_);
  std::shared_ptr<Registration> registration;  // It is null if this rank has no window, and so needs no parts.
  {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(byHandle_, own.serial, [](const auto& entry) { return entry.second->serial; });
    if (found != byHandle_.end()) (registration = found->second)->byFabric.assign(parts.begin(), parts.end());
  }
  const SetupScope scope(owner_.context);
  for (int place = 0; registration && place < owner_.team.size; ++place) {
    const WindowPart& part = parts[place];
    if (const auto memory = importPart(parts, place))
      mappings_.map({.rank = place, .serial = part.serial, .window = own.number, .bytes = part.allocationBytes},
                    *memory);
  }
  for (int others = 1; others < owner_.team.size; ++others) mappings_.countPart(own.number);
}

Registry::Block GpuRegistry::allocateZeroed(size_t bytes) const {
  const SetupScope scope(owner_.context);
  Block block = allocateShareable(owner_.context, bytes, owner_.handles);
  clearNow(block.get(), bytes);
  return block;
}

void GpuRegistry::upload(void* to, std::span<const std::byte> bytes) const {
  const SetupScope scope(owner_.context);
  uploadNow(to, bytes);
}

std::shared_ptr<Registration> GpuRegistry::findWindow(void* handle, uint64_t serial) const {
  const std::scoped_lock lock(mutex_);
  const auto found = byHandle_.find(handle);
  return found != byHandle_.end() && found->second->serial == serial ? found->second : nullptr;
}

std::shared_ptr<Registration> GpuRegistry::find(const std::byte* start, uint64_t bytes, bool isCaptured) const {
  std::vector<std::shared_ptr<Registration>> foreign;  // Declared first, so that they are dropped after the lock.
  std::unique_lock lock(mutex_);
  for (auto entry = byStart_.lower_bound(start); entry != byStart_.end(); ++entry) {
    // byHandle_ holds the registration too, so this reference is never the last. Dropping the last would call
    // release(), which needs the lock that is held here.
    auto registration = entry->second.lock();
    const std::span<std::byte> buffer = registration->buffer;
    if (start + bytes > buffer.data() + buffer.size()) continue;
    if (!registration->foreign) return registration;
    if (!isCaptured) foreign.push_back(std::move(registration));
  }
  lock.unlock();
  for (const auto& registration : foreign) {
    if (registration->foreign && registration->foreign->isUnchanged(start, bytes)) return registration;
  }
  return nullptr;
}

bool GpuRegistry::remove(void* handle) {
  std::shared_ptr<Registration> removed;  // Declared first, so that it is dropped after the lock.
  std::unique_lock lock(mutex_);
  const auto found = byHandle_.find(handle);
  if (found == byHandle_.end()) return false;
  removed = found->second;
  std::erase_if(byStart_, [&](const auto& entry) { return entry.second.lock() == removed; });
  if (removed->foreign && removed->foreign->isLegacy()) {
    lock.unlock();
    closeOnPeers(*removed);
    lock.lock();
  }
  byHandle_.erase(handle);
  return true;
}

void GpuRegistry::closeOnPeers(const Registration& registration) {
  const Deadline deadline(PeerService::kTimeout);
  const auto giveUp = [&](const std::string& cause) {
    fail(ncclInvalidUsage, "the cudaMalloc memory at {} must not be freed yet, since {}. Deregister it again later",
         static_cast<void*>(registration.buffer.data()), cause);
  };
  const SetupScope scope(owner_.context);
  while (driver().cudaEventQuery(registration.lastCall.get()) == cudaErrorNotReady) {
    if (deadline.expired()) giveUp("a call on it is still running");
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  const PeerService::Request request{
      .kind = PeerService::Request::Kind::closeLegacy, .rank = place_, .serial = registration.serial};
  for (int peer = 0; peer < std::ssize(owner_.peers); ++peer) {
    try {
      uint8_t isClosed = 0;
      if (peer != place_)
        PeerService::ask(owner_.peers[peer], request, deadline)
            .receive(writableBytesOf(isClosed), deadline, "its service");
    } catch (const Error& error) {
      if (deadline.expired())
        giveUp(text("rank {} can close it only once its kernels have ended", owner_.team.first + peer));
      // A remote error means that the peer's communicator, or its process, has ended.
      if (error.code() != ncclRemoteError) giveUp(text("a peer could not be asked to close it: {}", error.what()));
    }
  }
}

void GpuRegistry::release(Registration* registration) {
  const std::scoped_lock lock(mutex_);
  alive_.erase(registration);
  released_.emplace_back(registration);
  owner_.service->wake();
}

bool GpuRegistry::unmapReleased() {
  std::unique_lock lock(mutex_);
  auto waiting = std::exchange(released_, {});
  lock.unlock();
  if (waiting.empty()) return false;
  const SetupScope scope(owner_.context);
  bool isUnfinished = false;
  for (auto& registration : waiting) {
    const bool isRunning = driver().cudaEventQuery(registration->lastCall.get()) == cudaErrorNotReady ||
                           loadAcquire(*owner_.endedPuts) < registration->lastPuts;
    // After an abort or a fault this rank's kernel may have ended while peers still use the buffer. They then keep
    // their mappings until their communicators are freed.
    const bool gaveUp = loadAcquire(owner_.status->abort) != 0 || loadAcquire(owner_.status->hasFault) != 0;
    if (!isRunning && !gaveUp) {
      askPeers({.kind = PeerService::Request::Kind::unmap, .rank = place_, .serial = registration->serial});
      mappings_.unmap(place_, registration->serial);
      for (int place = 0; place < std::ssize(registration->byFabric); ++place)
        mappings_.unmap(place, registration->byFabric[place].serial);
    }
    const std::scoped_lock again(mutex_);
    isUnfinished |= isRunning;
    isRunning ? released_.push_back(std::move(registration)) : freeEntries_.push_back(registration->entry);
  }
  return isUnfinished;
}

void GpuRegistry::shareAgain() {
  std::map<uint64_t, Block> blocks;
  std::vector<std::vector<WindowPart>> windows;
  {
    const std::scoped_lock lock(mutex_);
    for (const Registration* registration : alive_) {
      if (registration->block) blocks[registration->serial] = registration->block;
      windows.push_back(registration->byFabric);
    }
  }
  const SetupScope scope(owner_.context);
  for (const auto& parts : windows) {
    for (int place = 0; place < std::ssize(parts); ++place) {
      try {
        if (const auto memory = importPart(parts, place)) mappings_.remap(place, parts[place].serial, *memory);
      } catch (const Error& error) {
        // That rank may have deregistered and freed its part.
        log::info(log::kReg, "rank {} does not map a window of rank {} again: {}", owner_.rank,
                  owner_.team.first + place, error.what());
      }
    }
  }
  for (const auto& [serial, block] : blocks) {
    const Allocation memory(block.get());
    mappings_.remap(place_, serial, memory);
    const auto mapped = askPeers(
        {.kind = PeerService::Request::Kind::remap, .rank = place_, .serial = serial, .bytes = releasableBytes(block)},
        memory.share());
    for (int peer = 0; peer < std::ssize(owner_.peers); ++peer) {
      if (peer != place_ && !mapped.contains(peer))
        fail(ncclRemoteError, "rank {} has not mapped a registered buffer of rank {} again; see NCCL_DEBUG=REG",
             owner_.team.first + peer, owner_.rank);
    }
  }
}

void GpuRegistry::close() {
  const std::scoped_lock adding(addMutex_);
  isClosed_ = true;
  std::unique_lock lock(mutex_);
  byStart_.clear();
  auto held = std::exchange(byHandle_, {});
  lock.unlock();
  held.clear();  // Calls release(), which takes the lock.
  lock.lock();
  const auto released = std::exchange(released_, {});
  lock.unlock();
  mappings_.clear();
  multicastAddresses_.reset();
}

}  // namespace braid::gpu
