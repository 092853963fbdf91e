// Errors are exceptions that carry an NCCL result code. src/api/guard.hpp turns them back into codes.
#pragma once

#include <nccl.h>

#include <exception>
#include <memory>
#include <string>

#include "base/text.hpp"

namespace braid {

/// Not a runtime_error, whose copies share their text in a way that ThreadSanitizer cannot follow.
class Error : public std::exception {
 public:
  Error(ncclResult_t code, std::string cause) : code_(code), cause_(std::make_shared<std::string>(std::move(cause))) {}
  [[nodiscard]] ncclResult_t code() const { return code_; }
  [[nodiscard]] const char* what() const noexcept override { return cause_->c_str(); }

 private:
  ncclResult_t code_;
  std::shared_ptr<const std::string> cause_;  ///< Shared, so that copying cannot throw.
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
