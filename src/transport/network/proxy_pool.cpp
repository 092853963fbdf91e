// A pool of proxies that each serve some of the channels, with a thread and connections of their own. A GPU rank needs
// one because a single thread copies only a few GB/s through sockets.
#include "transport/network/network_proxy.hpp"

namespace braid {
namespace {

class ProxyPool : public Proxy {
 public:
  explicit ProxyPool(std::vector<std::shared_ptr<Proxy>> members) : members_(std::move(members)) {}

  [[nodiscard]] bool carries(int peer) const override { return members_.front()->carries(peer); }
  [[nodiscard]] Link link(const Terminal& near, Direction direction) const override {
    return members_[near.channel % members_.size()]->link(near, direction);
  }

  [[nodiscard]] std::span<std::byte> pool(int peer, Direction direction) const override {
    return members_.front()->pool(peer, direction);
  }

  void start(Hooks hooks) override {
    for (const auto& member : members_) member->start(hooks);
  }

  void wake() override {
    for (const auto& member : members_) member->wake();
  }

  void close() override {
    for (const auto& member : members_) member->close();
  }

  void startDelivery() override {
    for (const auto& member : members_) member->startDelivery();
  }

  void pause(void (*onResume)()) override {
    for (const auto& member : members_) member->pause(onResume);
  }

  [[nodiscard]] bool isPaused() const override { return std::ranges::all_of(members_, &Proxy::isPaused); }

  [[nodiscard]] DeliveryState deliveryTo(int peer) override {
    DeliveryState whole;
    for (const auto& member : members_) whole.add(member->deliveryTo(peer));
    return whole;
  }

  [[nodiscard]] ConnectionState stateOf(int peer) const override {
    ConnectionState whole;
    for (const auto& member : members_) {
      ConnectionState part = member->stateOf(peer);
      whole.mayDeliver |= part.mayDeliver;
      if (whole.breakage.empty()) whole.breakage = std::move(part.breakage);
    }
    return whole;
  }

  void stopDialling(int peer) override {
    for (const auto& member : members_) member->stopDialling(peer);
  }

  [[nodiscard]] const Error* failure() const override {
    for (const auto& member : members_) {
      if (const Error* error = member->failure()) return error;
    }
    return nullptr;
  }

  void send(const Link& /*link*/, uint64_t /*header*/, std::span<const std::byte> /*payload*/) override {
    refuseCaller();
  }
  bool drive() override { refuseCaller(); }
  bool flush() override { refuseCaller(); }
  std::vector<int> backloggedPeers() override { refuseCaller(); }
  void handOver() override {}  // The threads have all the work already.

 private:
  [[noreturn]] static void refuseCaller() { fail(ncclInternalError, "a caller cannot drive a pool of proxies"); }

  std::vector<std::shared_ptr<Proxy>> members_;
};

}  // namespace

std::shared_ptr<Proxy> makeProxyPool(std::vector<std::shared_ptr<Proxy>> members) {
  return members.size() == 1 ? members.front() : std::make_shared<ProxyPool>(std::move(members));
}

}  // namespace braid
