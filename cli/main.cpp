// The `braid` command: declares each subcommand's options, and dispatches to it. CLI11 is slow to compile, so only this
// file and bench/options.cpp, which braid-bench-mpi shares, include it.
#include <CLI/CLI.hpp>

#include <cstdio>

#include "bench/local_ranks.hpp"
#include "bootstrap/limits.hpp"
#include "env.hpp"
#include "help.hpp"
#include "run.hpp"
#include "status/commands.hpp"
#include "suggestions.hpp"
#include "topology/actions.hpp"
#include "tune/command.hpp"
#include "virtual_gpus/limits.hpp"

namespace braid {
namespace {

constexpr const char* kOverview = R"(Examples:
  braid bench -n 4                                     check and time an all-reduce between 4 ranks
  braid run -- torchrun --nproc-per-node 4 train.py    put Braid under a PyTorch job

`braid help COMMAND` describes a command.)";

constexpr const char* kBenchNotes =
    R"(Under mpirun, srun or torchrun, and without -n, each process is one rank of that job.

Examples:
  braid bench -n 4 --device cpu
  braid bench -n 2 -c all_gather,broadcast -d bfloat16 -e 16M
  braid bench -n 2 --vs /usr/lib/x86_64-linux-gnu/libnccl.so.2)";

constexpr const char* kTuneNotes =
    R"(It times the automatic choice beside every algorithm and protocol forced in turn, fits the cost
model's constants to those times, and ends with a line to export if the fit is good. Ranks start as
in `braid bench`.

Examples:
  braid tune -n 4
  braid tune -n 8 -c all_reduce,all_gather --json 8.json
  braid tune --from 4.json 8.json)";

constexpr const char* kRunNotes =
    R"(The command follows `--`. It and its children load Braid wherever they would load libnccl.so.2.
With -n, the first rank that fails ends the others, and its exit status is braid's.

Examples:
  braid run -- torchrun --nproc-per-node 4 train.py
  braid run -n 4 --prefix -- python train.py
  braid run --gpus 4 -- torchrun --nproc-per-node 4 train.py
  braid run --gloo -- torchrun --nproc-per-node 4 train_on_cpus.py)";

constexpr const char* kEnvNotes =
    R"(Values come from the environment, then $NCCL_CONF_FILE or ~/.nccl.conf, then /etc/nccl.conf.
It warns of mistyped names and bad values, and fails if one of them would end a job.

Examples:
  braid env --set
  braid env ib socket --json)";

void addRankOptions(CLI::App& app, bench::LocalOptions& local) {
  app.add_option("-n,--ranks", local.ranks, "Start this many processes; without it, a launcher's ranks run, or else 4")
      ->check(CLI::Range(1, kMaxRanks));
  app.add_option("--device", local.device, "Where the buffers live; the default follows BRAID_DEVICE")
      ->check(CLI::IsMember({"auto", "cpu", "gpu"}));
}

CLI::App* addBench(CLI::App& app, bench::LocalOptions& local, bench::Options& options) {
  CLI::App* bench = app.add_subcommand("bench", "Time collectives over a range of sizes, and check every result");
  bench->footer(kBenchNotes);
  addRankOptions(*bench, local);
  bench->add_option("--vs", local.rival, "Another libnccl.so.2 to run on the same work")->check(CLI::ExistingFile);
  bench->add_option("--idle", local.idleCommunicators, "Keep this many further communicators open, and unused")
      ->check(CLI::Range(0, 64));
  bench->add_flag("--startup", local.startup, "Measure the time and memory that communicators take, not calls");
  bench->add_option("--made-up", local.madeUpRanks, "Measure one CPU rank's init among this many made-up ranks")
      ->check(CLI::Range(2, kMaxRanks))
      ->excludes("--ranks", "--vs", "--idle");
  bench::addOptions(*bench, options);
  return bench;
}

CLI::App* addTune(CLI::App& app, tune::Options& options) {
  CLI::App* tune = app.add_subcommand("tune", "Check the choice of algorithm, and fit it to this machine");
  tune->footer(kTuneNotes);
  addRankOptions(*tune, options.local);
  bench::addSweepOptions(*tune, options.sweep);
  tune->add_option("--json", options.sweep.json, "Save the times in this new file, or with - print only them");
  tune->add_option("--from", options.files, "Measure nothing, and fit to the times in these files")->type_name("FILE");
  return tune;
}

