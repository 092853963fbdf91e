// A network plugin for tests, over loopback TCP, that is as strict and as slow to answer as NCCL's ABI allows. It
// aborts the process on any misuse.
//
// - Nothing moves except inside test() on a request of that very connection.
// - A send starts only once its receive has been posted, and reads its buffer only then.
// - connect(), accept(), isend(), irecv() and test() often answer "not yet" for no reason.
// - irecv() overwrites its buffer with rubbish. What arrives in "GPU memory", which is host memory that was registered
//   as such, stays hidden until iflush() has ended.
//
// BRAID_TEST_PLUGIN lists quirks; see hasQuirk()'s callers. The plugin warns of connections that close with requests
// open, and says at INFO which device each one uses.
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <list>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "transport/network/plugin/net_abi.hpp"

namespace {

using namespace braid::net_abi;

constexpr unsigned long kNetSubsystem = 0x10;
constexpr int kDevices = 2;
constexpr std::byte kRubbish{0xEE};

std::atomic<Logger> logger{nullptr};  // Relaxed: it is the same function whoever stores it.

template <class... Arguments>
void say(int level, const char* format, Arguments... arguments) {
  logger.load(std::memory_order_relaxed)(level, kNetSubsystem, __FILE__, __LINE__, format, arguments...);
}

ncclResult_t refuse(const char* cause, ncclResult_t result = ncclSystemError) {
  say(kLogWarn, "%s", cause);
  return result;
}

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "The strict plugin was misused: %s\n", rule);
  std::abort();
}

bool hasQuirk(const char* name) {
  const char* list = std::getenv("BRAID_TEST_PLUGIN");
  return list != nullptr && std::strstr(list, name) != nullptr;
}

/// A thread's name stands in for its CUDA context.
bool lacksContext() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return hasQuirk("needs-context") && std::strcmp(name.data(), "in-context") != 0;
}

/// It keeps no thread-local state, since GCC 12's sanitizers can crash on that of a library that is loaded late.
bool dawdles() {
  static std::atomic<uint64_t> calls{0};  // Relaxed: it orders nothing.
  uint64_t mixed = (calls.fetch_add(1, std::memory_order_relaxed) + getpid()) * 0x9E3779B97F4A7C15;
  mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9;
  return (mixed >> 32) % 3 == 0;
}

struct Context {
  uint64_t id;
  std::atomic<int> users{0};  // Relaxed: it orders nothing.
};

struct Memory {
  std::span<std::byte> bytes;
  int kind;
};

struct Connection;

struct Request {
  enum class Kind : uint8_t { send, receive, flush };

  Connection* connection;
  Kind kind;
  std::span<std::byte> buffer;
  bool isOnGpu;
  std::vector<std::byte> wire;  ///< The message's size, and then its bytes.
  size_t moved = 0;
  bool isOffered = false;  ///< Whether the sender has been told of this receive.
  bool isDone = false;
};

