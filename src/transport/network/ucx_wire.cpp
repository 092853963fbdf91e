// The UCX wire. Each frame is an active message, with the frame in its header. A small payload goes in the message.
// Over RDMA a large one is written one-sided, straight from slot to slot, and its message then serves as the flag that
// says so. UCX orders neither puts nor messages, so one flush of the endpoint stands between a batch of puts and their
// flags. A payload that cannot be written, or is too small for that and touches GPU memory, goes by UCX's rendezvous
// protocol.
//
// The two ranks exchange their UCX worker addresses, and where to write (ucx_targets.hpp), over a side channel, a TCP
// connection. It then stays open, so that each rank notices when the other has gone. It also carries receipts, since a
// send that UCX has completed may still be lost. A rank sends one when it falls idle or leaves, and for each slot once
// its peer has asked for them.
#include <cstring>
#include <thread>

#include "bootstrap/interfaces.hpp"
#include "transport/network/network_proxy.hpp"
#include "transport/network/ucx_targets.hpp"

namespace braid {
namespace {

struct MessageHeader {
  uint64_t jobKey;  ///< A hash of the job's secret. UCX lets anyone connect, so every message must carry it.
  int32_t sender;
  uint32_t isWritten;  ///< Whether the payload is in its slot already.
  Frame frame;
};

struct Receipt {
  enum class Kind : uint64_t {  // NOLINT(performance-enum-size): no padding.
    plain,
    request,  ///< Asks for a receipt now, and for each later slot.
    last      ///< Its sender is closing, and takes nothing more.
  };

  Kind kind;
  uint64_t arrived;  ///< The sum of Frame::slotBytes() over all that its sender has received.
};

class UcxWire : public Wire {
 public:
  UcxWire(Owner& owner, const ProxyParts& parts)
      : owner_(owner),
        parts_(parts),
        context_(parts.ucx->context()),
        api_(context_.api),
        jobKey_(hashOf(bytesOf(parts.secret), 0)),
        peers_(parts.paths.size()) {
    // All slots are registered once, here. UCX's registration cache cannot be relied on, since UCX was loaded without
    // the memory hooks that invalidate it.
    const auto scope = context_.enterGpu();
    if (parts.ucx->usesRdma()) lines_ = context_.registered(parts.lines.get(), parts.links->lineBytes(), false);
    bulk_ = context_.registered(parts.bulk.get(), parts.links->bulkBytes(), false);
    if (context_.gpu || !parts.isPoolOnDevice)
      pools_ =
          context_.registered(parts.pools.get(), 2 * parts.links->pool(Direction::in).size(), parts.isPoolOnDevice);
    if (context_.gpu) deviceBulk_ = context_.registered(parts.deviceBulk.get(), parts.links->deviceBytes(), true);
    worker_ = context_.makeWorker(onMessage, this);
    api_.check(api_.ucp_worker_get_efd(worker_.get(), &events_), "give its event descriptor");
  }
  UcxWire(const UcxWire&) = delete;
  UcxWire& operator=(const UcxWire&) = delete;

  ~UcxWire() override {
    // The flush lets UCX finish its own exchanges with the peers, which it does not always survive being cut short.
    const ucp_request_param_t plain{};
    for (const int rank : open_) {
      if (peers_[rank].endpoint == nullptr) continue;
      track(api_.ucp_ep_flush_nbx(peers_[rank].endpoint, &plain), {.kind = Operation::Kind::other, .peer = rank});
    }
    finishOperations(Seconds(0.15));
    for (const int rank : open_) sendReceipt(rank, Receipt::Kind::last);
    // A forced close completes all outstanding operations, if only with an error.
    for (Peer& peer : peers_) closeEndpoint(peer);
    finishOperations(Seconds(0.1));
    for (const Operation& operation : operations_) api_.ucp_request_free(operation.request);
    for (Peer& peer : peers_) peer.targets.reset();
    const auto scope = context_.enterGpu();
    worker_.reset();
    deviceBulk_.reset();
    pools_.reset();
  }

  void adopt(int rank, int /*stripe*/, Socket socket) override {
    const std::vector<std::byte> address = context_.addressOf(worker_);
    if (address.size() > SideChannel::kMaxMessageBytes) {
      fail(ncclSystemError, "UCX's address has {} bytes; name fewer devices", address.size());
    }
    peers_[rank].channel = {rank, std::move(socket)};
    peers_[rank].channel.send(address);
    const Ucx::Context::Registration none;
    const Ucx::Context::Registration& areas = parts_.paths[rank].usesDeviceSlots ? deviceBulk_ : bulk_;
    UcxTargets::offer(peers_[rank].channel, context_, parts_.links->targetsFor(rank), mayWrite(rank) ? areas : none,
                      mayWrite(rank) ? pools_ : none);
    open_.push_back(rank);
  }