int runTune(const CLI::App& tune, const tune::Options& options) {
  if (options.files.empty()) return tune::measureAndFit(options);
  for (const CLI::Option* given : tune.parse_order()) {
    if (given->get_name() == "--from") continue;
    throw std::invalid_argument("--from measures nothing, so it has no use for " + given->get_name());
  }
  tune::fitToFiles(options.files);
  return 0;
}

CLI::App* addRun(CLI::App& app, cli::RunOptions& options) {
  CLI::App* run = app.add_subcommand("run", "Run a command with Braid in NCCL's place: braid run [-n N] -- COMMAND");
  run->footer(kRunNotes)->prefix_command();
  CLI::Option* ranks =
      run->add_option("-n,--ranks", options.ranks, "Start this many copies, with RANK, WORLD_SIZE and the like set")
          ->check(CLI::Range(1, kMaxRanks));
  run->add_flag("--prefix", options.prefixesOutput, "Start each line of output with its rank, as in [2]")->needs(ranks);
  run->add_flag("--gloo", options.replacesGloo, "Also take Gloo's place, in a PyTorch job on CPUs");
  run->add_flag("--no-custom-all-reduce", options.disablesCustomAllReduces,
                "Make vLLM and SGLang leave their all-reduces to Braid");
  CLI::Option* gpus =
      run->add_option("--gpus", options.gpus, "Show the command this many GPUs, made from one; starts MPS if installed")
          ->check(CLI::Range(1, virtual_gpus::kMostGpus));
  CLI::Option* mps = run->add_flag_callback(
      "--mps", [&] { options.startsMps = true; }, "Run it under a private daemon of MPS, for ranks that share a GPU");
  run->add_flag_callback("--no-mps", [&] { options.startsMps = false; }, "With --gpus, start no MPS")->excludes(mps);
  CLI::Option* keep = run->add_flag("--keep-nccl", options.keepsNccl,
                                    "Leave the command its own NCCL, and apply only the other options");
  run->add_flag("--zero-copy", options.registersSegments,
                "Have PyTorch register its GPU memory, so that large calls need no copy")
      ->excludes(gpus, keep);
  return run;
}

int runAfterDashes(const CLI::App& run, std::span<char*> command, const cli::RunOptions& options) {
  if (const auto stray = run.remaining(); !stray.empty()) {
    if (stray.front().starts_with('-')) throw std::invalid_argument(cli::describeUnknown(run, stray.front()));
    throw std::invalid_argument("run needs a command after --, and has no use for '" + stray.front() + "' before it");
  }
  if (command.empty()) throw std::invalid_argument("run needs a command after --");
  return cli::runCommand({command.begin(), command.end()}, options);
}

void addEnv(CLI::App& app, int& status) {
  const auto options = std::make_shared<cli::EnvOptions>();
  CLI::App* env = app.add_subcommand("env", "List the settings, with their values and where those came from");
  env->footer(kEnvNotes);
  env->add_option("filter", options->filters, "Only the names that contain one of these, in any letter case");
  env->add_flag("--set", options->onlySet, "Only the variables that are set");
  env->add_flag("--json", options->json, "Print JSON");
  env->callback([options, &status] { status = cli::printSettings(*options); });
}

void addHelp(CLI::App& app) {
  const auto name = std::make_shared<std::string>();
  CLI::App* help = app.add_subcommand("help", "Describe a command");
  help->add_option("command", *name, "Without it, list them all");
  help->callback([name, &app] {
    const auto found = app.get_subcommands([&](const CLI::App* command) { return command->get_name() == *name; });
    if (found.empty() && !name->empty()) throw std::invalid_argument(cli::describeUnknown(app, *name));
    // App::help() would describe the subcommand that is running, which is this one.
    const std::string page = found.empty()
                                 ? app.get_formatter()->make_help(&app, app.get_name(), CLI::AppFormatMode::Normal)
                                 : found.front()->help(app.get_name());
    std::fputs(page.c_str(), stdout);
  });
}