struct Connection {
  Connection(int descriptor, Context* owner, bool isSender) : socket(descriptor), context(owner), sends(isSender) {
    const int on = 1;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (context != nullptr) context->users.fetch_add(1, std::memory_order_relaxed);
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() {
    close(socket);
    if (context != nullptr) context->users.fetch_sub(1, std::memory_order_relaxed);
  }

  int socket;
  Context* context;
  bool sends;
  bool isBroken = false;
  bool sharesErrors = hasQuirk("shares-errors");
  int sendsLeft = hasQuirk("breaks") ? 3 : -1;
  std::list<Memory> memories;
  std::list<Request> requests;
  std::deque<std::pair<std::byte*, std::vector<std::byte>>> unflushed;
};

/// A handle's contents. Its last field shows whether the caller keeps the handle between its calls of connect().
struct Invitation {
  sockaddr_in address;
  int tries;
};

/// Moves what it can of `bytes` past `moved`, and returns whether all has moved.
bool transfer(Connection& connection, std::span<std::byte> bytes, size_t& moved, bool writes) {
  if (moved >= bytes.size()) return true;
  const ssize_t count = writes ? send(connection.socket, &bytes[moved], bytes.size() - moved, MSG_NOSIGNAL)
                               : recv(connection.socket, &bytes[moved], bytes.size() - moved, 0);
  connection.isBroken |= count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
  moved += std::max<ssize_t>(count, 0);
  return moved == bytes.size();
}

bool advanceSend(Connection& connection, Request& request) {
  if (request.wire.empty()) {
    uint32_t room = 0;
    size_t peeked = 0;
    // The receiver offers each receive with one small write, which loopback never splits.
    if (!transfer(connection, std::as_writable_bytes(std::span(&room, 1)), peeked, false)) return false;
    const auto size = static_cast<uint32_t>(request.buffer.size());
    require(size <= room, "a send is larger than its receive");
    request.wire.resize(sizeof size + size);
    std::memcpy(request.wire.data(), &size, sizeof size);
    std::ranges::copy(request.buffer, request.wire.begin() + sizeof size);
  }
  return transfer(connection, request.wire, request.moved, true);
}

bool advanceReceive(Connection& connection, Request& request) {
  uint32_t size = 0;
  if (request.moved < sizeof size) {
    request.wire.resize(sizeof size);
    if (!transfer(connection, request.wire, request.moved, false)) return false;
    std::memcpy(&size, request.wire.data(), sizeof size);
    request.wire.resize(sizeof size + size);
  }
  if (!transfer(connection, request.wire, request.moved, false)) return false;
  std::vector<std::byte> message(request.wire.begin() + sizeof size, request.wire.end());
  request.buffer = request.buffer.first(message.size());
  if (request.isOnGpu && !message.empty()) {
    connection.unflushed.emplace_back(request.buffer.data(), std::move(message));
  } else {
    std::ranges::copy(message, request.buffer.begin());
  }
  return true;
}

bool advanceFlush(Connection& connection, const Request& request) {
  const auto found =
      std::ranges::find(connection.unflushed, request.buffer.data(), [](auto& each) { return each.first; });
  require(found != connection.unflushed.end(), "a flush follows no receive");
  if (!hasQuirk("drops-writes")) std::ranges::copy(found->second, found->first);
  connection.unflushed.erase(found);
  return true;
}

void advance(Connection& connection) {
  bool isBlocked = false;
  for (Request& request : connection.requests) {
    if (request.kind == Request::Kind::receive && !std::exchange(request.isOffered, true)) {
      // A failure shows when the receive is read, after all that has arrived.
      const auto room = static_cast<uint32_t>(request.buffer.size());
      std::ignore = send(connection.socket, &room, sizeof room, MSG_NOSIGNAL);
    }
    if (request.isDone) continue;
    if (request.kind == Request::Kind::flush) {
      request.isDone = advanceFlush(connection, request);
    } else if (!isBlocked) {
      request.isDone = connection.sends ? advanceSend(connection, request) : advanceReceive(connection, request);
      isBlocked = !request.isDone;
    }
  }
}

ncclResult_t post(void* opaque, Request::Kind kind, void* data, size_t size, void* registration, void** made) {
  auto& connection = *static_cast<Connection*>(opaque);
  require(connection.sends == (kind == Request::Kind::send), "a connection goes one way");
  require(connection.requests.size() < kMaxRequests, "too many requests are open");
  require(*made == nullptr, "a request's address must start out null");
  const auto memory = std::ranges::find(connection.memories, registration, [](Memory& each) { return &each; });
  require(memory != connection.memories.end(), "memory must be registered with the connection that uses it");
  const std::span buffer(static_cast<std::byte*>(data), size);
  require(buffer.begin() >= memory->bytes.begin() && buffer.end() <= memory->bytes.end(), "a buffer is not registered");
  if (kind != Request::Kind::flush && dawdles()) return ncclSuccess;
  if (connection.sends && connection.sendsLeft-- == 0) return refuse("the cable has melted");
  if (kind == Request::Kind::receive) {
    // Its two ends are enough, and cost less than the whole.
    const size_t edge = std::min<size_t>(size, 64);
    for (const auto part : {buffer.first(edge), buffer.last(edge)}) std::ranges::fill(part, kRubbish);
  }
  *made = &connection.requests.emplace_back(Request{&connection, kind, buffer, memory->kind == kCudaPointer});
  return ncclSuccess;
}

ncclResult_t testRequest(void* opaque, int* isDone, int* size) {
  auto& request = *static_cast<Request*>(opaque);
  Connection& connection = *request.connection;
  *isDone = 0;
  // With this quirk, the first error of a connection also comes out of the test of another, as from a shared queue.
  static std::atomic<Connection*> culprit{nullptr};  // Relaxed: it orders nothing.
  if (connection.sharesErrors) {
    const Connection* other = culprit.load(std::memory_order_relaxed);
    if (other != nullptr && other != &connection && culprit.exchange(nullptr, std::memory_order_relaxed) != nullptr)
      return refuse("some write has failed", ncclRemoteError);
  } else if (dawdles()) {
    return ncclSuccess;
  }
  const bool wasBroken = connection.isBroken;
  advance(connection);
  if (connection.isBroken && !wasBroken) culprit.store(&connection, std::memory_order_relaxed);
  if (!request.isDone) return connection.isBroken ? refuse("the other end has gone", ncclRemoteError) : ncclSuccess;
  *isDone = 1;
  *size = static_cast<int>(request.buffer.size());
  connection.requests.remove_if([&](const Request& each) { return &each == &request; });
  return ncclSuccess;
}

constinit std::array<char, 32> ownName{"Strict"};

/// With this quirk the plugin reads its variables as it is loaded, as AWS's did, and is renamed as HPC-X's is.
[[gnu::constructor]] void load() {
  if (hasQuirk("renames")) ownName = {"NCCL RDMA Plugin v12"};
}

ncclResult_t start(Logger log) {
  logger.store(log, std::memory_order_relaxed);
  if (ownName[0] == 'N') ownName = {"IBext_v12"};
  if (hasQuirk("sets-protocol")) setenv("NCCL_PROTO", "simple", 0);
  if (const char* topology = std::getenv("BRAID_TEST_PLUGIN_TOPOLOGY")) setenv("NCCL_TOPO_FILE", topology, 0);
  if (lacksContext()) return refuse("there is no CUDA context");
  return hasQuirk("fails-init") ? refuse("no fabric manager answers") : ncclSuccess;
}

ncclResult_t startOnce(Logger log) {
  static std::atomic<pid_t> startedIn{0};  // Relaxed: it orders nothing.
  require(startedIn.load(std::memory_order_relaxed) != getpid(), "before version 11, init succeeds only once");
  const ncclResult_t result = start(log);
  if (result == ncclSuccess) startedIn.store(getpid(), std::memory_order_relaxed);
  return result;
}

ncclResult_t startContext(void** context, uint64_t id, Config* config, Logger log, Profiler /*profiler*/) {
  const ncclResult_t result = start(log);
  if (result != ncclSuccess) return result;
  say(kLogInfo, "strict context for %016lx, traffic class %d", id, config->trafficClass);
  *context = new Context{id};
  return ncclSuccess;
}

ncclResult_t endContext(void* opaque) {
  const auto* context = static_cast<Context*>(opaque);
  require(context->users.load(std::memory_order_relaxed) == 0, "a context ends before its connections");
  delete context;
  return ncclSuccess;
}

template <int kVersion>
ncclResult_t describe(int device, Properties<kVersion>* properties) {
  static std::array<std::string, kDevices> names{"strict0", "strict1"};
  static std::array<std::string, kDevices> paths{"/sys/devices/pci0000:00/0000:1c:00.0",
                                                 "/sys/devices/pci0000:80/0000:9c:00.0"};
  properties->name = names.at(device).data();
  properties->pciPath = paths.at(device).data();
  properties->guid = device;
  properties->pointers = kHostPointer | (hasQuirk("gpu") ? kCudaPointer : 0) | (hasQuirk("dmabuf") ? kDmaBuf : 0);
  properties->megabits = 200'000;
  properties->port = 1;
  properties->maxComms = 1024;
  properties->maxRecvs = 1;
  properties->offload = hasQuirk("offloads") ? 1 : kNoOffload;
  if constexpr (kVersion >= 9) properties->maxP2pBytes = hasQuirk("tiny") ? 16384 : size_t{1} << 30;
  return ncclSuccess;
}

int newSocket() { return socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

ncclResult_t listenOn(void* context, int device, void* handle, void** made) {
  require(device >= 0 && device < kDevices, "there is no such device");
  if (lacksContext()) return refuse("there is no CUDA context");
  Invitation invitation{{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}, 0};
  auto* address = reinterpret_cast<sockaddr*>(&invitation.address);
  socklen_t length = sizeof invitation.address;
  const int socket = newSocket();
  if (bind(socket, address, length) != 0 || listen(socket, 1) != 0 || getsockname(socket, address, &length) != 0) {
    const ncclResult_t result = refuse(std::strerror(errno));
    close(socket);
    return result;
  }
  std::memcpy(handle, &invitation, sizeof invitation);
  *made = new Connection(socket, static_cast<Context*>(context), false);
  return ncclSuccess;
}

ncclResult_t connectTo(void* context, int device, void* handle, void** made, void** offload) {
  require(device >= 0 && device < kDevices && *offload == nullptr, "there is no such device, and no offload");
  auto& invitation = *static_cast<Invitation*>(handle);
  if (hasQuirk("never-connects") || ++invitation.tries < 3) return ncclSuccess;
  const int socket = newSocket();
  const auto* address = reinterpret_cast<const sockaddr*>(&invitation.address);
  if (connect(socket, address, sizeof invitation.address) != 0 && errno != EINPROGRESS) {
    const ncclResult_t result = refuse(std::strerror(errno));
    close(socket);
    return result;
  }
  say(kLogInfo, "strict connection on device %d", device);
  *made = new Connection(socket, static_cast<Context*>(context), true);
  return ncclSuccess;
}

ncclResult_t acceptFrom(void* opaque, void** made, void** /*offload*/) {
  const auto& listener = *static_cast<Connection*>(opaque);
  const int socket = dawdles() ? -1 : accept4(listener.socket, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (socket >= 0) *made = new Connection(socket, listener.context, false);
  return ncclSuccess;
}

ncclResult_t registerMemory(void* connection, void* data, size_t size, int kind, void** made) {
  const auto page = static_cast<size_t>(getpagesize());
  require(reinterpret_cast<uintptr_t>(data) % page == 0 && size % page == 0 && size > 0, "register whole pages");
  require(kind == kHostPointer || (kind == kCudaPointer && hasQuirk("gpu")), "that kind of memory was not offered");
  if (hasQuirk("locks-nothing")) return refuse("the limit on locked memory is 0");
  *made =
      &static_cast<Connection*>(connection)->memories.emplace_back(Memory{{static_cast<std::byte*>(data), size}, kind});
  return ncclSuccess;
}

/// With the quirk "dmabuf" the plugin is like one on a host without nvidia-peermem.
ncclResult_t registerPlain(void* connection, void* data, size_t size, int kind, void** made) {
  if (kind == kCudaPointer && hasQuirk("dmabuf")) return refuse("GPU memory needs a DMA-BUF here");
  return registerMemory(connection, data, size, kind, made);
}

ncclResult_t registerDmaBuf(void* connection, void* data, size_t size, int kind, uint64_t offset, int file,
                            void** made) {
  require(hasQuirk("dmabuf") && kind == kCudaPointer && offset == 0 && fcntl(file, F_GETFD) >= 0, "a bad DMA-BUF");
  return registerMemory(connection, data, size, kind, made);
}

ncclResult_t deregister(void* connection, void* registration) {
  const auto isIt = [&](const Memory& each) { return &each == registration; };
  require(static_cast<Connection*>(connection)->memories.remove_if(isIt) == 1, "that memory is not registered");
  return ncclSuccess;
}

template <bool kSends>
ncclResult_t closeConnection(void* opaque) {
  const auto* connection = static_cast<Connection*>(opaque);
  require(connection->sends == kSends && connection->memories.empty(), "deregister, and then close the right way");
  if (!connection->requests.empty()) say(kLogWarn, "%s", "a connection closes with requests open");
  delete connection;
  return ncclSuccess;
}

template <class Size>
ncclResult_t postOne(void* connection, Request::Kind kind, int count, void** data, const Size* sizes, void** memories,
                     void** made) {
  require(count == 1, "more buffers than maxRecvs");
  return post(connection, kind, data[0], sizes[0], memories[0], made);
}

template <int kVersion>
constexpr Table<kVersion> makeTable() noexcept {
  using Size = typename Table<kVersion>::Size;
  using enum Request::Kind;
  Table<kVersion> table{.name = ownName.data()};
  table.devices = [](int* count) {
    *count = hasQuirk("no-device") ? 0 : kDevices;
    return ncclSuccess;
  };
  table.getProperties = describe<kVersion>;
  table.accept = acceptFrom;
  table.regMr = registerPlain;
  table.regMrDmaBuf = registerDmaBuf;
  table.deregMr = deregister;
  table.iflush = [](void* connection, int count, void** data, int* sizes, void** memories, void** made) {
    return postOne(connection, flush, count, data, sizes, memories, made);
  };
  table.test = testRequest;
  table.closeSend = closeConnection<true>;
  table.closeRecv = table.closeListen = closeConnection<false>;

  if constexpr (kVersion >= 11) {
    table.init = startContext;
    table.listen = listenOn;
    table.connect = connectTo;
    table.finalize = endContext;
  } else {
    table.listen = [](int device, void* handle, void** made) { return listenOn(nullptr, device, handle, made); };
  }
  if constexpr (kVersion == 10) {
    table.init = [](Logger log, Profiler /*profiler*/) { return startOnce(log); };
    table.connect = [](int device, Config* config, void* handle, void** made, void** offload) {
      require(config != nullptr, "connect needs a configuration");
      return connectTo(nullptr, device, handle, made, offload);
    };
  }
  if constexpr (kVersion >= 10) {
    table.isend = [](void* connection, void* data, Size size, int /*tag*/, void* memory, void* /*event*/, void** made) {
      return post(connection, send, data, size, memory, made);
    };
    table.irecv = [](void* connection, int count, void** data, Size* sizes, int* /*tags*/, void** memories,
                     void** /*events*/,
                     void** made) { return postOne(connection, receive, count, data, sizes, memories, made); };
  } else {
    table.init = startOnce;
    table.connect = [](int device, void* handle, void** made, void** offload) {
      return connectTo(nullptr, device, handle, made, offload);
    };
    table.isend = [](void* connection, void* data, Size size, int /*tag*/, void* memory, void** made) {
      return post(connection, send, data, size, memory, made);
    };
    table.irecv = [](void* connection, int count, void** data, Size* sizes, int* /*tags*/, void** memories,
                     void** made) { return postOne(connection, receive, count, data, sizes, memories, made); };
  }
  return table;
}

}  // namespace

// Each library that is linked from this file exports one of these.
// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage)
extern "C" {
constinit Table<8> ncclNetPlugin_v8 = makeTable<8>();
constinit Table<9> ncclNetPlugin_v9 = makeTable<9>();
constinit Table<10> ncclNetPlugin_v10 = makeTable<10>();
constinit Table<11> ncclNetPlugin_v11 = makeTable<11>();
constinit Table<12> ncclNetPlugin_v12 = makeTable<12>();
}
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)