  void send(std::span<const OutgoingFrame> frames, const std::byte* source) override {
    const OutgoingFrame& last = frames.back();
    Peer& peer = peers_[last.peer];
    for (const OutgoingFrame& outgoing : frames) peer.sent += outgoing.frame.slotBytes();
    if (peer.isAbandoned) return;
    if (source != nullptr && source != last.payload.data())
      std::copy_n(source, last.payload.size(), last.payload.data());
    if (peer.endpoint != nullptr) return postAll(frames);
    if (peer.waiting.empty()) owner_.connect(last.peer, 0);
    peer.waiting.insert(peer.waiting.end(), frames.begin(), frames.end());
    waiting_ += frames.size();
  }

  void abandon(int rank) override {
    peers_[rank].isAbandoned = true;
    waiting_ -= std::exchange(peers_[rank].waiting, {}).size();
  }

  bool progress() override {
    constexpr uint32_t kPassesForEachPoll = 64;
    bool moved = api_.ucp_worker_progress(worker_.get()) != 0;
    moved |= reap();
    if (waiting_ > 0 || std::exchange(isPollDue_, false) || ++passes_ % kPassesForEachPoll == 0) moved |= pollSockets();
    receiveError_.throwIfSet();
    return moved;
  }

  [[nodiscard]] bool isFlushed() const override {
    return waiting_ == 0 && flagsDue_.empty() &&
           std::ranges::none_of(operations_, [&](const Operation& each) { return isSending(each); });
  }

  [[nodiscard]] bool hasBacklog(int peer) const override {
    return !peers_[peer].waiting.empty() || std::ranges::any_of(operations_, [&](const Operation& each) {
      return each.peer == peer && isSending(each);
    });
  }

  bool watch(std::vector<pollfd>& watched) override {
    isPollDue_ = true;
    for (const int rank : open_) watched.push_back(peers_[rank].channel.watched());
    watched.push_back({events_, POLLIN, 0});
    const ucs_status_t status = api_.ucp_worker_arm(worker_.get());
    if (status != UCS_ERR_BUSY) api_.check(status, "prepare to wait");
    return status == UCS_OK;
  }

  void acknowledge() override {
    for (const int rank : open_) {
      if (peers_[rank].arrived != peers_[rank].receipted) sendReceipt(rank, Receipt::Kind::plain);
    }
  }

  [[nodiscard]] DeliveryState deliveryTo(int rank) override {
    using enum DeliveryState::Outlook;
    Peer& peer = peers_[rank];
    if (!peer.channel) {
      const bool mayHaveArrived = !peer.hasClosed && peer.completed == peer.sent;
      return {peer.sent, peer.acknowledged, !peer.isAbandoned ? connecting : mayHaveArrived ? unknown : lost};
    }
    if (peer.acknowledged < peer.sent && !std::exchange(peer.wasAsked, true)) sendReceipt(rank, Receipt::Kind::request);
    return {peer.sent, peer.acknowledged, underWay};
  }

 private:
  struct Peer {
    SideChannel channel;
    ucp_ep_h endpoint = nullptr;
    UcxTargets targets;
    std::vector<OutgoingFrame> waiting;  ///< Frames queued until the endpoint exists.
    ucs_status_t status = UCS_OK;
    // Sums of Frame::slotBytes(), for the slots to the peer and then for those from it.
    uint64_t sent = 0;
    uint64_t completed = 0;
    uint64_t acknowledged = 0;
    uint64_t arrived = 0;
    uint64_t receipted = 0;
    bool isAbandoned = false;
    bool hasAddress = false;
    bool wasAsked = false;  ///< Whether this rank has asked the peer for receipts.
    bool hasAsked = false;
    bool hasClosed = false;  ///< Whether the peer's last receipt has come.
  };

  struct Operation {
    enum class Kind : uint8_t { send, flush, receive, other };

    Kind kind;
    int peer;
    std::unique_ptr<MessageHeader> header;  ///< UCX may read it until the send has ended.
    std::vector<Frame> written;             ///< The frames whose flags wait for a flush.
    void* request = nullptr;
  };

  [[nodiscard]] bool isSending(const Operation& operation) const {
    return operation.kind <= Operation::Kind::flush && !peers_[operation.peer].isAbandoned;
  }

