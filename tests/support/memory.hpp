// Memory on a rank's device.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "support/job.hpp"

namespace braid::test {

/// Hands out memory that the caller keeps alive.
using Placer = std::function<std::byte*(size_t bytes)>;

class Memory {
 public:
  Memory(const Rank& rank, size_t bytes, const Placer& place = {});

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] size_t size() const { return bytes_; }

  /// Both come after the work on the rank's stream, and return when done.
  void write(size_t offset, std::span<const std::byte> bytes) const {
    copy(data() + offset, bytes.data(), bytes.size());
  }
  void read(size_t offset, std::span<std::byte> bytes) const { copy(bytes.data(), data() + offset, bytes.size()); }

 private:
  void copy(void* to, const void* from, size_t bytes) const;

  const Rank& rank_;
  size_t bytes_;
  std::shared_ptr<std::byte> data_;
};

template <class T>
class Array : public Memory {
 public:
  Array(const Rank& rank, const std::vector<T>& values) : Memory(rank, values.size() * sizeof(T)) { set(values); }
  Array(const Rank& rank, size_t count, T value) : Array(rank, std::vector<T>(count, value)) {}

  [[nodiscard]] T* at(size_t index) const { return reinterpret_cast<T*>(data()) + index; }
  void set(const std::vector<T>& values) const { write(0, std::as_bytes(std::span(values))); }

  [[nodiscard]] std::vector<T> values() const {
    std::vector<T> all(size() / sizeof(T));
    read(0, std::as_writable_bytes(std::span(all)));
    return all;
  }
};

/// A small all-reduce, checked.
void expectWorking(const Rank& rank, ncclComm_t comm);

}  // namespace braid::test
