// Small services of the operating system.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <thread>

namespace braid {

std::string hostName();
void fillRandom(std::span<std::byte> bytes);

template <class T>
T randomValue() {
  T value{};
  fillRandom(std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

/// Raises the soft open-file limit to the hard one, as NCCL's users expect.
void raiseOpenFileLimit();

/// Starts a thread that takes none of the host program's signals. `name` has at most 15 characters.
std::thread startThread(const char* name, std::function<void()> body);

}  // namespace braid
