#include "base/error.hpp"

#include <sys/resource.h>

#include <cerrno>
#include <system_error>

namespace braid {

std::string explainErrno(int number) {
  std::string cause = std::system_category().message(number);
  if (rlimit limit{}; number == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    cause += text(" (the open-file limit is {}; raise it with ulimit -n)", limit.rlim_cur);
  }
  return cause;
}

void failErrno(std::string_view action) {
  const int number = errno;
  fail(ncclSystemError, "cannot {}: {}", action, explainErrno(number));
}

Error currentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ncclSystemError, "out of host memory"};
  } catch (const std::system_error& error) {
    return {ncclSystemError, error.what()};
  } catch (const std::exception& error) {
    return {ncclInternalError, error.what()};
  }
}

}  // namespace braid
