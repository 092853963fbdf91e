#include "mps.hpp"

#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <ranges>
#include <string>

namespace braid::cli {
namespace {

constexpr const char* kMpsControl = "nvidia-cuda-mps-control";
constexpr std::array kMpsFolders{"CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"};

bool succeeds(const std::string& script) { return std::system(script.c_str()) == 0; }  // NOLINT(*-command-processor)

/// A handler that does nothing. SIG_IGN would be inherited by the daemon.
void survive(int /*signal*/) {}

[[noreturn]] void keepDaemon(int line, const std::string& folder) {
  // A signal to the whole job, as from Ctrl-C or a scheduler, must not end the daemon before its clients.
  setsid();
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGPIPE}) std::signal(number, survive);
  std::signal(SIGCHLD, SIG_DFL);
  for (const char* variable : kMpsFolders) setenv(variable, folder.c_str(), 1);
  if (char word = 0; succeeds(text("timeout 60 {} -d </dev/null", kMpsControl))) {
    if (write(line, &word, 1) == 1) TEMP_FAILURE_RETRY(read(line, &word, 1));
    if (!succeeds(text("echo quit | timeout 20 {}", kMpsControl)))
      std::fprintf(stderr, "braid: the MPS daemon has not ended; it waits for any process that still uses the GPU\n");
  }
  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
  _exit(0);
}

/// The daemon serves the GPUs that its own CUDA_VISIBLE_DEVICES names, and numbers them from 0 for its clients.
void renumberVisibleGpus() {
  const char* value = std::getenv("CUDA_VISIBLE_DEVICES");
  std::vector<std::string> names;
  for (const std::string_view part : split(value != nullptr ? value : "", ',')) {
    const std::string_view name = trim(part);
    const bool isIndex = name.find_first_of("0123456789") == 0;
    if (!isIndex && !name.starts_with("GPU-") && !name.starts_with("MIG-")) break;  // CUDA reads no further either.
    names.push_back(isIndex ? std::to_string(names.size()) : std::string(name));
  }
  if (!names.empty()) setenv("CUDA_VISIBLE_DEVICES", join(names, ",").c_str(), 1);
}

}  // namespace

bool isMpsInstalled() {
  const char* path = std::getenv("PATH");
  for (const auto part : std::views::split(std::string_view(path != nullptr ? path : ""), ':')) {
    const std::filesystem::path folder(std::string(part.begin(), part.end()));
    if (access((folder / kMpsControl).c_str(), X_OK) == 0) return true;
  }
  return false;
}

PrivateMps::PrivateMps() {
  if (!isMpsInstalled())
    fail(ncclSystemError, "cannot start MPS: {}, a part of NVIDIA's driver, is not on PATH", kMpsControl);
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) failErrno("start MPS");
  line_ = Descriptor(ends[0]);
  Descriptor keepersEnd(ends[1]);
  std::string folder = std::filesystem::absolute(std::filesystem::temp_directory_path()) / "braid-mps-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) failErrno(text("make the folder {} for MPS", folder));
  keeper_ = fork();
  if (keeper_ == 0) {
    line_ = {};
    keepDaemon(keepersEnd.get(), folder);
  }
  keepersEnd = {};
  if (char word = 0; TEMP_FAILURE_RETRY(read(line_.get(), &word, 1)) != 1) {
    end();
    rmdir(folder.c_str());  // In case there was no keeper to remove it.
    fail(ncclSystemError, "cannot start MPS: `{} -d` failed", kMpsControl);
  }
  for (const char* variable : kMpsFolders) setenv(variable, folder.c_str(), 1);
  renumberVisibleGpus();
}

void PrivateMps::end() {
  line_ = {};
  if (keeper_ > 0) TEMP_FAILURE_RETRY(waitpid(keeper_, nullptr, 0));
}

}  // namespace braid::cli