/// `topo`, `plan` and `doctor`. Like `env`, `status` and `help`, they run as callbacks of the parse.
void addTopologyCommands(CLI::App& app, int& status) {
  constexpr int kMostNodes = 4096;
  constexpr int kMostGpus = 128;
  const auto options = std::make_shared<cli::TopologyOptions>();
  const auto add = [&](const char* name, const char* help, const char* fileOption,
                       int (*action)(const cli::TopologyOptions&)) {
    CLI::App* command = app.add_subcommand(name, help);
    command
        ->add_option(fileOption, options->file,
                     "A topology in NCCL's XML; the default is NCCL_TOPO_FILE, or else this machine")
        ->type_name("FILE");
    command->add_flag("--json", options->json, "Print JSON");
    command->callback([options, action, &status] { status = action(*options); });
    return command;
  };

  CLI::App* topo = add("topo", "Show a machine's devices, and the paths between its GPUs and NICs", "file,--topo",
                       cli::showTopology);
  topo->add_option("--dump", options->dump, "Write the topology in NCCL's XML")->type_name("OUT.xml");

  CLI::App* plan =
      add("plan", "Show the rings and trees, what limits them, and predicted times", "file,--topo", cli::showPlan);
  plan->add_option("--nodes", options->nodes, "How many such hosts the job has")
      ->check(CLI::Range(1, kMostNodes))
      ->capture_default_str();
  plan->add_option("--devices", options->devices, "Use only these GPUs, as in 0,1,4,5")->type_name("LIST");
  plan->add_option("--graph", options->graphFile,
                   "Take the rings and trees from this file; the default is NCCL_GRAPH_FILE")
      ->type_name("FILE");
  plan->add_option("--dump-graph", options->graphDump, "Write the rings and trees in NCCL's XML")->type_name("OUT.xml");
  plan->add_option("--html", options->page, "Write a page that draws the plan")->type_name("OUT");

  CLI::App* doctor = add("doctor", "Say what is wrong with a machine or its settings, and how to mend it",
                         "file,--topo", cli::showFindings);
  doctor
      ->add_option("--gpus", options->jobGpus,
                   "Look for the best GPUs for a job of this many; the default follows CUDA_VISIBLE_DEVICES")
      ->check(CLI::Range(1, kMostGpus));
  doctor->add_flag("--strict", options->isStrict, "Exit with status 3 if anything is found");
}

void addStatus(CLI::App& app) {
  const auto options = std::make_shared<cli::StatusOptions>();
  CLI::App* status = app.add_subcommand("status", "Show what each rank of this user's running jobs is doing");
  status->add_flag("--json", options->asJson, "Print JSON");
  status->add_option("--pid", options->processes, "Only the jobs that these processes are in");
  status->add_option("--calls", options->calls, "How many of each rank's last calls to show")
      ->check(CLI::Range(0, 8))
      ->capture_default_str();
  status->callback([options] { cli::showStatus(*options); });
}

int dispatch(int argc, char** argv) {
  CLI::App app("Braid: collective communication for GPUs and CPUs, behind NCCL's C ABI", "braid");
  app.set_version_flag("--version", BRAID_VERSION);
  app.require_subcommand(0, 1);
  app.formatter(std::make_shared<cli::HelpFormatter>());
  app.failure_message(cli::explainFailure);
  app.group("Commands");

  bench::Options options;
  bench::LocalOptions local;
  tune::Options tuning;
  cli::RunOptions running;
  int status = 0;
  const CLI::App* bench = addBench(app, local, options);
  const CLI::App* tune = addTune(app, tuning);
  const CLI::App* run = addRun(app, running);
  addEnv(app, status);
  addTopologyCommands(app, status);
  addStatus(app);
  addHelp(app);
  app.footer(kOverview);  // Set last, or the subcommands would inherit the footer.

  // The words after `--` must reach the command of `braid run` untouched, so the parser never sees them.
  char** const end = argv + argc;
  char** const dashes = std::find(argv, end, std::string_view("--"));
  CLI11_PARSE(app, static_cast<int>(dashes - argv), argv);
  if (run->parsed()) return runAfterDashes(*run, {dashes == end ? end : dashes + 1, end}, running);
  if (dashes != end) throw std::invalid_argument("only run takes a command after --");
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return 2;
  }
  if (tune->parsed()) return runTune(*tune, tuning);
  return bench->parsed() ? bench::runOnLocalRanks(local, options) : status;
}

}  // namespace
}  // namespace braid

int main(int argc, char** argv) {
  try {
    return braid::dispatch(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "braid: %s\n", error.what());
    return 1;
  }
}