  static bool isBulk(const Frame& frame) { return frame.bytes > 0 && frame.protocol == indexOf(Protocol::simple); }
  [[nodiscard]] bool liesOnDevice(int peer, const Frame& frame) const {
    return isBulk(frame) && parts_.paths[peer].usesDeviceSlots;
  }
  /// Whether the slot lies in GPU memory at either end. It must then go from NIC to NIC: a CUDA copy can queue behind
  /// the kernel that is waiting for this slot, which would deadlock.
  [[nodiscard]] bool mustGoDirect(int peer, const Frame& frame) const {
    return liesOnDevice(peer, frame) || (isBulk(frame) && parts_.paths[peer].hasDeviceSlots);
  }
  [[nodiscard]] size_t messageBytes(int peer, const Frame& frame) const {
    return std::max<size_t>(frame.bytes, mustGoDirect(peer, frame) ? Ucx::Context::kLeastDirectBytes : 0);
  }

  /// Whether this rank's slots for the peer are fit for one-sided writes, from them and to them.
  [[nodiscard]] bool mayWrite(int peer) const {
    return context_.hasWrites && (!parts_.paths[peer].usesDeviceSlots || parts_.ucx->writesGpuMemory());
  }

  /// With the memory's type and registration given, UCX has no reason to ask CUDA about the address.
  [[nodiscard]] ucp_request_param_t describeSlot(int peer, const Frame& frame) const {
    const bool isOnDevice = liesOnDevice(peer, frame);
    ucp_request_param_t slot{.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                             .memory_type = context_.memoryType(isOnDevice),
                             .memh = isOnDevice ? deviceBulk_.get() : (isBulk(frame) ? bulk_ : lines_).get()};
    if (isPooled(frame)) slot.memh = pools_.get();
    if (slot.memh != nullptr && frame.bytes > 0) slot.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    return slot;
  }

  /// The frames must all be for one peer.
  void postAll(std::span<const OutgoingFrame> frames) {
    const int rank = frames.front().peer;
    const Peer& peer = peers_[rank];
    std::vector<Frame> written;
    for (const OutgoingFrame& outgoing : frames) {
      const auto& [to, frame, payload, link, target] = outgoing;
      ucp_rkey_h key = frame.bytes >= Ucx::Context::kLeastWrittenBytes ? peer.targets.keyFor(outgoing) : nullptr;
      if (key == nullptr) {
        post(rank, frame, payload.data());
        continue;
      }
      const ucp_request_param_t slot = describeSlot(rank, frame);
      track(api_.ucp_put_nbx(peer.endpoint, payload.data(), frame.bytes, target, key, &slot),
            {.kind = Operation::Kind::other, .peer = rank});
      written.push_back(frame);
    }
    if (written.empty()) return;
    const ucp_request_param_t plain{};
    track(api_.ucp_ep_flush_nbx(peer.endpoint, &plain), {Operation::Kind::flush, rank, nullptr, std::move(written)});
    postFlags();
  }

  /// Sends the frames whose payloads a flush has shown to have arrived.
  void postFlags() {
    for (const auto& [peer, frame] : std::exchange(flagsDue_, {})) {
      if (peers_[peer].endpoint != nullptr && peers_[peer].status == UCS_OK) post(peer, frame, nullptr, true);
    }
  }

  void post(int peer, const Frame& frame, const std::byte* payload, bool isWritten = false) {
    auto header = spareHeader_ ? std::move(spareHeader_) : std::make_unique<MessageHeader>();
    *header = {jobKey_, parts_.rank, isWritten ? 1U : 0U, frame};
    ucp_request_param_t slot = describeSlot(peer, isWritten ? Frame{} : frame);
    if (!isWritten && mustGoDirect(peer, frame)) {
      slot.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
      slot.flags = UCP_AM_SEND_FLAG_RNDV;
    }
    void* request =
        api_.ucp_am_send_nbx(peers_[peer].endpoint, Ucx::Context::kMessageId, header.get(), sizeof(MessageHeader),
                             payload, isWritten ? 0 : messageBytes(peer, frame), &slot);
    track(request, {Operation::Kind::send, peer, std::move(header)});
  }

  /// Takes the result of a non-blocking UCX call, which is either a final status or a request for reap() to poll.
  void track(void* request, Operation operation) {
    if (!UCS_PTR_IS_PTR(request)) return complete(operation, UCS_PTR_STATUS(request));
    operation.request = request;
    operations_.push_back(std::move(operation));
  }

