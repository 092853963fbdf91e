// The move-only owner of a file descriptor.
#pragma once

#include <unistd.h>

#include <utility>

#include "base/error.hpp"

namespace braid {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  /// Takes the result of a system call, and throws "cannot `action`" if that failed.
  Descriptor(int result, std::string_view action) : number_(result) {
    if (result < 0) failErrno(action);
  }
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

}  // namespace braid
