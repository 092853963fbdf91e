#include "topology/formats/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>

#include "base/descriptor.hpp"

namespace braid::topology {
namespace {

[[noreturn]] void failOn(std::string_view action, const std::string& path) {
  fail(ncclInvalidArgument, "cannot {} {}: {}", action, path, explainErrno(errno));
}

bool writeAll(const Descriptor& file, std::string_view content) {
  while (file && !content.empty()) {
    const ssize_t written = write(file.get(), content.data(), content.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) content.remove_prefix(written);
  }
  return static_cast<bool>(file);
}

}  // namespace

std::string readFile(const std::string& path, size_t limit) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) failOn("read", path);
  std::string content;
  std::array<char, 16384> buffer{};
  while (content.size() < limit) {
    const ssize_t count = read(file.get(), buffer.data(), std::min(buffer.size(), limit - content.size()));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) failOn("read", path);
    if (count > 0) content.append(buffer.data(), count);
  }
  return content;
}

void writeFile(const std::string& path, std::string_view content) {
  constexpr int kFlags = O_WRONLY | O_CREAT | O_CLOEXEC;
  struct stat old{};
  const bool exists = lstat(path.c_str(), &old) == 0;
  // A link or a device, such as /dev/stdout, must stay what it is.
  if (exists && !S_ISREG(old.st_mode)) {
    if (!writeAll(Descriptor(open(path.c_str(), kFlags | O_TRUNC, 0666)), content)) failOn("write", path);
    return;
  }
  const std::string draft = text("{}.{}.part", path, gettid());
  const Descriptor file(open(draft.c_str(), kFlags | O_EXCL, exists ? old.st_mode & 0777 : 0666));
  if (writeAll(file, content) && std::rename(draft.c_str(), path.c_str()) == 0) return;
  const int cause = errno;
  if (file) unlink(draft.c_str());
  errno = cause;
  failOn("write", path);
}

bool isSameFile(const std::string& left, const std::string& right) {
  struct stat first{};
  struct stat second{};
  return stat(left.c_str(), &first) == 0 && stat(right.c_str(), &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino;
}

std::string realPath(const std::string& path) {
  std::array<char, PATH_MAX> resolved{};
  return realpath(path.c_str(), resolved.data()) != nullptr ? resolved.data() : "";
}

}  // namespace braid::topology