  void complete(Operation& operation, ucs_status_t status) {
    if (status != UCS_OK) {
      peers_[operation.peer].status = status;
      abandon(operation.peer);
      isPollDue_ = true;
    } else if (operation.kind == Operation::Kind::send) {
      peers_[operation.peer].completed += operation.header->frame.slotBytes();
    } else if (operation.kind == Operation::Kind::receive) {
      noteArrival(operation.peer, operation.header->frame);
    } else {
      for (const Frame& frame : operation.written) flagsDue_.emplace_back(operation.peer, frame);
    }
    if (operation.header) spareHeader_ = std::move(operation.header);
  }

  void noteArrival(int peer, const Frame& frame) {
    if (liesOnDevice(peer, frame)) {
      unflushed_.emplace_back(peer, frame);
    } else {
      deliver(peer, frame);
    }
  }

  /// One flush serves all the slots that have reached GPU memory in this pass. A failure is kept for progress() to
  /// throw, since the destructor completes operations too.
  bool flushDevice() {
    if (unflushed_.empty()) return false;
    try {
      context_.gpu->flush();
      for (const auto& [peer, frame] : unflushed_) deliver(peer, frame);
    } catch (const std::exception&) {
      receiveError_.set(currentError());
    }
    unflushed_.clear();
    return true;
  }

  void deliver(int rank, const Frame& frame) {
    parts_.links->deliver(frame);
    peers_[rank].arrived += frame.slotBytes();
    if (peers_[rank].hasAsked && frame.kind == Frame::Kind::slot) sendReceipt(rank, Receipt::Kind::plain);
  }

  void sendReceipt(int rank, Receipt::Kind kind) {
    Peer& peer = peers_[rank];
    peer.receipted = peer.arrived;
    peer.channel.send(bytesOf(Receipt{kind, peer.arrived}));
  }

