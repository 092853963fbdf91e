#include "transport/network/plugin/plugin_search.hpp"

#include <dlfcn.h>

#include "base/log.hpp"

namespace braid {
namespace {

constexpr std::string_view kDefaultPlugin = "libnccl-net.so";
/// HPC-X's plugin has this name until it starts, and then one such as IBext_v8.
constexpr std::string_view kProvisionalName = "NCCL RDMA Plugin";

struct PluginLibrary {
  void* handle = nullptr;  ///< Never closed, since a plugin's threads and exit handlers outlive its last use.
  std::string failure;     ///< Empty if the library is merely absent.
};

PluginLibrary openPluginFile(const std::string& file) {
  // NCCL's word for a plugin that is linked into the program.
  if (equalsIgnoringCase(file, "STATIC_PLUGIN")) return {dlopen(nullptr, RTLD_NOW)};
  if (void* handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) return {handle};
  // The message starts with the name of what is missing, which may be a library that the plugin needs.
  const std::string failure = dlerror();
  dlerror();  // The second call frees the message, which a thread that runs until the exit would otherwise keep.
  const bool isAbsent = failure.starts_with(file + ":") && failure.ends_with(explainErrno(ENOENT));
  return {nullptr, isAbsent ? "" : failure};
}

/// Returns null only for the default library, if there is none.
std::unique_ptr<NetPlugin> loadPlugin(const std::string& name, bool isDefault) {
  std::vector<std::string> files{name};
  const bool isFileName = name.find('/') != std::string::npos || (name.starts_with("lib") && name.ends_with(".so"));
  if (!isFileName) files.push_back(text("libnccl-net-{}.so", name));
  std::string failure;
  for (const std::string& file : files) {
    const PluginLibrary library = openPluginFile(file);
    if (library.handle == nullptr) {
      if (!library.failure.empty()) failure = text("the network plugin {} does not load: {}", file, library.failure);
    } else if (auto plugin = NetPlugin::in(library.handle)) {
      return plugin;
    } else {
      failure = text("the network plugin {} has no ncclNetPlugin_v{} to _v{}", file, net_abi::kOldestVersion,
                     net_abi::kNewestVersion);
    }
  }
  if (!failure.empty()) fail(ncclSystemError, "{}", failure);
  if (isDefault) return nullptr;
  fail(ncclSystemError, "the network plugin {} was not found (see LD_LIBRARY_PATH)", join(files, " or "));
}

}  // namespace

PluginSearch PluginSearch::run(const NetworkSettings& settings, const NetPlugin::Client& client) {
  PluginSearch search;
  if (settings.choice != NetworkChoice::automatic && settings.choice != NetworkChoice::plugin) return search;
  const bool isDefault = !settings.plugins;
  const auto names = settings.plugins.value_or(std::vector{std::string(kDefaultPlugin)});
  // Some releases of AWS's plugin read their variables as they are loaded.
  if (!names.empty()) exportFileSettings();
  for (const std::string& name : names) {
    try {
      std::unique_ptr<NetPlugin> plugin = loadPlugin(name, isDefault);
      if (!plugin) continue;
      const auto requireName = [&] {
        if (!settings.pluginName.empty() && !equalsIgnoringCase(plugin->name(), settings.pluginName))
          fail(ncclInvalidUsage, "the network plugin {} calls itself {}", name, plugin->name());
      };
      // A plugin that is not wanted should not start, since it may set variables.
      const bool isNamedLate =
          plugin->name().starts_with(kProvisionalName) && !settings.pluginName.starts_with(kProvisionalName);
      if (!isNamedLate) requireName();
      plugin->start(client);
      if (isNamedLate) requireName();
      log::info(log::kInit | log::kNet, "the network plugin {} is {}, with {} devices", name, plugin->description(),
                plugin->nics().size());
      search.plugin = std::move(plugin);
      break;
    } catch (const Error& error) {
      log::info(log::kInit | log::kNet, "{}", error.what());
      search.passedOver.emplace_back(error.what());
    }
  }
  return search;
}

}  // namespace braid
