// Shows the virtual GPUs to programs that find NVML's functions through dlsym, as ctypes does.
//
// Each virtual GPU has a handle of its own, which any of NVML's hundreds of functions may be given. So every function
// that is looked up gets a wrapper, from a fixed pool, that puts the real GPU's handle in its place.
#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <functional>

#include "devices.hpp"
#include "function.hpp"
#include "hooks.hpp"
#include "ledger.hpp"

namespace braid::virtual_gpus {
namespace {

constexpr int kInvalidArgument = 2;
constexpr int kFunctionNotFound = 13;

/// nvmlMemory_t and nvmlMemory_v2_t.
struct Memory {
  uint64_t total, free, used;
};
struct MemoryV2 {
  unsigned version;
  uint64_t total, reserved, free, used;
};

constinit std::atomic<void*> nvmlLibrary{nullptr};
/// A virtual GPU's handle is the address of its element, which holds the real GPU's handle.
constinit std::array<std::atomic<Word>, kMostGpus> handles{};

std::optional<int> indexOfHandle(Word handle) {
  const Word offset = handle - toWord(handles.data());
  if (offset >= sizeof handles) return std::nullopt;
  return static_cast<int>(offset / sizeof handles[0]);
}

/// One call. Of NVML's functions, none has more than eight arguments, or a device after the second.
struct Call {
  using Arguments = std::array<Word, 8>;
  void* function;
  Arguments arguments;

  [[nodiscard]] int forward() const {
    Arguments real = arguments;
    for (const int position : {0, 1}) {
      if (const auto index = indexOfHandle(real[position]))
        real[position] = handles[*index].load(std::memory_order_relaxed);
    }
    return std::apply(reinterpret_cast<int (*)(Word, Word, Word, Word, Word, Word, Word, Word)>(function), real);
  }