  void finishOperations(Seconds limit) {
    for (const Deadline deadline(limit); !operations_.empty() && !deadline.expired(); reap()) {
      if (api_.ucp_worker_progress(worker_.get()) == 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  /// Completes the operations that have ended, and returns whether there were any.
  bool reap() {
    const size_t ended = std::erase_if(operations_, [&](Operation& operation) {
      const ucs_status_t status = api_.ucp_request_check_status(operation.request);
      if (status == UCS_INPROGRESS) return false;
      api_.ucp_request_free(operation.request);
      complete(operation, status);
      return true;
    });
    postFlags();
    return flushDevice() || ended > 0;
  }

  static ucs_status_t onMessage(void* self, const void* rawHeader, size_t headerBytes, void* data, size_t bytes,
                                const ucp_am_recv_param_t* how) {
    auto& wire = *static_cast<UcxWire*>(self);
    MessageHeader header{};
    if (headerBytes == sizeof header) std::memcpy(&header, rawHeader, sizeof header);
    if (headerBytes != sizeof header || header.jobKey != wire.jobKey_) return UCS_OK;
    try {
      return wire.receive(header, data, bytes, (how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0);
    } catch (const std::exception&) {
      wire.receiveError_.set(currentError());  // No exception may pass through UCX.
      return UCS_OK;
    }
  }

  ucs_status_t receive(const MessageHeader& header, void* data, size_t bytes, bool isRendezvous) {
    const Frame& frame = header.frame;
    const int sender = header.sender;
    const auto hasPayload = [&] {
      return bytes == messageBytes(sender, frame) && (isRendezvous || !mustGoDirect(sender, frame));
    };
    if (sender < 0 || sender >= std::ssize(peers_) ||
        !(header.isWritten != 0 ? bytes == 0 && isBulk(frame) && !isRendezvous : hasPayload())) {
      fail(ncclRemoteError, "a malformed message came through UCX");
    }
    const std::span<std::byte> payloadSpace = parts_.links->reserve(sender, frame);
    if (header.isWritten != 0) {
      noteArrival(sender, frame);
      return UCS_OK;
    }
    if (!isRendezvous) {
      std::copy_n(static_cast<const std::byte*>(data), bytes, payloadSpace.data());
      deliver(sender, frame);
      return UCS_OK;
    }
    const ucp_request_param_t slot = describeSlot(sender, frame);
    track(api_.ucp_am_recv_data_nbx(worker_.get(), data, payloadSpace.data(), bytes, &slot),
          {Operation::Kind::receive, sender, std::make_unique<MessageHeader>(header)});
    return UCS_INPROGRESS;
  }

  /// Reads the peers' addresses and receipts, and disconnects peers whose side channel has closed or whose endpoint has
  /// failed.
  bool pollSockets() {
    polled_.clear();
    for (const int rank : open_) polled_.push_back(peers_[rank].channel.watched());
    if (!polled_.empty()) poll(polled_.data(), polled_.size(), 0);
    bool moved = false;
    for (size_t i = 0; i < polled_.size(); ++i) {
      const Peer& peer = peers_[open_[i]];
      if (polled_[i].revents != 0) readChannel(open_[i]);
      const ucs_status_t status = peer.status;
      const char* hint = status == UCS_ERR_UNREACHABLE ? " (NCCL_NET=Socket does without UCX)" : "";
      if (status != UCS_OK && peer.channel)
        disconnect(open_[i], text("UCX reports: {}{}", api_.ucs_status_string(status), hint));
      moved |= status != UCS_OK || polled_[i].revents != 0;
    }
    std::erase_if(open_, [&](int rank) { return !peers_[rank].channel; });
    return moved;
  }

  /// The first message on a side channel is the peer's worker address. Its targets follow, and then receipts.
  void readChannel(int rank) {
    Peer& peer = peers_[rank];
    const auto ended = peer.channel.receive([&](std::span<const std::byte> message) {
      if (peer.targets.isComplete()) return takeReceipt(rank, peer.channel.decode<Receipt>(message));
      if (std::exchange(peer.hasAddress, true))
        return peer.targets.take(message, rank, *parts_.links, context_, mayWrite(rank) ? peer.endpoint : nullptr);
      if (message.empty()) fail(ncclRemoteError, "rank {} sent a malformed address for UCX", rank);
      if (peer.status == UCS_OK) openEndpoint(rank, message.data());
    });
    if (ended) disconnect(rank, *ended);
  }

  void takeReceipt(int rank, const Receipt& receipt) {
    Peer& peer = peers_[rank];
    if (receipt.kind > Receipt::Kind::last || receipt.arrived > peer.sent) {
      fail(ncclRemoteError, "rank {} sent a malformed receipt", rank);
    }
    peer.acknowledged = receipt.arrived;
    peer.hasClosed |= receipt.kind == Receipt::Kind::last;
    peer.hasAsked |= receipt.kind == Receipt::Kind::request;
    if (receipt.kind == Receipt::Kind::request) sendReceipt(rank, Receipt::Kind::plain);
  }

  void openEndpoint(int rank, const std::byte* address) {
    Peer& peer = peers_[rank];
    const ucs_status_t status = context_.connect(worker_, address, peer.endpoint, peer.status);
    if (status != UCS_OK) {
      // The peer may have sent all its data and left, so this becomes an error only if a call needs that peer.
      peer.status = status;
      abandon(rank);
      return;
    }
    waiting_ -= peer.waiting.size();
    if (!peer.waiting.empty()) postAll(std::exchange(peer.waiting, {}));
  }

  void closeEndpoint(Peer& peer) {
    if (peer.endpoint == nullptr) return;
    const ucp_request_param_t forced{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    track(api_.ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &forced),
          {.kind = Operation::Kind::other, .peer = static_cast<int>(&peer - peers_.data())});
  }

  /// Delivers what has arrived, then drops the peer. A peer that closes normally first waits for its messages to be
  /// acknowledged, so none of them is lost.
  void disconnect(int rank, const std::string& cause) {
    while (api_.ucp_worker_progress(worker_.get()) != 0) reap();
    reap();
    abandon(rank);
    closeEndpoint(peers_[rank]);
    peers_[rank].channel = {};
    owner_.disconnected(rank, cause);
  }

  Owner& owner_;
  const ProxyParts& parts_;
  Ucx::Context& context_;
  const UcxFunctions& api_;
  uint64_t jobKey_;
  std::vector<Peer> peers_;
  std::vector<int> open_;
  std::vector<pollfd> polled_;
  std::vector<Operation> operations_;
  std::vector<std::pair<int, Frame>> unflushed_;  ///< Received into GPU memory, each with its sender.
  std::vector<std::pair<int, Frame>> flagsDue_;   ///< Written and flushed, each with its receiver.
  std::unique_ptr<MessageHeader> spareHeader_;
  size_t waiting_ = 0;  ///< The count of frames for peers that have no endpoint yet.
  uint32_t passes_ = 0;
  bool isPollDue_ = false;
  FirstError receiveError_;
  Ucx::Context::Registration lines_;
  Ucx::Context::Registration bulk_;
  Ucx::Context::Registration deviceBulk_;
  Ucx::Context::Registration pools_;
  int events_ = -1;
  Ucx::Context::Worker worker_{nullptr, nullptr};  ///< Last, to be destroyed first.
};

}  // namespace

std::unique_ptr<Wire> makeUcxWire(Wire::Owner& owner, const ProxyParts& parts) {
  return std::make_unique<UcxWire>(owner, parts);
}

}  // namespace braid
