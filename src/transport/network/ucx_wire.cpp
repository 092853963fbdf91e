// Frames as UCX's active messages: the frame is the message's header, and a large payload goes by rendezvous from slot
// to slot. The two ends swap their workers' addresses over a socket from the dialer, which then stays open so that
// each notices the other's end.
#include "transport/network/ucx_wire.hpp"

#include <cstring>

#include "bootstrap/interfaces.hpp"
#include "transport/network/ucx_context.hpp"

namespace braid {
namespace {

constexpr unsigned kMessageId = 0;
constexpr uint32_t kMaxAddressBytes = 8 * kKiB;

struct Envelope {
  uint64_t pass;  ///< UCX lets anyone connect, so each message shows that it belongs to the job.
  int64_t sender;
  Frame frame;
};

class UcxWire : public Wire {
 public:
  UcxWire(Owner& owner, const ProxyParts& parts, const Proxy::Hooks& hooks)
      : owner_(owner),
        parts_(parts),
        hooks_(hooks),
        api_(parts.ucx->context().api),
        pass_(hashOf(bytesOf(parts.secret), 0)),
        peers_(parts.paths.size()) {
    // Registering all slots once leaves nothing to UCX's cache, which has no hooks to keep it true.
    if (parts.ucx->usesRdma()) {
      lines_ = registered(parts.lines.get(), parts.links->lineBytes(), SlotMemory::host);
      bulk_ = registered(parts.bulk.get(), parts.links->bulkBytes(), parts.bulkKind);
    }
    const ucp_worker_params_t wanted{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_h worker = nullptr;
    api_.check(api_.ucp_worker_create(parts.ucx->context().handle.get(), &wanted, &worker), "make a worker");
    worker_ = {worker, api_.ucp_worker_destroy};
    api_.check(api_.ucp_worker_get_efd(worker, &events_), "give its event descriptor");
    const ucp_am_handler_param_t handler{.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                       UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                                       UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                         .id = kMessageId,
                                         .flags = UCP_AM_FLAG_WHOLE_MSG,
                                         .cb = onMessage,
                                         .arg = this};
    api_.check(api_.ucp_worker_set_am_recv_handler(worker, &handler), "take messages");
  }
  UcxWire(const UcxWire&) = delete;
  UcxWire& operator=(const UcxWire&) = delete;

  ~UcxWire() override {
    for (Peer& peer : peers_) closeEndpoint(peer);
    // A forced close completes all that was under way, if only with an error.
    for (const Deadline deadline(Seconds(0.1)); !operations_.empty() && !deadline.expired(); reap()) {
      api_.ucp_worker_progress(worker_.get());
    }
    for (const Operation& operation : operations_) api_.ucp_request_free(operation.request);
  }

  void adopt(int rank, int /*stripe*/, Socket socket) override {
    ucp_address_t* address = nullptr;
    size_t length = 0;
    api_.check(api_.ucp_worker_get_address(worker_.get(), &address, &length), "give its address");
    const auto announced = static_cast<uint32_t>(length);
    std::vector<std::byte> words(sizeof announced + length);
    std::memcpy(words.data(), &announced, sizeof announced);
    std::memcpy(&words[sizeof announced], address, length);
    api_.ucp_worker_release_address(worker_.get(), address);
    if (length > kMaxAddressBytes) fail(ncclSystemError, "UCX's address has {} bytes; name fewer devices", length);
    // A new connection has room for that. If it has ended, reading will tell.
    std::ignore = socket.sendSome(words);
    peers_[rank].socket = std::move(socket);
    open_.push_back(rank);
  }

  void send(std::span<const NetworkLinks::Parcel> parcels, const std::byte* source) override {
    const NetworkLinks::Parcel& last = parcels.back();
    Peer& peer = peers_[last.peer];
    if (peer.isAbandoned) return;
    if (source != nullptr && source != last.payload.data())
      std::copy_n(source, last.payload.size(), last.payload.data());
    if (peer.endpoint != nullptr) {
      for (const NetworkLinks::Parcel& parcel : parcels) post(parcel);
      return;
    }
    if (peer.waiting.empty()) owner_.connect(last.peer, 0);
    peer.waiting.insert(peer.waiting.end(), parcels.begin(), parcels.end());
    waiting_ += parcels.size();
  }

  void abandon(int rank) override {
    peers_[rank].isAbandoned = true;
    waiting_ -= std::exchange(peers_[rank].waiting, {}).size();
  }

  bool progress() override {
    constexpr uint32_t kPassesForEachPoll = 64;
    bool moved = api_.ucp_worker_progress(worker_.get()) != 0;
    moved |= reap();
    if (waiting_ > 0 || std::exchange(hasSlept_, false) || ++passes_ % kPassesForEachPoll == 0) moved |= hearSockets();
    nonsense_.throwIfSet();
    return moved;
  }

  [[nodiscard]] bool isFlushed() const override {
    return waiting_ == 0 && std::ranges::none_of(operations_, [&](const Operation& each) { return isSending(each); });
  }

  [[nodiscard]] bool hasBacklog(int peer) const override {
    return !peers_[peer].waiting.empty() || std::ranges::any_of(operations_, [&](const Operation& each) {
      return each.peer == peer && isSending(each);
    });
  }

  bool watch(std::vector<pollfd>& watched) override {
    hasSlept_ = true;
    for (const int rank : open_) watched.push_back(peers_[rank].socket.readable());
    watched.push_back({events_, POLLIN, 0});
    const ucs_status_t status = api_.ucp_worker_arm(worker_.get());
    if (status != UCS_ERR_BUSY) api_.check(status, "prepare to wait");
    return status == UCS_OK;
  }

  size_t finish() override {
    const ucp_request_param_t plain{};
    for (const int rank : std::exchange(isFinishing_, true) ? std::vector<int>() : open_) {
      if (peers_[rank].endpoint == nullptr) continue;
      track(api_.ucp_ep_flush_nbx(peers_[rank].endpoint, &plain), {.kind = Operation::Kind::other, .peer = rank});
    }
    return std::ranges::count_if(operations_, [&](const Operation& each) { return !peers_[each.peer].isAbandoned; });
  }

 private:
  struct Peer {
    Socket socket;
    std::vector<std::byte> address;  ///< With its length in front.
    ucp_ep_h endpoint = nullptr;
    std::vector<NetworkLinks::Parcel> waiting;
    ucs_status_t status = UCS_OK;
    bool isAbandoned = false;
  };

  struct Operation {
    enum class Kind : uint8_t { send, receive, other };

    Kind kind;
    int peer;
    std::unique_ptr<Envelope> envelope;  ///< UCX may read it until the send has ended.
    void* request = nullptr;
  };

  using Registration = std::shared_ptr<ucp_mem>;

  Registration registered(std::byte* start, size_t bytes, SlotMemory kind) const {
    ucp_context_h context = parts_.ucx->context().handle.get();
    const ucp_mem_map_params_t wanted{.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                      .address = start,
                                      .length = bytes,
                                      .memory_type = typeOf(kind)};
    ucp_mem_h handle = nullptr;
    api_.check(api_.ucp_mem_map(context, &wanted, &handle), text("register {} (see ulimit -l)", formatBytes(bytes)));
    return {handle, [&api = api_, context](ucp_mem_h mapped) { api.ucp_mem_unmap(context, mapped); }};
  }

  static ucs_memory_type_t typeOf(SlotMemory kind) {
    return kind == SlotMemory::host ? UCS_MEMORY_TYPE_HOST : UCS_MEMORY_TYPE_CUDA;
  }

  [[nodiscard]] bool isSending(const Operation& operation) const {
    return operation.kind == Operation::Kind::send && !peers_[operation.peer].isAbandoned;
  }

  static bool isBulk(const Frame& frame) { return frame.bytes > 0 && frame.protocol == indexOf(Protocol::simple); }
  [[nodiscard]] bool liesOnDevice(const Frame& frame) const {
    return isBulk(frame) && parts_.bulkKind == SlotMemory::device;
  }

  [[nodiscard]] ucp_request_param_t describeSlot(const Frame& frame) const {
    ucp_request_param_t slot{};
    slot.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    slot.memory_type = typeOf(liesOnDevice(frame) ? SlotMemory::device : SlotMemory::host);
    slot.memh = (isBulk(frame) ? bulk_ : lines_).get();
    if (slot.memh != nullptr && frame.bytes > 0) slot.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    return slot;
  }

  void post(const NetworkLinks::Parcel& parcel) {
    auto envelope = spare_ ? std::move(spare_) : std::make_unique<Envelope>();
    *envelope = {pass_, parts_.rank, parcel.frame};
    ucp_request_param_t slot = describeSlot(parcel.frame);
    if (liesOnDevice(parcel.frame) || (isBulk(parcel.frame) && parts_.paths[parcel.peer].hasDeviceSlots)) {
      // An eager message would need a CUDA copy, which can wait for the very kernel that waits for it.
      slot.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
      slot.flags = UCP_AM_SEND_FLAG_RNDV;
    }
    void* request = api_.ucp_am_send_nbx(peers_[parcel.peer].endpoint, kMessageId, envelope.get(), sizeof(Envelope),
                                         parcel.payload.data(), parcel.payload.size(), &slot);
    track(request, {Operation::Kind::send, parcel.peer, std::move(envelope)});
  }

  void track(void* request, Operation operation) {
    if (!UCS_PTR_IS_PTR(request)) return conclude(operation, UCS_PTR_STATUS(request));
    operation.request = request;
    operations_.push_back(std::move(operation));
  }

  void conclude(Operation& operation, ucs_status_t status) {
    if (status != UCS_OK) {
      peers_[operation.peer].status = status;
      abandon(operation.peer);
    } else if (operation.kind == Operation::Kind::receive) {
      if (liesOnDevice(operation.envelope->frame) && hooks_.flushDeviceWrites) hooks_.flushDeviceWrites();
      parts_.links->deliver(operation.envelope->frame);
    }
    if (operation.envelope) spare_ = std::move(operation.envelope);
  }

  bool reap() {
    return 0 < std::erase_if(operations_, [&](Operation& operation) {
             const ucs_status_t status = api_.ucp_request_check_status(operation.request);
             if (status == UCS_INPROGRESS) return false;
             api_.ucp_request_free(operation.request);
             conclude(operation, status);
             return true;
           });
  }

  static ucs_status_t onMessage(void* self, const void* header, size_t headerBytes, void* data, size_t bytes,
                                const ucp_am_recv_param_t* how) {
    auto& wire = *static_cast<UcxWire*>(self);
    Envelope envelope{};
    if (headerBytes == sizeof envelope) std::memcpy(&envelope, header, sizeof envelope);
    if (headerBytes != sizeof envelope || envelope.pass != wire.pass_) return UCS_OK;
    try {
      return wire.receive(envelope, data, bytes, (how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0);
    } catch (const std::exception&) {
      wire.nonsense_.set(currentError());  // No exception may pass through UCX.
      return UCS_OK;
    }
  }

  ucs_status_t receive(const Envelope& envelope, void* data, size_t bytes, bool isRendezvous) {
    const Frame& frame = envelope.frame;
    if (envelope.sender < 0 || envelope.sender >= std::ssize(peers_) || bytes != frame.bytes ||
        (liesOnDevice(frame) && !isRendezvous)) {
      fail(ncclRemoteError, "a malformed message came through UCX");
    }
    const auto sender = static_cast<int>(envelope.sender);
    const std::span<std::byte> landing = parts_.links->admit(sender, frame);
    if (!isRendezvous) {
      std::copy_n(static_cast<const std::byte*>(data), bytes, landing.data());
      parts_.links->deliver(frame);
      return UCS_OK;
    }
    const ucp_request_param_t slot = describeSlot(frame);
    track(api_.ucp_am_recv_data_nbx(worker_.get(), data, landing.data(), bytes, &slot),
          {Operation::Kind::receive, sender, std::make_unique<Envelope>(envelope)});
    return UCS_INPROGRESS;
  }

  bool hearSockets() {
    polled_.clear();
    for (const int rank : open_) polled_.push_back(peers_[rank].socket.readable());
    if (!polled_.empty()) poll(polled_.data(), polled_.size(), 0);
    bool moved = false;
    for (size_t i = 0; i < polled_.size(); ++i) {
      const Peer& peer = peers_[open_[i]];
      if (peer.status == UCS_OK && polled_[i].revents != 0) hear(open_[i]);
      const ucs_status_t status = peer.status;
      const char* mend = status == UCS_ERR_UNREACHABLE ? " (NCCL_NET=Socket does without UCX)" : "";
      if (status != UCS_OK && peer.socket)
        end(open_[i], text("UCX reports: {}{}", api_.ucs_status_string(status), mend));
      moved |= status != UCS_OK || polled_[i].revents != 0;
    }
    std::erase_if(open_, [&](int rank) { return !peers_[rank].socket; });
    return moved;
  }

  void hear(int rank) {
    Peer& peer = peers_[rank];
    std::array<std::byte, kKiB> piece{};
    for (std::optional<size_t> got; (got = peer.socket.receiveSome(piece)) != 0;) {
      if (!got) return end(rank, whyEnded());
      peer.address.insert(peer.address.end(), piece.begin(), piece.begin() + *got);
      uint32_t length = kMaxAddressBytes;
      if (peer.address.size() >= sizeof length) std::memcpy(&length, peer.address.data(), sizeof length);
      if (length == 0 || length > kMaxAddressBytes || peer.address.size() > sizeof length + length) {
        fail(ncclRemoteError, "rank {} sent a malformed address for UCX", rank);
      }
      if (peer.address.size() == sizeof length + length) openEndpoint(rank, &peer.address[sizeof length]);
    }
  }

  void openEndpoint(int rank, const std::byte* address) {
    Peer& peer = peers_[rank];
    ucp_ep_params_t wanted{};
    wanted.field_mask =
        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    wanted.address = reinterpret_cast<const ucp_address_t*>(address);
    wanted.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    wanted.err_handler = {
        [](void* broken, ucp_ep_h, ucs_status_t status) { static_cast<Peer*>(broken)->status = status; }, &peer};
    const ucs_status_t status = api_.ucp_ep_create(worker_.get(), &wanted, &peer.endpoint);
    if (status != UCS_OK) {
      // The peer may have sent all that it had and left, so this is an error only once that peer is needed.
      peer.endpoint = nullptr;
      peer.status = status;
      abandon(rank);
      return;
    }
    waiting_ -= peer.waiting.size();
    for (const NetworkLinks::Parcel& parcel : std::exchange(peer.waiting, {})) post(parcel);
  }

  void closeEndpoint(Peer& peer) {
    if (peer.endpoint == nullptr) return;
    ucp_request_param_t forced{};
    forced.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    forced.flags = UCP_EP_CLOSE_FLAG_FORCE;
    track(api_.ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &forced),
          {.kind = Operation::Kind::other, .peer = static_cast<int>(&peer - peers_.data())});
  }

  /// A peer that closes in good order has had all its messages confirmed, so they are here.
  void end(int rank, const std::string& cause) {
    while (api_.ucp_worker_progress(worker_.get()) != 0) reap();
    reap();
    abandon(rank);
    closeEndpoint(peers_[rank]);
    peers_[rank].socket = {};
    owner_.disconnected(rank, cause);
  }

  Owner& owner_;
  const ProxyParts& parts_;
  const Proxy::Hooks& hooks_;
  const UcxFunctions& api_;
  uint64_t pass_;
  std::vector<Peer> peers_;
  std::vector<int> open_;
  std::vector<pollfd> polled_;
  std::vector<Operation> operations_;
  std::unique_ptr<Envelope> spare_;
  size_t waiting_ = 0;  ///< Parcels for peers that have no endpoint yet.
  uint32_t passes_ = 0;
  bool hasSlept_ = false;
  bool isFinishing_ = false;
  FirstError nonsense_;
  Registration lines_;
  Registration bulk_;
  int events_ = -1;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, nullptr};  ///< Last, so that it ends first.
};

}  // namespace

std::unique_ptr<Wire> makeUcxWire(Wire::Owner& owner, const ProxyParts& parts, const Proxy::Hooks& hooks) {
  return std::make_unique<UcxWire>(owner, parts, hooks);
}

}  // namespace braid
