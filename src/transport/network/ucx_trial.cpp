// The trial of GPUDirect RDMA. That UCX takes GPU memory proves nothing: if the NIC cannot register it, or the chosen
// transports have no RDMA read, UCX silently copies through CUDA instead.
//
// So one worker sends to another as the wire would, and stops being progressed once its message is announced. A copy
// needs the sender's help. If the data arrives all the same, the receiver's NIC has read it from GPU memory. For a
// one-sided write it is the receiver that is not progressed.
#include <cstring>
#include <random>
#include <thread>

#include "bootstrap/socket.hpp"
#include "transport/network/ucx_context.hpp"

namespace braid {
namespace {

class GpuDirectTrial {
 public:
  static constexpr size_t kMostBytes = 256 * kKiB;

  explicit GpuDirectTrial(Ucx::Context& context)
      : context_(context),
        api_(context.api),
        scope_(context.enterGpu()),
        memory_(context.gpu->allocate(2 * kMostBytes)),
        registration_(context.registered(memory_.get(), 2 * kMostBytes, true)),
        sender_{context.makeWorker(onAnnouncement, this)},
        receiver_{context.makeWorker(onAnnouncement, this)} {}
  GpuDirectTrial(const GpuDirectTrial&) = delete;
  GpuDirectTrial& operator=(const GpuDirectTrial&) = delete;

