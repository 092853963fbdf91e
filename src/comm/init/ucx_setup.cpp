#include "comm/init/ucx_setup.hpp"

#include <map>
#include <mutex>

#include "base/fork.hpp"
#include "base/log.hpp"
#include "bootstrap/interfaces.hpp"

namespace braid {
namespace {

/// In seconds. A NIC needs microseconds for the trial's read, and only a rank without GPUDirect RDMA waits this long.
constexpr double kTrialPatience = 1;

/// Clusters set UCX_TLS and UCX_NET_DEVICES for MPI, often to keep it off the RDMA ports.
constexpr std::array<const char*, 2> kOptionsOfMpi{"TLS", "NET_DEVICES"};

/// The network interface for UCX's TCP transport, which cannot try several.
std::string bestInterface(const AddressList& own, bool allShareLoopback) {
  const std::vector<Interface> all = listInterfaces();
  const IpAddress address =
      allShareLoopback && own.loopbackFamily != 0 ? IpAddress::loopback(own.loopbackFamily) : own.hosts().front();
  const auto found = std::ranges::find(all, address, &Interface::address);
  return found != all.end() ? found->name : "all";
}

std::string_view plainUcxVariable(const char* option) { return environmentValue(text("UCX_{}", option).c_str()); }

void logIgnoredUcxVariables() {
  for (const char* option : kOptionsOfMpi) {
    const std::string_view value = plainUcxVariable(option);
    if (value.empty()) continue;
    log::info(log::kInit | log::kNet | log::kEnv,
              "UCX_{0}={1} is left to MPI and ignored; BRAID_UCX_{0} or NCCL_NET=UCX would apply it to Braid", option,
              value);
  }
}

}  // namespace

bool UcxSetup::isWanted() const {
  const NetworkChoice choice = setup_.settings.network.choice;
  return choice != NetworkChoice::tcp && choice != NetworkChoice::plugin;
}

Ucx::Request UcxSetup::requestFor(std::vector<std::string> ports) const {
  const NetworkSettings& settings = setup_.settings.network;
  Ucx::Request request{.rdmaPorts = std::move(ports), .mayUseTcp = settings.encryptionKey.empty()};
  for (const char* option : kOptionsOfMpi) {
    const std::string_view value = plainUcxVariable(option);
    if (settings.choice == NetworkChoice::ucx && !value.empty()) request.overrides.emplace_back(option, value);
  }
  // NCCL reads the GID's index only on RoCE. On InfiniBand, UCX would drop a port that has no GID there.
  const bool takesGidIndex = request.rdmaPorts.empty() || !isInfiniBand(setup_.settings, request.rdmaPorts.front());
  for (const auto& [name, value] : settings.ucxOptions) {
    if (name == "IB_GID_INDEX" && !takesGidIndex) {
      log::info(log::kInit | log::kNet, "NCCL_IB_GID_INDEX={} is ignored on InfiniBand, as in NCCL", value);
    } else if (name != "IB_PKEY_INDEX") {
      request.overrides.emplace_back(name, value);
    } else if (!request.rdmaPorts.empty()) {
      // NCCL takes an index into the port's table, and UCX the key itself, without the bit for full membership.
      const std::string key = partitionKey(setup_.settings, request.rdmaPorts.front(), value);
      request.overrides.emplace_back("IB_PKEY", text("{:#x}", std::strtoul(key.c_str(), nullptr, 16) & 0x7fffU));
    }
  }
  constexpr std::string_view kOwnPrefix = "BRAID_UCX_";
  for (const auto& [name, value] : settingsWithPrefix(kOwnPrefix)) {
    if (!value.empty()) request.overrides.emplace_back(name.substr(kOwnPrefix.size()), value);
  }
  return request;
}

/// A process makes each trial once: its outcome does not change, and later communicators may be made in mid-job.
Ucx::Request UcxSetup::withProvenGpu(Ucx::Request request) const {
  if (request.asksForRdma()) request.gpu = setup_.device.gpuDirect();
  if (!request.gpu) return request;
  struct Trial {
    std::once_flag once;
    bool hasPassed = false;
    bool writes = false;
  };
  struct Trials {
    std::mutex mutex;
    std::map<std::string, Trial> byRequest;
  };
  auto& trials = processLocal<Trials>();
  std::unique_lock lock(trials.mutex);
  Trial& trial = trials.byRequest[request.key()];
  lock.unlock();
  std::call_once(trial.once, [&] {
    try {
      const Ucx ucx(request);
      trial.writes = ucx.usesRdma() && ucx.proveGpuDirect(kTrialPatience);
      trial.hasPassed = ucx.usesRdma();
    } catch (const Error& error) {
      log::notice("rank {} has no GPUDirect RDMA on {}, so it stages its traffic in host memory: {}", setup_.rank,
                  join(request.rdmaPorts, ", "), error.what());
    }
  });
  if (!trial.hasPassed) request.gpu = nullptr;
  request.writesGpuMemory = trial.writes;
  return request;
}

bool UcxSetup::hasGpuDirect() const {
  try {
    return isWanted() && withProvenGpu(requestFor(rdmaPorts(setup_.settings, {}))).gpu != nullptr;
  } catch (const Error&) {
    return false;  // open() meets the same fault in the settings, and reports it.
  }
}

UcxFacts UcxSetup::open(const Routing& routing, const AddressList& own) {
  const NetworkSettings& settings = setup_.settings.network;
  if (!isWanted()) return {};
  const bool isForced = settings.choice != NetworkChoice::automatic;
  const std::vector<std::string> ports = rdmaPorts(setup_.settings, routing.nics);
  if (ports.empty() && !settings.rdmaDisabled) hindrance_ = whyNoRdmaPort(setup_.settings);
  if (ports.empty() && hindrance_.empty() && !settings.rdmaDevices.empty() && !settings.rdmaDisabled) {
    log::warn("NCCL_IB_HCA={} leaves no active RDMA device", settings.rdmaDevices.text());
  }
  if (ports.empty() && hindrance_.empty() && settings.choice == NetworkChoice::ib && !settings.rdmaDisabled)
    hindrance_ = "NCCL_NET=IB finds no RDMA port; load the NIC's driver, or give the container its device";
  if (ports.empty() && !isForced) return {.isHindered = !hindrance_.empty()};
  if (settings.choice != NetworkChoice::ucx) logIgnoredUcxVariables();

  UcxFacts facts;
  try {
    Ucx::Request request = requestFor(ports);
    const auto sharers = std::ranges::count(setup_.ranks, setup_.ranks[setup_.rank].network, &RankFacts::network);
    request.interface = bestInterface(own, sharers == std::ssize(setup_.ranks));
    if (routing.gpuDirect) request = withProvenGpu(request);
    ucx_ = std::make_unique<Ucx>(request);
    facts = {.isOpen = true, .hasRdma = ucx_->usesRdma(), .hasGpuDirect = request.gpu != nullptr};
    if (!ports.empty() && !facts.hasRdma) {
      hindrance_ =
          text("the transports or devices that are set for UCX leave out {}; unset {}BRAID_UCX_TLS and {}",
               join(ports, ", "), settings.choice == NetworkChoice::ucx ? "NCCL_NET, " : "", "BRAID_UCX_NET_DEVICES");
    }
  } catch (const Error& error) {
    if (isForced) fail(error.code(), "NCCL_NET asks for UCX: {}", error.what());
    hindrance_ = text("it cannot use {}: {}", join(ports, ", "), error.what());
  }
  facts.isHindered = !hindrance_.empty();
  return facts;
}

void UcxSetup::reportFallToTcp(std::span<const UcxFacts> all) const {
  const RankFacts& own = setup_.ranks[setup_.rank];
  const bool othersHaveRdma = std::ranges::any_of(all, &UcxFacts::hasRdma);
  const auto falls = [&](int rank) { return all[rank].isHindered || (othersHaveRdma && !all[rank].hasRdma); };
  if (!falls(setup_.rank)) return;
  for (int rank = 0; rank < setup_.rank; ++rank) {
    if (falls(rank) && setup_.ranks[rank].hostKey == own.hostKey) return;
  }
  // The line names no rank, so that it is the same for each communicator and is printed once.
  const NetworkSettings& settings = setup_.settings.network;
  const std::string host(own.host.view());
  if (!hindrance_.empty()) {
    log::notice("host {} uses TCP instead of RDMA, since {} (NCCL_IB_DISABLE=1 hides this line)", host, hindrance_);
  } else {
    log::notice("host {} uses TCP while other ranks have RDMA, since {}", host,
                settings.rdmaDisabled ? "it sets NCCL_IB_DISABLE=1; unset that"
                : !isWanted()         ? "it sets NCCL_NET; unset that"
                                      : "it has no RDMA port; load its NIC's driver, or leave it out of the job");
  }
}

}  // namespace braid
