#include "executor/cuda/resources.hpp"

#include <algorithm>
#include <map>

#include "base/log.hpp"
#include "base/system.hpp"

namespace braid::gpu {
namespace {

/// Long enough for an idle GPU, and short enough that an abort returns within a second.
constexpr std::chrono::milliseconds kTimeToFree{400};

}  // namespace

std::shared_ptr<Resources> Resources::make(const Context& context, Connections connections, const Settings& settings) {
  const SetupScope scope(context);
  return {new Resources(context, std::move(connections), settings), freeInBackground};
}

Resources::Resources(const Context& context, Connections connections, const Settings& settings)
    : context_(context),
      runtime_(Runtime::of(context)),
      connections_(std::move(connections)),
      state_(runtime_),
      order_(context, &state_->device->retiredBlocks, settings.graphMixing) {
  *state_->status = {};
  upload(settings.firstSequence);
}

void Resources::upload(uint64_t firstSequence) const {
  const Machine& machine = connections_.machine;
  LinkTable links(machine, connections_.wiring, connections_.rank, connections_.arenas, firstSequence);
  const auto image = std::make_unique<DeviceState>();
  std::map<const int32_t*, size_t> ringOffsets;
  for (int channel = 0; channel < machine.maxChannels; ++channel) {
    ChannelState& state = image->channels[channel];
    state.seat = connections_.wiring.seat(connections_.rank, channel);
    const size_t offset = ringOffsets.try_emplace(state.seat.ring, ringOffsets.size() * machine.ranks).first->second;
    if (offset + machine.ranks > image->rings.size()) fail(ncclInternalError, "the rings do not fit their table");
    std::copy_n(state.seat.ring, machine.ranks, &image->rings[offset]);
    state.seat.ring = state_->device->rings.data() + offset;

    for (const Direction direction : {Direction::out, Direction::in}) {
      for (const Route route : {Route::mesh, Route::fan, Route::ring, Route::tree}) {
        if (machine.routes[indexOf(route)].channels == 0) continue;
        std::ranges::copy(links.ports(route, channel, direction), &state.links[indexOf(direction)][firstPortOf(route)]);
      }
      if (channel >= machine.routes[indexOf(Route::pair)].channels) continue;
      for (int peer = 0; peer < machine.ranks; ++peer) {
        image->pairLinks.at(pairIndex(peer, direction) + channel) = links.ports(Route::pair, channel, direction)[peer];
      }
    }
  }
  const Stream stream = makeStream();
  check(
      cudaMemcpyAsync(state_->device, image.get(), offsetof(DeviceState, stash), cudaMemcpyHostToDevice, stream.get()),
      "upload the links");
  check(cudaStreamSynchronize(stream.get()), "upload the links");
}

void Resources::freeInBackground(Resources* resources) {
  const auto free = [resources] {
    std::promise<void> freed = std::move(resources->freed_);
    try {
      const SetupScope scope(resources->context_);
      resources->order_.awaitIdle();
      delete resources;
    } catch (const std::exception& error) {
      log::info(log::kAlloc, "leaving a communicator's GPU memory to the end of the process: {}", error.what());
    }
    freed.set_value();
  };
  try {
    startThread("braid-free", free).detach();
  } catch (const std::exception& error) {
    log::warn("cannot free a communicator's GPU memory: {}", error.what());
  }
}

void Resources::release(std::shared_ptr<Resources> resources) {
  const std::future<void> freed = resources->freed_.get_future();
  const bool isLast = resources.use_count() == 1;
  resources.reset();
  if (isLast) freed.wait_for(kTimeToFree);
}

void Resources::lendTo(CUgraph graph, const std::shared_ptr<Resources>& resources) {
  using Share = std::shared_ptr<Resources>;
  auto share = std::make_unique<Share>(resources);
  cudaUserObject_t object = nullptr;
  const auto drop = [](void* held) { delete static_cast<Share*>(held); };
  check(cudaUserObjectCreate(&object, share.get(), drop, 1, cudaUserObjectNoDestructorSync), "create a user object");
  std::ignore = share.release();
  const cudaError_t result = cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
  if (result != cudaSuccess) cudaUserObjectRelease(object);
  check(result, "tie the communicator to the graph");
}

}  // namespace braid::gpu
