// The `braid` command.
#include <CLI/CLI.hpp>

#include <cstdio>

#include "bench/local_ranks.hpp"
#include "bootstrap/limits.hpp"
#include "env.hpp"
#include "help.hpp"
#include "run.hpp"
#include "status/commands.hpp"
#include "topology/commands.hpp"
#include "tune/command.hpp"

namespace {

constexpr const char* kOverview = R"(Examples:
  braid bench -n 4                                     check and time an all-reduce between 4 ranks
  braid run -- torchrun --nproc-per-node 4 train.py    put Braid under a PyTorch job

`braid COMMAND --help` describes a command.)";

constexpr const char* kBenchNotes =
    R"(Under mpirun, srun or torchrun, and without -n, each process is one rank of that job.

Examples:
  braid bench -n 4 --device cpu
  braid bench -n 2 -c all_gather,broadcast -d bfloat16 -e 16M
  braid bench -n 2 --vs /usr/lib/x86_64-linux-gnu/libnccl.so.2)";

constexpr const char* kTuneNotes =
    R"(It times the automatic choice beside every algorithm and protocol forced in turn, fits the cost
model's constants to those times, and ends with a line to export. Ranks start as in `braid bench`.

Examples:
  braid tune -n 4
  braid tune -n 8 -c all_reduce,all_gather --json 8.json
  braid tune --from 4.json 8.json)";

constexpr const char* kRunNotes =
    R"(The command follows `--`. It and its children load Braid wherever they would load libnccl.so.2.
With -n, the first rank that fails ends the others, and its exit status is braid's.

Examples:
  braid run -- torchrun --nproc-per-node 4 train.py
  braid run -n 4 -- python train.py)";

constexpr const char* kEnvNotes = "It also warns of a misspelt BRAID_* variable, and fails on a bad value.";

CLI::App* addBench(CLI::App& app, braid::bench::LocalOptions& local, braid::bench::Options& options) {
  CLI::App* bench = app.add_subcommand("bench", "Time collectives over a range of sizes, and check every result");
  bench->footer(kBenchNotes);
  braid::bench::addLocalOptions(*bench, local);
  braid::bench::addOptions(*bench, options);
  return bench;
}

CLI::App* addTune(CLI::App& app, braid::tune::Options& options) {
  CLI::App* tune = app.add_subcommand("tune", "Check the choice of algorithm, and fit it to this machine");
  tune->footer(kTuneNotes);
  braid::bench::addRankOptions(*tune, options.local);
  braid::bench::addSweepOptions(*tune, options.sweep);
  tune->add_option("--json", options.sweep.json, "Save the times in this new file, or with - print only them");
  tune->add_option("--from", options.files, "Measure nothing, and fit to the times in these files")->type_name("FILE");
  return tune;
}

int runTune(const CLI::App& tune, const braid::tune::Options& options) {
  if (options.files.empty()) return braid::tune::measureAndFit(options);
  for (const CLI::Option* given : tune.parse_order()) {
    if (given->get_name() == "--from") continue;
    throw std::invalid_argument("--from measures nothing, so it has no use for " + given->get_name());
  }
  braid::tune::fitToFiles(options.files);
  return 0;
}

CLI::App* addRun(CLI::App& app, int& copies) {
  CLI::App* run = app.add_subcommand("run", "Run a command with Braid in NCCL's place: braid run [-n N] -- COMMAND");
  run->footer(kRunNotes)->prefix_command();
  run->add_option("-n,--ranks", copies, "Start this many copies, with RANK, WORLD_SIZE and the like set")
      ->check(CLI::Range(1, braid::kMaxRanks));
  return run;
}

int dispatch(int argc, char** argv) {
  CLI::App app("Braid: collective communication for GPUs and CPUs, behind NCCL's C ABI", "braid");
  app.set_version_flag("--version", BRAID_VERSION);
  app.require_subcommand(0, 1);
  app.formatter(std::make_shared<braid::cli::HelpFormatter>());
  app.group("Commands");

  braid::bench::Options options;
  braid::bench::LocalOptions local;
  braid::tune::Options tuning;
  int copies = 0;
  const CLI::App* bench = addBench(app, local, options);
  const CLI::App* tune = addTune(app, tuning);
  const CLI::App* run = addRun(app, copies);
  const CLI::App* env = app.add_subcommand("env", "List every setting, with its default and value")->footer(kEnvNotes);
  braid::cli::addTopologyCommands(app);
  braid::cli::addStatusCommands(app);
  app.footer(kOverview);  // Last, or the commands would inherit it.

  // The command's words must reach it untouched, so the parser never sees them.
  char** const end = argv + argc;
  char** const dashes = std::find(argv, end, std::string_view("--"));
  CLI11_PARSE(app, static_cast<int>(dashes - argv), argv);
  if (run->parsed()) {
    if (const auto stray = run->remaining(); !stray.empty()) {
      throw std::invalid_argument("run needs a command after --, and has no use for '" + stray.front() + "' before it");
    }
    if (end - dashes < 2) throw std::invalid_argument("run needs a command after --");
    return braid::cli::runCommand({dashes + 1, end}, copies);
  }
  if (dashes != end) throw std::invalid_argument("only run takes a command after --");
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return 2;
  }
  if (tune->parsed()) return runTune(*tune, tuning);
  if (env->parsed()) braid::cli::printSettings();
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