  ~GpuDirectTrial() {
    const ucp_request_param_t forced{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    for (const End* end : {&sender_, &receiver_}) {
      if (end->endpoint != nullptr) keep(api_.ucp_ep_close_nbx(end->endpoint, &forced));
    }
    progress({&sender_, &receiver_}, Seconds(1), [&] {
      return std::ranges::all_of(requests_, [&](void* request) { return statusOf(request) != UCS_INPROGRESS; });
    });
    for (void* request : requests_) api_.ucp_request_free(request);
  }

  void connect() {
    for (const auto& [end, other] : {std::pair(&sender_, &receiver_), std::pair(&receiver_, &sender_)}) {
      api_.check(context_.connect(end->worker, context_.addressOf(other->worker).data(), end->endpoint, failure_),
                 "connect to its own NIC");
    }
    const ucp_request_param_t plain{};
    for (const End* end : {&sender_, &receiver_}) finish(keep(api_.ucp_ep_flush_nbx(end->endpoint, &plain)));
  }

  void read(size_t bytes, Seconds patience) {
    std::byte* const source = memory_.get();
    std::byte* const target = source + kMostBytes;
    fillSource(bytes);
    const ucp_request_param_t receiving = describeMemory();
    ucp_request_param_t sending = receiving;
    sending.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    sending.flags = UCP_AM_SEND_FLAG_RNDV;
    void* send =
        keep(api_.ucp_am_send_nbx(sender_.endpoint, Ucx::Context::kMessageId, nullptr, 0, source, bytes, &sending));
    progress({&sender_, &receiver_}, kLimit, [&] { return announced_ != nullptr || statusOf(send) != UCS_INPROGRESS; });
    if (announced_ == nullptr) {
      api_.check(statusOf(send), "send from GPU memory");
      fail(ncclSystemError, "UCX did not use its rendezvous protocol for GPU memory");
    }
    void* receive = keep(api_.ucp_am_recv_data_nbx(receiver_.worker.get(), std::exchange(announced_, nullptr), target,
                                                   bytes, &receiving));
    const bool isDirect = progress({&receiver_}, patience, [&] { return statusOf(receive) != UCS_INPROGRESS; });
    finish(receive);
    finish(send);
    if (!isDirect) {
      fail(ncclSystemError, "UCX would copy GPU memory through the host; {}",
           "load nvidia-peermem, or use NVIDIA's open driver, which offers DMA-BUF");
    }
    checkTarget();
  }

  /// Returns false if UCX needs the receiver's help.
  bool write(size_t bytes, Seconds patience) {
    const auto key = context_.unpackKey(sender_.endpoint, context_.remoteKeyOf(registration_));
    if (!key) return false;
    fillSource(bytes);
    const ucp_request_param_t memory = describeMemory();
    const ucp_request_param_t plain{};
    const auto target = reinterpret_cast<uintptr_t>(memory_.get() + kMostBytes);
    void* put = keep(api_.ucp_put_nbx(sender_.endpoint, memory_.get(), bytes, target, key.get(), &memory));
    if (UCS_PTR_IS_ERR(put)) return false;
    void* flush = keep(api_.ucp_ep_flush_nbx(sender_.endpoint, &plain));
    const bool isDirect = progress({&sender_}, patience, [&] { return statusOf(flush) != UCS_INPROGRESS; });
    finish(flush);
    if (!isDirect || statusOf(put) != UCS_OK) return false;
    checkTarget();
    return true;
  }

 private:
  /// For the steps that cannot take long unless something is broken.
  static constexpr Seconds kLimit{20};

  struct End {
    Ucx::Context::Worker worker;
    ucp_ep_h endpoint = nullptr;
  };

  [[nodiscard]] ucp_request_param_t describeMemory() const {
    return {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH,
            .memory_type = context_.memoryType(true),
            .memh = registration_.get()};
  }

  void fillSource(size_t bytes) {
    sent_.resize(bytes);
    std::ranges::generate(sent_, [&] { return std::byte(random_()); });
    context_.gpu->copy(memory_.get(), sent_.data(), bytes);
  }

  void checkTarget() const {
    context_.gpu->flush();
    std::vector<std::byte> arrived(sent_.size());
    context_.gpu->copy(arrived.data(), memory_.get() + kMostBytes, arrived.size());
    if (arrived != sent_) {
      fail(ncclSystemError, "{} that the NIC moved in GPU memory arrived changed; check the IOMMU and PCIe ACS",
           formatBytes(arrived.size()));
    }
  }

  static ucs_status_t onAnnouncement(void* self, const void* /*header*/, size_t /*headerBytes*/, void* data,
                                     size_t /*bytes*/, const ucp_am_recv_param_t* how) {
    if ((how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) return UCS_OK;
    static_cast<GpuDirectTrial*>(self)->announced_ = data;
    return UCS_INPROGRESS;
  }

  /// Takes the result of a non-blocking call, which is either a final status or a request that must be freed.
  void* keep(void* result) {
    if (UCS_PTR_IS_PTR(result)) requests_.push_back(result);
    return result;
  }

  [[nodiscard]] ucs_status_t statusOf(void* result) const {
    return UCS_PTR_IS_PTR(result) ? api_.ucp_request_check_status(result) : UCS_PTR_STATUS(result);
  }

  /// Returns whether `isDone` came to hold. Passes are counted too, so that a process that was descheduled for all of
  /// `limit` does not give up.
  template <class Condition>
  bool progress(std::initializer_list<const End*> ends, Seconds limit, Condition isDone) {
    constexpr int kLeastPasses = 200;
    const Deadline deadline(limit);
    for (int passes = 0; !isDone(); ++passes) {
      if (passes >= kLeastPasses && deadline.expired()) return false;
      unsigned events = 0;
      for (const End* end : ends) events += api_.ucp_worker_progress(end->worker.get());
      if (events == 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    return true;
  }

  void finish(void* result) {
    progress({&sender_, &receiver_}, kLimit, [&] { return statusOf(result) != UCS_INPROGRESS || failure_ != UCS_OK; });
    const ucs_status_t status = failure_ != UCS_OK ? failure_ : statusOf(result);
    api_.check(status == UCS_INPROGRESS ? UCS_ERR_TIMED_OUT : status, "move GPU memory through its own NIC");
  }

  Ucx::Context& context_;
  const UcxFunctions& api_;
  std::shared_ptr<void> scope_;
  std::shared_ptr<std::byte> memory_;  ///< The source, and then the target.
  Ucx::Context::Registration registration_;
  std::minstd_rand random_;  // NOLINT(*-msc32-c,*-msc51-cpp,*-random-generator-seed): any bytes will do.
  std::vector<std::byte> sent_;
  ucs_status_t failure_ = UCS_OK;
  void* announced_ = nullptr;  ///< UCX's descriptor of a message whose data has yet to be fetched.
  std::vector<void*> requests_;
  End sender_;
  End receiver_;
};

}  // namespace

bool Ucx::proveGpuDirect(double patience) const {
  GpuDirectTrial trial(*context_);
  trial.connect();
  // UCX chooses a protocol by size.
  for (const size_t bytes : {Context::kLeastDirectBytes, GpuDirectTrial::kMostBytes}) {
    trial.read(bytes, Seconds(patience));
  }
  // Before 1.16 UCX takes the source of any put for host memory.
  const bool mayWrite = context_->gpu->kind() == SlotMemory::host || context_->api.minorVersion() >= 16;
  try {
    return mayWrite && trial.write(Context::kLeastWrittenBytes, Seconds(patience)) &&
           trial.write(GpuDirectTrial::kMostBytes, Seconds(patience));
  } catch (const Error& error) {
    log::info(log::kNet, "GPU memory is read by RDMA and not written: {}", error.what());
    return false;
  }
}

}  // namespace braid
