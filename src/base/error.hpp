// Inside the library an error is an exception that carries an NCCL result code and a message. src/api/guard.hpp turns
// it back into a result code at the C boundary.
#pragma once

#include <nccl.h>

#include <exception>
#include <memory>
#include <string>

#include "base/text.hpp"

namespace braid {

/// Error does not derive from std::runtime_error, whose copies share their text in a way that ThreadSanitizer cannot
/// follow.
class Error : public std::exception {
 public:
  Error(ncclResult_t code, std::string cause) : code_(code), cause_(std::make_shared<std::string>(std::move(cause))) {}
  [[nodiscard]] ncclResult_t code() const { return code_; }
  [[nodiscard]] const char* what() const noexcept override { return cause_->c_str(); }

 private:
  ncclResult_t code_;
  std::shared_ptr<const std::string> cause_;  ///< Shared, so that copying cannot throw.
};

/// Throws an Error with a formatted message. It stays out of line so that checks add little code to hot paths.
template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ncclResult_t code, fmt::format_string<const Args&...> pattern,
                                                 const Args&... arguments) {
  throw Error(code, text(pattern, arguments...));
}

/// Converts an error code received from another process. A value that is not among the errors that every NCCL client
/// knows becomes ncclInternalError.
constexpr ncclResult_t errorCode(int32_t received) {
  return received > ncclSuccess && received <= ncclRemoteError ? static_cast<ncclResult_t>(received)
                                                               : ncclInternalError;
}

/// The message for an errno value. For EMFILE it adds the open-file limit and how to raise it.
std::string explainErrno(int number);

/// Throws ncclSystemError for the current errno. `action` completes "cannot ...".
[[noreturn]] void failErrno(std::string_view action);

/// The exception being handled, as an Error. Call it only inside a catch block.
Error currentError();

}  // namespace braid
