// The `braid` command.
#include <CLI/CLI.hpp>

#include <cstdio>
#include <cstdlib>

#include "base/settings.hpp"
#include "bench/local_ranks.hpp"
#include "bootstrap/limits.hpp"
#include "run.hpp"
#include "status/commands.hpp"
#include "topology/commands.hpp"

namespace {

void printSettings() {
  for (const braid::SettingRow& row : braid::settingRows()) {
    const char* value = std::getenv(row.name);
    std::puts(braid::text("{}{}{}\n    {} ({}; default: {})", row.name, value != nullptr ? "=" : "",
                          value != nullptr ? value : "", row.help, row.type,
                          row.fallback.empty() ? "unset" : row.fallback)
                  .c_str());
  }
}

int dispatch(int argc, char** argv) {
  CLI::App app("Braid: collective communication behind NCCL's C ABI", "braid");
  app.set_version_flag("--version", BRAID_VERSION);
  app.require_subcommand(1);

  braid::bench::Options options;
  braid::bench::LocalOptions local;
  CLI::App* bench = app.add_subcommand("bench", "Start ranks on this host, sweep sizes, and check every result");
  bench->add_option("-n,--ranks", local.ranks, "How many processes")
      ->check(CLI::Range(1, braid::kMaxRanks))
      ->capture_default_str();
  bench->add_option("--device", local.device, "Where the buffers live; the default follows BRAID_DEVICE")
      ->check(CLI::IsMember({"auto", "cpu", "gpu"}));
  bench->add_option("--vs", local.rival, "Another libnccl.so.2 to run on the same work")->check(CLI::ExistingFile);
  braid::bench::addOptions(*bench, options);

  int copies = 0;
  CLI::App* run = app.add_subcommand("run", "Run a command with Braid in NCCL's place: braid run [-n N] -- COMMAND");
  run->add_option("-n,--ranks", copies, "Start this many, with RANK, WORLD_SIZE and the like set")
      ->check(CLI::Range(1, braid::kMaxRanks));
  const CLI::App* env = app.add_subcommand("env", "List the settings, with their defaults and values");
  braid::cli::addTopologyCommands(app);
  braid::cli::addStatusCommands(app);

  // The command's words must reach it untouched, so the parser never sees them.
  char** const end = argv + argc;
  char** const dashes = std::find(argv, end, std::string_view("--"));
  CLI11_PARSE(app, static_cast<int>(dashes - argv), argv);
  if (run->parsed()) {
    if (end - dashes < 2) throw std::invalid_argument("run needs a command after --");
    return braid::cli::runCommand({dashes + 1, end}, copies);
  }
  if (dashes != end) throw std::invalid_argument("only run takes a command after --");
  if (env->parsed()) {
    printSettings();
    return 0;
  }
  return bench->parsed() ? braid::bench::runOnLocalRanks(local, options) : 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return dispatch(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "braid: %s\n", error.what());
    return 1;
  }
}
