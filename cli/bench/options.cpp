#include "bench/options.hpp"

#include <CLI/CLI.hpp>

#include <filesystem>

#include "base/element.hpp"
#include "base/error.hpp"
#include "plan/task.hpp"
#include "suggestions.hpp"

namespace braid::bench {
namespace {

const std::vector<std::string>& collectiveNames() {
  static const std::vector<std::string> kNames{"all_reduce", "broadcast", "reduce",  "all_gather", "reduce_scatter",
                                               "all_to_all", "gather",    "scatter", "send_recv",  "put_signal"};
  return kNames;
}

/// In the order of ncclRedOp_t, and spelt as in nccl-tests.
const std::vector<std::string>& operatorNames() {
  static const std::vector<std::string> kNames{"sum", "prod", "max", "min", "avg"};
  return kNames;
}

/// Takes the spellings of NCCL, its log and nccl-tests too, such as AllReduce and alltoall.
std::string respellCollective(const std::string& given) {
  for (const std::string& name : collectiveNames()) {
    if (areSameWords(given, name)) return name;
  }
  throw CLI::ValidationError(
      text("{} not in {}{}", given, join(collectiveNames(), ", "), cli::suggestion(given, collectiveNames())));
}

/// The names up to send_recv are in the order of Collective.
Collective collectiveNamed(const std::string& name) {
  const auto index = std::ranges::find(collectiveNames(), name) - collectiveNames().begin();
  return name == "put_signal" ? Collective::putSignal : static_cast<Collective>(index);
}

template <class Enum>
Enum valueNamed(const std::vector<std::string>& names, const std::string& name) {
  return static_cast<Enum>(std::ranges::find(names, name) - names.begin());
}

void addWorkOptions(CLI::App& app, Options& options) {
  app.add_option_function<std::vector<std::string>>(
         "-c,--collective",
         [&](const std::vector<std::string>& names) {
           options.collectives.clear();
           for (const auto& name : names) options.collectives.push_back(collectiveNamed(name));
         },
         "What to run, as a list with commas")
      ->delimiter(',')
      ->transform(respellCollective)
      ->check(CLI::IsMember(collectiveNames()))
      ->default_str("all_reduce");

  std::vector<std::string> types(kTypes.size());
  std::ranges::transform(kTypes, types.begin(), [](const TypeFacts& type) { return std::string(type.name); });
  app.add_option_function<std::string>(
         "-d,--type",
         [&options, types](const std::string& name) { options.type = valueNamed<ncclDataType_t>(types, name); },
         "The element type")
      ->check(CLI::IsMember(types))
      ->default_str("float32");
}

void addBufferOptions(CLI::App& app, Options& options) {
  app.add_option("-m,--group", options.group, "Calls in each group, on separate buffers")->check(CLI::Range(1, 4096));
  app.add_option("--offset", options.offset, "Shift rank r's buffers by r + 1 times this many elements")
      ->check(CLI::Range(0, 64));
  app.add_flag("--in-place", options.inPlace, "Use one buffer for input and output");
  app.add_option_function<std::string>(
         "-R,--register",
         [&](const std::string& how) {
           options.registering = how == "windows" ? Registering::windows
                                 : how == "plain" ? Registering::plain
                                                  : Registering::buffers;
         },
         "Take the buffers from ncclMemAlloc, or with plain from cudaMalloc, and register them")
      ->check(CLI::IsMember({"buffers", "windows", "plain"}));
  app.add_option("--hosts", options.hosts, "Make the ranks count as this many hosts, which talk over the network")
      ->check(CLI::PositiveNumber);
}

void addConditionOptions(CLI::App& app, Options& options) {
  app.add_option_function<std::string>(
         "-o,--op", [&](const std::string& name) { options.op = valueNamed<ncclRedOp_t>(operatorNames(), name); },
         "The operator of reductions")
      ->check(CLI::IsMember(operatorNames()))
      ->default_str("sum");
  app.add_option("--blocks", options.blocks, "Let each library use at most this many thread blocks a rank")
      ->check(CLI::Range(1, kMaxChannels));
  app.add_flag("--between", options.between, "Run a small kernel before each call, and count its time");
  app.add_flag("--one-pair", options.onePair, "In send_recv, only rank 0 sends, to rank 1");
}

void requireNewFile(std::string_view option, const std::string& given) {
  const std::filesystem::path path = std::filesystem::absolute(given);
  if (std::filesystem::exists(path)) fail(ncclInvalidArgument, "{}: '{}' exists already", option, given);
  if (!std::filesystem::is_directory(path.parent_path())) {
    fail(ncclInvalidArgument, "{}: the folder of '{}' does not exist", option, given);
  }
}

}  // namespace

void addSweepOptions(CLI::App& app, Options& options) {
  addWorkOptions(app, options);
  const CLI::AsSizeValue size(false);
  const CLI::Range sane(uint64_t{1}, uint64_t{1} << 40);
  app.add_option("-b,--min-bytes", options.minBytes, "The first size, of the larger buffer")
      ->transform(size)
      ->check(sane)
      ->default_str("8");
  app.add_option("-e,--max-bytes", options.maxBytes, "The last size")->transform(size)->check(sane)->default_str("64M");
  app.add_option("-f,--factor", options.factor, "From one size to the next")
      ->check(CLI::Range(2, 1 << 20))
      ->capture_default_str();
  app.add_option("--batches", options.batches, "Timed batches, of which medians are reported")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str();
}

void addOptions(CLI::App& app, Options& options) {
  addSweepOptions(app, options);
  addConditionOptions(app, options);
  addBufferOptions(app, options);
  app.add_flag("--predict", options.predict, "Also show the time that Braid's cost model predicts");
  app.add_flag("--floor", options.floor, "Also time each rank copying its input to its output");
  app.add_option_function<std::string>(
         "--launch",
         [&](const std::string& how) {
           options.eager = how != "graph";
           options.graph = how != "eager";
         },
         "One by one, from a CUDA graph, or both")
      ->check(CLI::IsMember({"eager", "graph", "both"}))
      ->default_str("both");
  app.add_option("--json", options.json, "Write the results to this new file, or with - in place of the table");
  app.add_option("--plot", options.plot, "Draw the results in this new SVG file");
}

std::optional<int> parseAlone(const std::string& description, int argc, char** argv, Options& options) {
  CLI::App app(description, std::filesystem::path(argv[0]).filename());
  addOptions(app, options);
  CLI11_PARSE(app, argc, argv);
  return std::nullopt;
}

void checkOptions(const Options& options) {
  if (options.minBytes > options.maxBytes) fail(ncclInvalidArgument, "--min-bytes is larger than --max-bytes");
  const auto runs = [&](Collective kind) { return std::ranges::count(options.collectives, kind) > 0; };
  if (options.inPlace && (runs(Collective::send) || runs(Collective::allToAll)))
    fail(ncclInvalidArgument, "send_recv and all_to_all have no in-place form");
  if (runs(Collective::putSignal) &&
      (options.registering != Registering::windows || options.inPlace || options.offset != 0))
    fail(ncclInvalidArgument, "put_signal needs 'braid bench -R windows', with neither --in-place nor --offset");
  if (options.op != ncclSum && std::ranges::none_of(options.collectives, reduces))
    fail(ncclInvalidArgument, "--op needs all_reduce, reduce or reduce_scatter");
  if (options.onePair && options.collectives != std::vector{Collective::send})
    fail(ncclInvalidArgument, "--one-pair needs '-c send_recv', and no other collective");
  if (options.predict && runs(Collective::putSignal)) fail(ncclInvalidArgument, "--predict has no model of put_signal");
  if (options.inPlace && options.floor) fail(ncclInvalidArgument, "--floor has nothing to copy with --in-place");
  if (!options.json.empty() && options.json != "-") requireNewFile("--json", options.json);
  if (options.plot.empty()) return;
  requireNewFile("--plot", options.plot);
  if (options.plot == options.json) fail(ncclInvalidArgument, "--json and --plot name one file");
}

std::string_view optionName(Collective collective) {
  return collective == Collective::putSignal ? collectiveNames().back() : collectiveNames()[indexOf(collective)];
}

std::string_view optionName(ncclRedOp_t op) { return operatorNames()[op]; }

std::string_view jsonName(Collective collective) {
  if (collective == Collective::allToAll) return "alltoall";
  return collective == Collective::send ? "sendrecv" : optionName(collective);
}

}  // namespace braid::bench
