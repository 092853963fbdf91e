#include "topology/commands.hpp"

#include "topology/actions.hpp"

namespace braid::cli {

void addTopologyCommands(CLI::App& app) {
  constexpr int kMostNodes = 4096;
  constexpr int kMostGpus = 128;
  const auto options = std::make_shared<TopologyOptions>();
  const auto add = [&](const char* name, const char* help, const char* fileOption,
                       void (*action)(const TopologyOptions&)) {
    CLI::App* command = app.add_subcommand(name, help);
    command
        ->add_option(fileOption, options->file,
                     "A topology in NCCL's XML; the default is NCCL_TOPO_FILE, or else this machine")
        ->type_name("FILE");
    command->add_flag("--json", options->json, "Print JSON");
    command->callback([options, action] { action(*options); });
    return command;
  };

  CLI::App* topo =
      add("topo", "Show a machine's devices, and the paths between its GPUs and NICs", "file,--topo", showTopology);
  topo->add_option("--dump", options->dump, "Write the topology in NCCL's XML")->type_name("OUT.xml");

  CLI::App* plan =
      add("plan", "Show the rings and trees, what limits them, and predicted times", "file,--topo", showPlan);
  plan->add_option("--nodes", options->nodes, "How many such hosts the job has")
      ->check(CLI::Range(1, kMostNodes))
      ->capture_default_str();
  plan->add_option("--devices", options->devices, "Use only these GPUs, as in 0,1,4,5")->type_name("LIST");
  plan->add_option("--graph", options->graphFile,
                   "Take the rings and trees from this file; the default is NCCL_GRAPH_FILE")
      ->type_name("FILE");
  plan->add_option("--dump-graph", options->graphDump, "Write the rings and trees in NCCL's XML")->type_name("OUT.xml");
  plan->add_option("--html", options->page, "Write a page that draws the plan")->type_name("OUT");

  CLI::App* doctor = add("doctor", "Say what costs speed and how to mend it; silent on a healthy machine",
                         "file,--topo", showFindings);
  doctor
      ->add_option("--gpus", options->jobGpus,
                   "Look for the best GPUs for a job of this many; the default follows CUDA_VISIBLE_DEVICES")
      ->check(CLI::Range(1, kMostGpus));
}

}  // namespace braid::cli
