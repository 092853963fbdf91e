#include "memory/gpu_registry.hpp"

#include "base/log.hpp"

namespace braid::gpu {
namespace {

using Request = PeerService::Request;

}  // namespace

GpuRegistry::GpuRegistry(Home home)
    : home_(std::move(home)), mappings_(home_.context.ordinal, static_cast<int>(home_.peers.size())) {
  // Entry 0 stands for a buffer that a call does not use.
  for (uint16_t entry = kRegisteredBufferRows - 1; entry > 0; --entry) {
    freeEntries_.push_back(entry);
  }
}

void* GpuRegistry::add(const Block& block, std::span<std::byte> buffer, bool isWindow) {
  const std::scoped_lock adding(adding_);
  if (isClosed_) return nullptr;
  const SetupScope scope(home_.context);
  const Request request{.rank = home_.rank,
                        .serial = ++serials_,
                        .window = isWindow ? windows_.fetch_add(1, std::memory_order_relaxed) + 1 : 0};
  void* handle = nullptr;
  bool hasAsked = false;
  try {
    const std::shared_ptr<Registration> registration = open(block, buffer);
    handle = publish(*registration, request, hasAsked);
    const std::scoped_lock lock(mutex_);
    byHandle_[handle] = registration;
    if (registration->isMappedByAll) byStart_.emplace(buffer.data(), registration);
  } catch (const Error& error) {
    log::info(log::kReg, "rank {} will copy calls on {}: {}", home_.rank, static_cast<void*>(buffer.data()),
              error.what());
  }
  if (RegisteredBuffer unused; isWindow && !hasAsked) askPeers(request, {}, nullptr, unused);
  mappings_.countPart(request.window);
  return handle;
}

std::shared_ptr<Registration> GpuRegistry::open(const Block& block, std::span<std::byte> buffer) {
  if (!block) fail(ncclInvalidArgument, "it is not within memory from ncclMemAlloc");
  auto registration = std::make_unique<Registration>(
      Registration{.block = block, .buffer = buffer, .serial = serials_, .lastCall = makeEvent()});
  {
    const std::scoped_lock lock(mutex_);
    if (freeEntries_.empty()) fail(ncclInvalidUsage, "the communicator has as many registrations as it can hold");
    registration->entry = freeEntries_.back();
    freeEntries_.pop_back();
  }
  // Every holder also holds the registry. One may be a graph, which lets go where no CUDA call is allowed.
  return {registration.release(), [this](Registration* last) { countCompletion(last); }};
}

void* GpuRegistry::publish(Registration& registration, Request request, bool& hasAsked) {
  std::byte* start = registration.block.get();
  const auto [memory, bytes] = Allocation::behind(start);
  request.bytes = bytes;
  RegisteredBuffer row;
  if (request.window != 0) {
    const auto [own, stride] = mappings_.map(request, *memory);
    row.window = {.flatBase = stride == 0 ? nullptr : own - stride * home_.rank + (registration.buffer.data() - start),
                  .localRank = home_.rank,
                  .rank = home_.rank,
                  .strideIn4GiB = static_cast<uint32_t>(stride / PeerMappings::kStrideUnit)};
  }
  const Descriptor shared = memory->share();
  hasAsked = true;
  registration.isMappedByAll = askPeers(request, shared, start, row);
  RegisteredBuffer* onGpu = &home_.table[registration.entry];
  uploadNow(onGpu, bytesOf(row));
  if (registration.isMappedByAll) {
    log::info(log::kReg, "rank {} registered {} at {}, and every peer has mapped it", home_.rank,
              formatBytes(registration.buffer.size()), static_cast<void*>(registration.buffer.data()));
  }
  return &onGpu->window;
}

bool GpuRegistry::askPeers(const Request& request, const Descriptor& memory, const std::byte* start,
                           RegisteredBuffer& row) const {
  const Deadline deadline(PeerService::kTimeout);
  std::map<int, Socket> asked;
  size_t mapped = 0;
  const auto attempt = [&](int peer, const auto& part) {
    try {
      part();
    } catch (const Error& error) {
      log::info(log::kReg, "rank {} has not mapped a buffer of rank {}: {}", peer, home_.rank, error.what());
    }
  };
  for (int peer = 0; peer < std::ssize(home_.peers); ++peer) {
    if (peer == home_.rank) continue;
    attempt(peer, [&] {
      Socket socket = PeerService::ask(home_.peers[peer], request, deadline);
      if (!memory) return;
      socket.sendDescriptor(memory, deadline, "its service");
      asked[peer] = std::move(socket);
    });
  }
  for (const auto& each : asked) {
    attempt(each.first, [&] {
      uintptr_t there = 0;
      each.second.receive(writableBytesOf(there), deadline, "its service");
      row.shifts[each.first] = there - reinterpret_cast<uintptr_t>(start);
      ++mapped;
    });
  }
  return mapped + 1 == home_.peers.size();
}

void GpuRegistry::answer(const Request& request, const Socket& peer) {
  if (request.rank < 0 || request.rank >= std::ssize(home_.peers)) fail(ncclInternalError, "no rank {}", request.rank);
  const SetupScope scope(home_.context);
  if (request.kind == Request::Kind::unmap) return mappings_.unmap(request.rank, request.serial);
  try {
    if (request.bytes > 0) {
      const Deadline deadline(PeerService::kTimeout);
      const Allocation memory(peer.receiveDescriptor(deadline, "a peer"));
      peer.send(bytesOf(mappings_.map(request, memory).start), deadline, "a peer");
    }
  } catch (const Error& error) {
    log::info(log::kReg, "rank {} cannot map a buffer of rank {}: {}", home_.rank, request.rank, error.what());
  }
  mappings_.countPart(request.window);
}

void GpuRegistry::awaitWindows(const Deadline& deadline) {
  mappings_.awaitParts(windows_.load(std::memory_order_relaxed), deadline);
}

std::shared_ptr<Registration> GpuRegistry::find(const std::byte* start, uint64_t bytes) const {
  const std::scoped_lock lock(mutex_);
  for (auto entry = byStart_.lower_bound(start); entry != byStart_.end(); ++entry) {
    // Its handle holds it too, so this share is never the last, whose end would need the lock.
    auto registration = entry->second.lock();
    const std::span<std::byte> buffer = registration->buffer;
    if (start + bytes <= buffer.data() + buffer.size()) return registration;
  }
  return nullptr;
}

bool GpuRegistry::remove(void* handle) {
  std::shared_ptr<Registration> removed;
  const std::scoped_lock lock(mutex_);
  auto found = byHandle_.extract(handle);
  if (found.empty()) return false;
  removed = std::move(found.mapped());
  std::erase_if(byStart_, [&](const auto& entry) { return entry.second.lock() == removed; });
  return true;
}

void GpuRegistry::countCompletion(Registration* registration) {
  const std::scoped_lock lock(mutex_);
  completions_.emplace_back(registration);
  home_.service->wake();
}

bool GpuRegistry::tidy() {
  std::unique_lock lock(mutex_);
  auto waiting = std::exchange(completions_, {});
  lock.unlock();
  if (waiting.empty()) return false;
  const SetupScope scope(home_.context);
  bool isUnfinished = false;
  for (auto& registration : waiting) {
    const bool isRunning = driver().cudaEventQuery(registration->lastCall.get()) == cudaErrorNotReady;
    // A kernel that gave up may have left peers at work on the buffer. They unmap it with their communicators.
    const bool gaveUp = loadAcquire(home_.status->abort) != 0 || loadAcquire(home_.status->hasFault) != 0;
    if (!isRunning && !gaveUp) {
      RegisteredBuffer unused;
      askPeers({.kind = Request::Kind::unmap, .rank = home_.rank, .serial = registration->serial}, {}, nullptr, unused);
      mappings_.unmap(home_.rank, registration->serial);
    }
    const std::scoped_lock again(mutex_);
    isUnfinished |= isRunning;
    isRunning ? completions_.push_back(std::move(registration)) : freeEntries_.push_back(registration->entry);
  }
  return isUnfinished;
}

void GpuRegistry::close() {
  const std::scoped_lock adding(adding_);
  isClosed_ = true;
  std::unique_lock lock(mutex_);
  byStart_.clear();
  auto held = std::exchange(byHandle_, {});
  lock.unlock();
  held.clear();
  lock.lock();
  const auto retired = std::exchange(completions_, {});
  lock.unlock();
  mappings_.clear();
}

}  // namespace braid::gpu
