// Errors are exceptions that carry an NCCL result code. src/api/guard.hpp turns them back into codes.
#pragma once

#include <nccl.h>

#include <stdexcept>
#include <string>

#include "base/text.hpp"

namespace braid {

class Error : public std::runtime_error {
 public:
  Error(ncclResult_t code, const std::string& cause) : std::runtime_error(cause), code_(code) {}
  [[nodiscard]] ncclResult_t code() const { return code_; }

 private:
  ncclResult_t code_;
};

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ncclResult_t code, fmt::format_string<const Args&...> pattern,
                                                 const Args&... arguments) {
  throw Error(code, text(pattern, arguments...));
}

/// An error code that came from another process, kept to the codes that every client knows.
constexpr ncclResult_t errorCode(int32_t received) {
  return received > ncclSuccess && received <= ncclRemoteError ? static_cast<ncclResult_t>(received)
                                                               : ncclInternalError;
}

/// The system's words for an errno value, with the limit and its mend where a limit is the cause.
std::string explainErrno(int number);

/// Throws ncclSystemError for the current errno. `action` completes "cannot ...".
[[noreturn]] void failErrno(std::string_view action);

/// The exception being handled, as an Error. Call it only inside a catch block.
Error currentError();

}  // namespace braid
