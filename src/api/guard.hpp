// The one place where exceptions become result codes.
#pragma once

#include <nccl.h>

#include <exception>
#include <string_view>
#include <type_traits>

#include "base/error.hpp"

namespace braid::api {

/// The text that ncclGetLastError returns. There is one for the process, since clients ask from other threads.
void setLastError(std::string_view cause);
/// Valid on the calling thread until it asks again.
const char* lastError();

/// Records, logs and returns the exception being handled, and poisons the open group with it.
ncclResult_t reportCurrentError(const char* function) noexcept;

/// A body that returns a bool says with it whether its work is still in progress.
template <class Body>
ncclResult_t guarded(const char* function, Body&& body) {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return ncclSuccess;
    } else {
      return body() ? ncclInProgress : ncclSuccess;
    }
  } catch (const std::exception&) {
    return reportCurrentError(function);
  }
}

template <class T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail(ncclInvalidArgument, "{} is NULL", name);
  return *pointer;
}

}  // namespace braid::api