  template <class T>
  [[nodiscard]] T& output(int position) const {
    return *fromWord<T*>(arguments[position]);
  }
};

int giveHandle(int index, Word* handle) {
  if (index < 0 || index >= machine().gpus || handle == nullptr) return kInvalidArgument;
  const std::string_view name = machine().nvml.data();
  unsigned number = 0;
  const bool isNumber = std::from_chars(name.begin(), name.end(), number).ec == std::errc{};
  void* find = realDlsym()(nvmlLibrary.load(std::memory_order_acquire),
                           isNumber ? "nvmlDeviceGetHandleByIndex_v2" : "nvmlDeviceGetHandleByUUID");
  if (find == nullptr) return kFunctionNotFound;
  Word real = 0;
  const int result = Call{find, {isNumber ? number : toWord(machine().nvml.data()), toWord(&real)}}.forward();
  if (result != kSuccess) return result;
  handles[index].store(real, std::memory_order_relaxed);
  *handle = toWord(&handles[index]);
  return result;
}

int forwardCall(const Call& call) { return call.forward(); }

int countGpus(const Call& call) {
  const int result = call.forward();
  if (result == kSuccess && call.output<unsigned>(0) > 0) call.output<unsigned>(0) = machine().gpus;
  return result;
}

int findByIndex(const Call& call) {
  return giveHandle(fromWord<int>(call.arguments[0]), fromWord<Word*>(call.arguments[1]));
}

int findByUuid(const Call& call) {
  const auto* uuid = fromWord<const char*>(call.arguments[0]);
  const std::optional<int> index = uuid != nullptr ? indexInUuid(uuid) : std::nullopt;
  return index ? giveHandle(*index, fromWord<Word*>(call.arguments[1])) : call.forward();
}

/// All the virtual GPUs have the real one's address, and the first answers to it. NCCL looks for the answer among the
/// handles that it got by index.
int findByAddress(const Call& call) {
  const int result = call.forward();
  Word first = 0;
  if (result == kSuccess && giveHandle(0, &first) == kSuccess &&
      call.output<Word>(1) == handles[0].load(std::memory_order_relaxed))
    call.output<Word>(1) = first;
  return result;
}

/// Makes the call, and then lets `adjust` change its answer if it was about a virtual GPU.
template <void (*Adjust)(const Call&, int index)>
int describe(const Call& call) {
  const int result = call.forward();
  if (const auto index = indexOfHandle(call.arguments[0]); index && result == kSuccess) Adjust(call, *index);
  return result;
}

void adjustIndex(const Call& call, int index) { call.output<unsigned>(1) = index; }

void adjustUuid(const Call& call, int index) {
  std::array<char, sizeof "GPU-01234567"> start{};
  const size_t length = std::snprintf(start.data(), start.size(), "GPU-%08x", uuidPrefix(index));
  char* uuid = &call.output<char>(1);
  if (std::strlen(uuid) >= length) std::copy_n(start.data(), length, uuid);
}

/// NVML cannot tell which virtual GPU holds what, so each shows an equal part of the real one's use.
template <class Struct>
void adjustMemory(const Call& call, int /*index*/) {
  auto& memory = call.output<Struct>(1);
  for (uint64_t* bytes : {&memory.total, &memory.free, &memory.used}) *bytes = ledger::shareOf(*bytes);
  if constexpr (std::is_same_v<Struct, MemoryV2>) memory.reserved = ledger::shareOf(memory.reserved);
}

using Handler = int (*)(const Call&);

Handler handlerOf(std::string_view symbol) {
  constexpr std::pair<std::string_view, Handler> kHandlers[] = {
      {"nvmlDeviceGetCount", countGpus},
      {"nvmlDeviceGetCount_v2", countGpus},
      {"nvmlDeviceGetHandleByIndex", findByIndex},
      {"nvmlDeviceGetHandleByIndex_v2", findByIndex},
      {"nvmlDeviceGetHandleByUUID", findByUuid},
      {"nvmlDeviceGetHandleByPciBusId", findByAddress},
      {"nvmlDeviceGetHandleByPciBusId_v2", findByAddress},
      {"nvmlDeviceGetIndex", describe<adjustIndex>},
      {"nvmlDeviceGetUUID", describe<adjustUuid>},
      {"nvmlDeviceGetMemoryInfo", describe<adjustMemory<Memory>>},
      {"nvmlDeviceGetMemoryInfo_v2", describe<adjustMemory<MemoryV2>>},
  };
  for (const auto& [name, handler] : kHandlers) {
    if (name == symbol) return handler;
  }
  return forwardCall;
}

/// NVML has about 400 functions, and some bindings look them all up.
constexpr size_t kWrappers = 640;

struct Wrapped {
  std::atomic<void*> function{nullptr};
  std::atomic<Handler> handler{nullptr};
};
constinit std::array<Wrapped, kWrappers> wrapped{};

[[gnu::noinline]] int callWrapped(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h,
                                  const Wrapped& which) {
  const Call call{which.function.load(std::memory_order_acquire), {a, b, c, d, e, f, g, h}};
  return which.handler.load(std::memory_order_acquire)(call);
}

template <size_t Slot>
int wrapper(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h) {
  return callWrapped(a, b, c, d, e, f, g, h, wrapped[Slot]);
}

constexpr auto kWrapperOfSlot = []<size_t... Slot>(std::index_sequence<Slot...>) {
  return std::array<decltype(&wrapper<0>), kWrappers>{wrapper<Slot>...};
}(std::make_index_sequence<kWrappers>{});

/// nvidia-smi gives handles to private interfaces too, and the `braid` command reports on the real hardware.
bool showsRealMachine() {
  const std::string_view program = program_invocation_short_name;
  return program == "nvidia-smi" || program == "braid";
}

}  // namespace

void* hookNvml(void* library, std::string_view symbol, void* found) {
  // nvmlErrorString is the one function that does not return an int.
  if (symbol == "nvmlErrorString" || showsRealMachine()) return found;
  if (symbol.starts_with("nvmlDeviceGetHandleBy")) nvmlLibrary.store(library, std::memory_order_release);
  for (size_t slot = 0; slot < kWrappers; ++slot) {
    void* holder = nullptr;
    if (!wrapped[slot].function.compare_exchange_strong(holder, found, std::memory_order_acq_rel) && holder != found)
      continue;
    wrapped[slot].handler.store(handlerOf(symbol), std::memory_order_release);
    return reinterpret_cast<void*>(kWrapperOfSlot[slot]);
  }
  return nullptr;  // The real function would crash on a virtual GPU's handle.
}

}  // namespace braid::virtual_gpus
