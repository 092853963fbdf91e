// A CPU rank's windows and one-sided calls. Any memory can be a window, so peers cannot map it, and all puts go over
// TCP (transport/network/put_server.hpp). The server starts with the communicator's first window.
//
// A put returns when it has landed. So nothing is in flight when a rank leaves, and no wait can miss its last signal.
#pragma once

#include "executor/cpu/link_ends.hpp"
#include "executor/executor.hpp"
#include "executor/put_sender.hpp"

namespace braid::cpu {

class CpuWindows : public Registry, public OneSidedEngine {
 public:
  /// Only run() uses `status` and `ends`, which therefore need not outlive the executor.
  CpuWindows(const Connections& connections, const Settings& settings, Status& status, LinkEnds& ends);

  /// Collectives gain nothing from a registration here.
  void* add(const Block& /*block*/, std::span<std::byte> /*buffer*/) override { return nullptr; }
  Window addWindow(const Block& block, std::span<std::byte> buffer) override;
  void completeWindow(std::span<const WindowPart> parts, const Deadline& deadline) override;
  bool remove(void* handle) override;

  bool run(std::span<const OneSidedCall> calls) override;

  /// Refuses all further puts to the windows, whose handles stay good for remove(). Any thread may call it.
  void withdrawAll();
  /// Ends all puts to this rank. No call may be running.
  void close();

 private:
  /// Its address is the window's handle.
  struct Exposed {
    Block block;
    uint64_t serial = 0;
  };

  /// The server, once all ranks have one.
  PutServer& readyServer();
  bool await(PutServer& server, const OneSidedCall& wait);
  bool put(PutServer& server, std::span<const OneSidedCall> puts);

  const int rank_;
  LinkEnds& ends_;
  PutSender sender_;

  std::mutex mutex_;  ///< Guards the rest. The server is set once, and then needs no lock.
  bool isClosed_ = false;
  uint64_t serials_ = 0;
  std::map<void*, std::unique_ptr<Exposed>> windows_;
  std::unique_ptr<PutServer> server_;
};

}  // namespace braid::cpu
